"""A patch's bytes and its time to encode and decode, beside XOR + zstd-1. One thread each, all in memory."""

import ctypes
import io
import re
from pathlib import Path

import numpy as np
import zstandard

from benchmarks.harness import report, require, timed
from benchmarks.training import MAIN_SHARE, SHARES, Trainer, model_folder
from enginefleet.client.snapshot import Snapshot
from enginefleet.weights.changes import Change, differing
from enginefleet.weights.folder import read_folder
from enginefleet.weights.naming import match
from enginefleet.weights.outline import Outline
from enginefleet.weights.patch import Frames, Header, Reader
from enginefleet.weights.tensors import to_values

HEADER = Header(base="0" * 32, result="1" * 32)


def ours(blocks, old, new):
    frames = Frames()
    for block, before, after in zip(blocks, old, new, strict=True):
        positions = differing(before, after)
        frames.add(block, Change(positions, after[positions] - before[positions]))
        frames.spool()
    frames.spool(whole=True)
    patch = b"".join(frames.patch(HEADER))

    def decode(values):
        reader = Reader(io.BytesIO(patch))
        for block, part in zip(blocks, values, strict=True):
            reader.apply(block, part)
        reader.finish()

    return len(patch), decode


def xor_zstd(_, old, new):
    compressor, decompressor = zstandard.ZstdCompressor(1), zstandard.ZstdDecompressor()
    parts = [compressor.compress(before ^ after) for before, after in zip(old, new, strict=True)]

    def decode(values):
        for part, packed in zip(values, parts, strict=True):
            part ^= np.frombuffer(decompressor.decompress(packed), part.dtype)

    return sum(map(len, parts)), decode


def measure(encode, blocks, old, new):
    encoding, decoding = min(timed(lambda: encode(blocks, old, new)) for _ in range(5)), []
    size, decode = encode(blocks, old, new)
    for _ in range(5):
        values = [part.copy() for part in old]
        decoding.append(timed(lambda values=values: decode(values)))
        require(all(map(np.array_equal, values, new)), f"{encode.__name__} is not lossless")
    return {"bytes": size, "encodeMs": round(1000 * encoding), "decodeMs": round(1000 * min(decoding))}


def memory_beyond_the_snapshot(outline, old, new):
    """In MiB, while a model of ten times the size takes a step: ten copies under other names, streamed."""

    def resident(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    def copies(weights):
        return ((f"{name}.{copy}", tensor) for copy in range(10) for name, tensor in weights.items())

    tensors = [each.replace(name=f"{each.name}.{copy}") for copy in range(10) for each in outline.tensors]
    large = Outline(files={}, tensors=tensors)
    snapshot = Snapshot(large, match(copies(old), large))
    ctypes.CDLL(None).malloc_trim(0)  # Or memory that the process has freed earlier would hide its use.
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    snapshot.advance(match(copies(new), large))
    return round(resident("VmHWM") - before)


def main():
    folder = model_folder()
    trainer, outline, figures = Trainer(folder), read_folder(folder).outline, {}
    for share in SHARES:
        before, changed, after = trainer.served(), trainer.step(share), trainer.served()
        old, new = (
            [
                to_values(side[block.tensor.name].view(-1))[block.first :][: block.size]
                for block in outline.blocks
            ]
            for side in (before, after)
        )
        row = {each.__name__: measure(each, outline.blocks, old, new) for each in (ours, xor_zstd)}
        row |= {
            "changed": round(changed, 4),
            "ratio": round(row["xor_zstd"]["bytes"] / row["ours"]["bytes"], 2),
        }
        row["extraMiBAtTenTimesTheSize"] = memory_beyond_the_snapshot(
            outline, before, dict(trainer.model.named_parameters())
        )
        figures[share] = row
        print(row, flush=True)
    report("patch", figures[MAIN_SHARE]["ratio"], shares=figures)


if __name__ == "__main__":
    main()
