import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from enginefleet.api import errors
from enginefleet.cli import app
from enginefleet.weights import changes, files
from enginefleet.weights.folder import WEIGHTS_FILE, read_file
from enginefleet.weights.outline import BLOCK_ELEMENTS, ELEMENTS, Block, Outline, TensorSpec
from enginefleet.weights.patch import Frames, Header
from enginefleet.weights.store import Draft, Store
from tests.support.models import edit_json, nudged

STORED = Path(__file__).parent / "format-1"


def enginefleet(*arguments):
    return CliRunner().invoke(app, ["weights", *map(str, arguments)])


def random_bits(count, dtype):
    return torch.randint(256, [count * dtype.itemsize], dtype=torch.uint8).view(dtype)


@pytest.fixture
def pair(tmp_path):
    """Two small files and the patch between them."""
    torch.manual_seed(0)
    old = {"a": random_bits(3000, torch.bfloat16), "b": torch.arange(10)}
    new = {"a": old["a"].index_fill(0, torch.arange(0, 3000, 70), -0.0), "b": torch.arange(10).flip(0)}
    save_file(old, tmp_path / "old")
    save_file(new, tmp_path / "new")
    files.diff(tmp_path / "old", tmp_path / "new", tmp_path / "patch")
    return tmp_path


@given(st.sampled_from(["U8", "BF16", "F32", "I64"]), st.integers(1, 2000), st.data())
def test_any_change_of_a_block_survives_its_encoding(dtype, size, data):
    block = Block(0, TensorSpec(name="t", dtype=dtype, shape=[size]), 0, size, 0)
    top = 2 ** (8 * block.width)
    step = st.sampled_from([1, 8, top - 1, top - 8, top // 2]) | st.integers(1, top - 1)
    wanted = data.draw(st.dictionaries(st.integers(0, size - 1), step, min_size=1))
    old, new = np.zeros(size, f"u{block.width}"), np.zeros(size, f"u{block.width}")
    new[list(wanted)] = np.array(list(wanted.values()), new.dtype)
    positions = changes.differing(old, new)
    (frame,) = changes.encode([(block, changes.Change(positions, new[positions]))])
    change = changes.decode(frame.payload, frame.size, block)
    old[change.positions] += change.steps
    assert old.tolist() == new.tolist()


@given(
    st.dictionaries(
        st.tuples(st.integers(0, 4), st.sampled_from([0, 1, 255, 256, 300, BLOCK_ELEMENTS - 1])),
        st.sampled_from([1, 2, 8, 300, 65535]),
        min_size=1,
    )
)
def test_changes_that_are_encoded_together_have_the_frames_of_each_block_alone(wanted):
    numbers, places, steps = np.array([(*key, step) for key, step in sorted(wanted.items())]).T
    steps = steps.astype("u2")
    blocks = Outline(files={}, tensors=[TensorSpec(name="t", dtype="BF16", shape=[5, BLOCK_ELEMENTS])]).blocks
    each = [
        (blocks[number], changes.Change(places[numbers == number], steps[numbers == number]))
        for number in np.unique(numbers)
    ]
    alone = [frame for one in each for frame in changes.encode([one])]
    assert changes.encode(each) == alone
    assert changes.encode([(blocks[0], changes.Change(numbers * BLOCK_ELEMENTS + places, steps))]) == alone


@pytest.mark.parametrize("share", [0, 0.001, 0.3, 0.5, 1])
def test_every_type_comes_back_bit_for_bit_and_a_patch_is_never_much_larger(tmp_path, share):
    torch.manual_seed(0)
    old = {
        name: random_bits(20_000, getattr(torch, element.torch_name))
        for name, element in ELEMENTS.items()
        if name != "BOOL"
    }
    old |= {
        "long": random_bits(BLOCK_ELEMENTS + 7, torch.bfloat16),
        "empty": torch.zeros(0),
        "scalar": torch.tensor(0.0),
    }
    new = {"scalar": torch.tensor(-0.0), "empty": torch.zeros(0)}
    for name in old.keys() - new.keys():
        rows, noise = (
            each.view(torch.uint8).view(len(old[name]), -1)
            for each in (old[name], random_bits(len(old[name]), old[name].dtype))
        )
        new[name] = torch.where(torch.rand(len(rows), 1) < share, noise, rows).view(-1).view(old[name].dtype)
    assert old["F32"].isnan().any()
    save_file(old, tmp_path / "old")
    save_file(new, tmp_path / "new", metadata={"step": "7"})
    assert (
        "elements changed"
        in enginefleet("diff", tmp_path / "old", tmp_path / "new", "-o", tmp_path / "patch").output
    )
    assert enginefleet("apply", tmp_path / "old", tmp_path / "patch", "-o", tmp_path / "out").exit_code == 0
    assert (tmp_path / "out").read_bytes() == (tmp_path / "new").read_bytes()
    assert (tmp_path / "patch").stat().st_size < min(2.2 * share, 1.01) * (
        tmp_path / "new"
    ).stat().st_size + 2000


def test_folders_with_other_shards_files_and_tensors(models, tmp_path):
    old, new = (
        models.save(1, tie_word_embeddings=True),
        models.save(1, shard_size="20MB", num_hidden_layers=3),
    )
    edit_json(new / "config.json", rope_theta=5)
    (new / "chat_template.jinja").unlink()
    files.diff(old, new, tmp_path / "patch")
    files.apply(old, tmp_path / "patch", tmp_path / "out")
    assert {p.name: p.read_bytes() for p in (tmp_path / "out").iterdir()} == {
        p.name: p.read_bytes() for p in new.iterdir()
    }


def test_a_patch_of_the_first_format_still_applies(tmp_path):
    files.apply(STORED / "old.safetensors", STORED / "patch", tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == (STORED / "new.safetensors").read_bytes()


def test_every_cut_and_every_flipped_byte_is_refused_and_leaves_no_output(pair):
    whole = (pair / "patch").read_bytes()
    flipped = (whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :] for at in range(len(whole)))
    for damaged in (*(whole[:length] for length in range(len(whole))), *flipped, whole + b"x"):
        (pair / "bad").write_bytes(damaged)
        with pytest.raises(errors.CorruptPatchError):
            files.apply(pair / "old", pair / "bad", pair / "out")
    assert sorted(path.name for path in pair.iterdir()) == ["bad", "new", "old", "patch"]


def test_absurd_sizes_are_refused_at_once(pair):
    outline = read_file(pair / "old").outline
    base = outline.digest(read_file(pair / "old").data())
    huge = Header(base=base, result=base, tensors=[TensorSpec(name="t", dtype="F64", shape=[2**47])])
    bomb = zstandard.compress(bytes(300 << 20))
    for content, error in [
        (b"".join(Frames().patch(huge)), errors.DiskFullError),
        (b"EFPATCH\1" + struct.pack("<I", 2**32 - 1), errors.CorruptPatchError),
        (b"EFPATCH\1" + struct.pack("<I", len(bomb)) + bomb, errors.CorruptPatchError),
    ]:
        (pair / "bad").write_bytes(content)
        with pytest.raises(error):
            files.apply(pair / "old", pair / "bad", pair / "out")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("apply new patch -o out", "WrongBase"),
        ("apply old new -o out", "not an enginefleet patch"),
        ("apply old patch -o old", "is an input"),
        ("apply old patch -o .", "not empty"),
        ("apply old patch -o no/out", "No such file"),
        ("diff patch new -o out", "patch is not a safetensors file"),
        ("diff . new -o out", "no safetensors files"),
    ],
)
def test_the_command_names_what_is_wrong(pair, monkeypatch, arguments, complaint):
    monkeypatch.chdir(pair)
    result = enginefleet(*arguments.split())
    assert (result.exit_code, complaint in result.output) == (1, True), result.output


def test_a_store_stacks_folds_and_reopens_patches_and_never_disturbs_a_reader(models, tmp_path):
    store, versions = Store(tmp_path / "store"), [models.model(1)]
    versions += [nudged(versions[0]), nudged(versions[0])]
    for number, model in enumerate(versions):
        save_file(model.state_dict(), tmp_path / str(number))
    first = read_file(tmp_path / "0")
    draft = Draft(store.scratch(), first.outline)
    for chunk in first.data():
        draft.append(chunk)
    chain = [store.adopt(draft.finish())]
    for number in (1, 2):
        patch, wanted = tmp_path / f"{number}.patch", read_file(tmp_path / str(number))
        files.diff(tmp_path / str(number - 1), tmp_path / str(number), patch)
        with pytest.raises(errors.CorruptPatchError, match="leads to"):
            chain[-1].derive([patch], store.scratch(), "0" * 32, edits=False)
        chain.append(
            store.adopt(
                chain[-1].derive([patch], store.scratch(), wanted.outline.digest(wanted.data()), edits=True)
            )
        )
        store.remember([patch], first.outline)
    with pytest.raises(errors.WrongBaseError):
        chain[0].derive([patch], store.scratch(), chain[2].digest, edits=False)
    assert [len(store.route([each.digest], chain[2].digest)[1]) for each in chain[:2]] == [2, 1]

    last, reader = chain[2], chain[2].data()
    begun = next(reader)
    for folder in store.evict(keep=[last.digest]):
        shutil.rmtree(folder)
    assert Store(tmp_path / "store").checkpoints[last.digest].depth == 2
    last.fold()
    assert last.outline.digest([begun, *reader]) == last.digest
    folded = load_file(last.path / WEIGHTS_FILE)
    assert all(torch.equal(folded[name], tensor) for name, tensor in versions[2].state_dict().items())
