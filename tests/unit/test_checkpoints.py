import codecs
import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save, save_file

from enginefleet.api import errors
from enginefleet.weights.checkpoint import Checkpoint
from enginefleet.weights.folder import INDEX_FILE, WEIGHTS_FILE, check_servable, read_folder, read_header
from enginefleet.weights.outline import Outline
from enginefleet.weights.store import Draft, Store
from enginefleet_engine.agent.fetching import fetch

TENSORS = {
    "b.odd": torch.arange(3, dtype=torch.uint8),
    "a.half": torch.tensor([[1.0, -0.0, float("nan")]], dtype=torch.bfloat16),
    "c.wide": torch.arange(5),
    "d.empty": torch.zeros(0, 4),
    "e.scalar": torch.tensor(2.5),
}


def write(folder, tensors=TENSORS, shards=None, **config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | config))
    (folder / "tokenizer.json").write_text("{}")
    for file, names in (shards or {WEIGHTS_FILE: tensors}).items():
        save_file({name: tensors[name] for name in names}, folder / file)
    if shards:
        weight_map = {name: file for file, names in shards.items() for name in names}
        (folder / INDEX_FILE).write_text(json.dumps({"weight_map": weight_map}))
    return folder


def digest(folder):
    found = read_folder(folder)
    return found.outline.digest(found.data())


def stage(store, source):
    folder = store.scratch()
    fetched = fetch(f"file://{source}", "unused", str(folder))
    return store.adopt(Checkpoint(folder, read_folder(folder).outline, fetched["digest"]))


def test_a_staged_checkpoint_holds_the_same_bits_for_safetensors_itself(tmp_path):
    staged = stage(Store(tmp_path / "store"), write(tmp_path / "a"))
    assert save(load_file(staged.path / WEIGHTS_FILE)) == save(TENSORS)


def test_the_digest_is_stable_across_releases(tmp_path):
    """Resources store digests. If this value changes, no engine can fetch the version that they name."""
    assert digest(write(tmp_path)) == "ce37e7b3efb27720a25a3867f23e290c"


def test_the_digest_covers_the_content_and_not_how_it_is_filed(tmp_path):
    plain = digest(write(tmp_path / "plain"))
    names = list(TENSORS)
    sharded = write(tmp_path / "sharded", shards={"1.safetensors": names[3:], "2.safetensors": names[:3]})
    for name in ("config.json", INDEX_FILE):
        (sharded / name).write_bytes(codecs.BOM_UTF8 + (sharded / name).read_bytes())
    for name in ("optimizer.pt", "modeling.py", "trainer_state.json", "README.md", "._config.json"):
        (sharded / name).write_text("not ours")
    assert digest(sharded) == plain
    assert digest(write(tmp_path / "config", rope_theta=1)) != plain
    assert digest(write(tmp_path / "value", TENSORS | {"e.scalar": torch.tensor(2.6)})) != plain
    assert digest(write(tmp_path / "shape", TENSORS | {"c.wide": torch.arange(5)[None]})) != plain


def header(**entry):
    text = json.dumps({"t": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]} | entry}).encode()
    return len(text).to_bytes(8, "little") + text + b"x"


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({WEIGHTS_FILE: b""}, "not a safetensors file"),
        ({WEIGHTS_FILE: b"version https://git-lfs.github.com/spec/v1"}, "not a safetensors file"),
        ({WEIGHTS_FILE: save(TENSORS)[:-1]}, "but its header says"),
        ({WEIGHTS_FILE: save(TENSORS) + b"x"}, "but its header says"),
        ({WEIGHTS_FILE: header(shape=[2**40, 2**40])}, "do not fit its shape"),
        ({WEIGHTS_FILE: header(shape=[-1])}, "damaged header"),
        ({WEIGHTS_FILE: header(dtype="F4")}, "unknown dtype"),
        ({WEIGHTS_FILE: save({})}, "tensors"),
        ({WEIGHTS_FILE: None}, "no safetensors files"),
        ({WEIGHTS_FILE: None, "pytorch_model.bin": b"x"}, "pickled"),
        ({WEIGHTS_FILE: None, "model-00001-of-00002.safetensors": header()}, "neither"),
        ({WEIGHTS_FILE: None, INDEX_FILE: b'{"weight_map": {"t": "../x.safetensors"}}'}, "not in the folder"),
        ({WEIGHTS_FILE: None, INDEX_FILE: b'{"weight_map": {"u": "1"}}', "1": header()}, "no shard holds"),
        (
            {
                WEIGHTS_FILE: None,
                INDEX_FILE: b'{"weight_map": {"t": "1", "": "2"}}',
                "1": header(),
                "2": header(),
            },
            "appears twice",
        ),
        ({INDEX_FILE: b'{"weight_map": {"t": "1"}}', "1": header()}, "remove the stale one"),
        ({INDEX_FILE: b"[]"}, "is damaged"),
        ({"config.json": None}, "config.json is missing"),
        ({"config.json": b"{"}, "config.json is not valid JSON"),
        ({"config.json": b"[" * 100_000}, "config.json is not valid JSON"),
        ({"tokenizer.json": None}, "no tokenizer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_checkpoint_is_refused_with_the_cause(tmp_path, files, cause):
    write(tmp_path)
    for name, content in files.items():
        (tmp_path / name).unlink() if content is None else (tmp_path / name).write_bytes(content)
    with pytest.raises(errors.CorruptCheckpointError, match=cause):
        check_servable(read_folder(tmp_path).outline)


@given(st.data())
def test_a_damaged_header_is_refused_or_still_describes_its_file(tmp_path_factory, data):
    content = bytearray(save(TENSORS))
    for _ in range(data.draw(st.integers(1, 3))):
        content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    path = tmp_path_factory.getbasetemp() / "fuzzed.safetensors"
    path.write_bytes(content)
    try:
        tensors = read_header(path)
    except errors.CorruptCheckpointError:
        return
    assert max(offset + tensor.nbytes for tensor, offset in tensors) == len(content)


def test_an_outline_cannot_name_a_file_outside_its_folder_or_code(tmp_path):
    outline = read_folder(write(tmp_path)).outline
    for name in ("../x.json", "/x.json", "a/b.json", "x.py", "x.json\n"):
        with pytest.raises(ValueError, match="pattern"):
            Outline(files=outline.files | {name: b"{}"}, tensors=outline.tensors)


def test_only_a_tied_head_may_come_and_go(tmp_path):
    def outline(head, **config):
        shutil.rmtree(tmp_path / "a", ignore_errors=True)
        tensors = TENSORS | ({"lm_head.weight": torch.zeros(head)} if head else {})
        return read_folder(write(tmp_path / "a", tensors, **config)).outline

    outline(0, tie_word_embeddings=True).check_follows(outline(2, tie_word_embeddings=True))
    for head in (0, 3):
        with pytest.raises(errors.IncompatibleCheckpointError, match="lm_head"):
            outline(head, tie_word_embeddings=False).check_follows(outline(2, tie_word_embeddings=False))


def test_a_store_reopens_with_only_what_is_whole(tmp_path):
    store = Store(tmp_path / "store")
    whole, damaged = stage(store, write(tmp_path / "a")), stage(store, write(tmp_path / "b", rope_theta=1))
    file = damaged.path / WEIGHTS_FILE
    file.write_bytes(file.read_bytes()[:-1] + b"\xff")
    Draft(store.scratch(), whole.outline)
    assert Store(tmp_path / "store").checkpoints.keys() == {whole.digest}
    assert [path for path in whole.path.parent.iterdir() if any(path.iterdir())] == [whole.path]


def test_a_checkpoint_larger_than_the_disk_is_refused_at_once(tmp_path):
    huge = Outline(files={"config.json": b"{}"}, tensors=[{"name": "t", "dtype": "F32", "shape": [2**47]}])
    with pytest.raises(errors.DiskFullError, match=r"spec\.bundle\.disk"):
        Draft(tmp_path, huge)


@pytest.mark.parametrize(
    ("config", "size"),
    [
        ({"vocab_size": 5, "text_config": {"vocab_size": 7}}, 7),
        ({"vocab_size": 5, "text_config": "llama", "llm_config": {"vocab_size": -1}}, 5),
        ({"vocab_size": {"text": 5}}, 2**31),
    ],
)
def test_a_vocabulary_that_is_no_count_is_passed_over(tmp_path, config, size):
    assert read_folder(write(tmp_path, **config)).outline.vocabulary == size
