"""For each parser, one case: given an empty folder, it damages a valid input and hands it over."""

import asyncio
import functools
import io
import json
import os
import struct
import threading
from pathlib import Path

import pytest
import xxhash
import yaml
import zstandard

from enginefleet.api.names import claim_env
from enginefleet.client.words import word_lists
from enginefleet.manifests.documents import read_objects, write_objects
from enginefleet.manifests.fleets import fleets_in
from enginefleet.manifests.plan import plan_fleets
from enginefleet.manifests.trinity.convert import import_trinity
from enginefleet.transport.waiting import Changes
from enginefleet.weights import files, stream
from enginefleet.weights.folder import INDEX_FILE, read_file
from enginefleet.weights.sources.layouts import LAYOUTS
from enginefleet.weights.store import Store
from enginefleet_engine.agent import transfers
from enginefleet_engine.agent.relay import Relay
from tests.fuzz.mutation import damaged_bytes, damaged_value
from tests.support.buckets import Bucket
from tests.support.sources import Fetcher

_STORED = Path(__file__).parents[1] / "unit" / "format-1"
_SAMPLES = Path(__file__).parent
_HEADER = {
    "__metadata__": {"format": "pt"},
    "a": {"dtype": "BF16", "shape": [2, 3], "data_offsets": [0, 12]},
    "b": {"dtype": "U8", "shape": [0, 4], "data_offsets": [12, 12]},
}
_SIDE_FILES = {
    "config.json": {"architectures": ["A"], "vocab_size": 8, "text_config": {"vocab_size": 8}},
    "tokenizer.json": {},
    INDEX_FILE: {"weight_map": {"a": "1.safetensors", "b": "1.safetensors"}},
}


def patch(chance, folder):
    """Mostly with a right checksum, or nothing behind that would be tried."""
    whole = (_STORED / "patch").read_bytes()
    end = 12 + int.from_bytes(whole[8:12], "little")
    head, frames = whole[12:end], whole[end:-16]
    if (way := chance.randrange(4)) == 0:
        head = zstandard.compress(_json(chance, json.loads(zstandard.decompress(head))))
    elif way == 1:
        frames = damaged_bytes(chance, frames)
    elif way == 2:
        number, count, length = struct.unpack_from("<III", frames)
        plain = zstandard.ZstdDecompressor().decompressobj().decompress(frames[12 : 12 + length])
        payload = zstandard.compress(damaged_bytes(chance, plain))
        frames = struct.pack("<III", number, count, len(payload)) + payload + frames[12 + length :]
    data = whole[:8] + struct.pack("<I", len(head)) + head + frames
    (folder / "patch").write_bytes(
        damaged_bytes(chance, whole) if way == 3 else data + xxhash.xxh3_128_digest(data)
    )
    files.apply(_STORED / "old.safetensors", folder / "patch", folder / "new")
    assert _digest(folder / "new") == _digest(_STORED / "new.safetensors"), (
        "a damaged patch gave other weights"
    )


def checkpoint(chance, folder):
    """Its safetensors header, index or config; and then all that the agent asks of an outline."""
    _save(folder, chance)
    outline = LAYOUTS["model"].read(folder).outline
    assert outline.vocabulary > 0 and len(outline.blocks) <= outline.nbytes
    outline.check_follows(outline.for_publishing("bfloat16"))


def upload(chance, folder):
    """A parcel with an outline, as a trainer sends it."""
    found = read_file(_STORED / "old.safetensors")
    outline = found.outline.replace(files={"config.json": b"{}"})
    head = zstandard.compress(_json(chance, stream.Parcel(outline=outline).to_json()))

    async def receive():
        body = asyncio.StreamReader()
        body.read_nowait = lambda _: b""
        body.feed_data(len(head).to_bytes(8, "little") + head + b"".join(found.data()))
        body.feed_eof()
        relay = Relay(Store(folder), Changes())
        await transfers.from_stream(relay, body, outline.digest(found.data()), edits=False)

    asyncio.run(receive())


def source(chance, folder):
    """No bucket's name is damaged, since it may become a host's. Every address is that of a local double."""
    (saved := folder / "saved").mkdir()
    _save(saved)
    paths = [(start, b"aved/./") for start in (f"file://{folder}/s", "s3://runs/s", "gs://runs/s")]
    start, rest = chance.choice([*paths, ("pvc://", b"claim/saved/./"), ("hf://", b"org/model@refs/pr/1")])
    # The API server refuses control characters, and so NUL, which no process could be given.
    location = damaged_bytes(chance, rest).decode(errors="replace").replace("\0", "")[:1000]
    with pytest.MonkeyPatch.context() as settings:
        _bucket().upload(saved)
        settings.setenv(claim_env("claim"), str(folder))
        settings.setattr("huggingface_hub.constants.ENDPOINT", f"http://{_bucket().address}")
        Fetcher(folder / "pod", settings, _bucket()).fetch(start + location)


def trinity(chance, _):
    os.environ["JUDGE_URL"] = "http://127.0.0.1:1"
    text = write_objects(import_trinity(_yaml(chance, "trinity.yaml")).manifests)
    try:
        fleets_in(read_objects(io.BytesIO(text.encode())))
    except Exception as error:
        raise AssertionError("the import wrote manifests that are refused") from error


def manifest(chance, _):
    plan_fleets(fleets_in(read_objects(_yaml(chance, "fleet.yaml"))), ["140GB"]).model_dump_json()


def words(chance, _):
    line = damaged_bytes(chance, b'stop,"a, b","say ""no""",\xc3\xa9\r\nmore')
    rows = [line, [line.decode(errors="replace"), "a,b"], [[5, 6, 7, 0], [1, 3, -1, -1]]]
    for row in word_lists(chance.choice([rows, damaged_value(chance, rows[1:])])).values:
        for word in row:
            assert word and (isinstance(word, str) or all(type(each) is int for each in word)), word


PARSERS = {each.__name__: each for each in (patch, checkpoint, upload, source, trinity, manifest, words)}


def _json(chance, value):
    if chance.random() < 0.25:
        return damaged_bytes(chance, json.dumps(value).encode())
    return json.dumps(damaged_value(chance, value)).encode()


def _yaml(chance, name):
    text = (_SAMPLES / name).read_bytes()
    if chance.random() < 0.35:
        return io.BytesIO(damaged_bytes(chance, text))
    value = damaged_value(chance, yaml.load(text, yaml.CSafeLoader))
    return io.BytesIO(yaml.dump(value, Dumper=yaml.CSafeDumper, encoding="utf-8"))


def _save(folder, chance=None):
    values = _SIDE_FILES | {"1.safetensors": _HEADER}
    damaged = chance and chance.choice(["config.json", INDEX_FILE, "1.safetensors", "1.safetensors"])
    for name, value in values.items():
        text = _json(chance, value) if name == damaged else json.dumps(value).encode()
        (folder / name).write_bytes(
            len(text).to_bytes(8, "little") + text + bytes(12) if value is _HEADER else text
        )


def _digest(path):
    found = read_file(path)
    return found.outline.digest(found.data())


@functools.cache
def _bucket():
    bucket = Bucket()
    threading.Thread(target=bucket.serve_forever, daemon=True).start()
    return bucket
