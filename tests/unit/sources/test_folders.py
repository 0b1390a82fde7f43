"""Folders on volumes, and what holds for every scheme."""

import json
import subprocess
import time

import pytest
from safetensors.torch import load_file, save, save_file

from enginefleet.api.errors import CorruptCheckpointError, SourceUnavailableError
from enginefleet.api.names import claim_env
from enginefleet.weights.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, WEIGHTS_FILE
from enginefleet.weights.sources import reading, writers
from enginefleet.weights.sources.layouts import LAYOUTS
from enginefleet.weights.store import Store
from enginefleet_engine.agent.transfers import from_source
from tests.unit.test_checkpoints import TENSORS, digest, write


@pytest.fixture
def claim(tmp_path, monkeypatch):
    (mount := tmp_path / "mount").mkdir()
    monkeypatch.setenv(claim_env("runs"), str(mount))
    return mount


@pytest.fixture
def adapter(tmp_path):
    (folder := tmp_path / "adapter").mkdir()
    (folder / ADAPTER_CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": 8}))
    (folder / "tokenizer.json").write_text("{}")
    save_file(TENSORS, folder / ADAPTER_WEIGHTS)
    return folder


def shell(folder, command):
    subprocess.run(command, shell=True, cwd=folder, check=True)


def test_links_within_a_claim_are_followed(fetcher, claim):
    expected = digest(folder := write(claim / "step 7"))
    (folder / WEIGHTS_FILE).rename(claim / "blob")
    (folder / WEIGHTS_FILE).symlink_to("../blob")
    (claim / "latest").symlink_to("step 7")
    assert fetcher.digest("pvc://runs/step 7/") == fetcher.digest("pvc://runs//latest") == expected


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("pvc://other/7", r"do not mount claim other; add it to spec\.model\.volumes"),
        ("pvc://runs/8", "claim runs has no such folder"),
        ("pvc://runs/7/config.json", "it is a file"),
        ("pvc://runs/../saved", "the path leaves its folder"),
        ("pvc://runs/outside", "the path leaves its volume"),
        ("pvc://runs/7", r"vocab\.txt leaves its volume"),
    ],
)
def test_a_bad_path_on_a_claim_is_named(fetcher, claim, saved, source, cause):
    (claim / "outside").symlink_to(saved)
    (write(claim / "7") / "vocab.txt").symlink_to(saved / "config.json")
    with pytest.raises(SourceUnavailableError, match=cause):
        fetcher.fetch(source)


@pytest.mark.parametrize("name", ["2.safetensors", "config.json", "chat_template.jinja"])
def test_a_file_written_during_the_read_fails_it(saved, tmp_path, name):
    time.sleep(0.02)  # File times move in ticks.
    with (
        pytest.raises(CorruptCheckpointError, match=f"still being written: {name} changed"),
        reading(f"file://{saved}", tmp_path, LAYOUTS["model"]),
    ):
        (saved / name).write_bytes((saved / name).read_bytes() if (saved / name).exists() else b"new")


def test_the_trainers_other_files_may_change(saved, tmp_path):
    expected = digest(saved)
    with reading(f"file://{saved}", tmp_path, LAYOUTS["model"]) as (folder, _):
        for name in ("optimizer.pt", "trainer_state.json"):
            (saved / name).write_text("later")
        assert folder.outline.digest(folder.data()) == expected


def test_a_link_that_moves_during_the_read_mixes_nothing(saved, tmp_path):
    (latest := tmp_path / "latest").symlink_to(saved)
    with reading(f"file://{latest}", tmp_path, LAYOUTS["model"]) as (folder, _):
        latest.unlink()
        latest.symlink_to(write(tmp_path / "next"))
        assert folder.outline.digest(folder.data()) == digest(saved)


def test_a_writer_that_pauses_between_shards_is_waited_for(fetcher, saved, monkeypatch):
    def go_on_writing(seconds):
        assert 50 < seconds <= 60
        (saved / "2.safetensors").write_bytes(b"next step")

    monkeypatch.setattr(writers, "quiet_seconds", lambda nbytes: 60)
    monkeypatch.setattr(time, "sleep", go_on_writing)
    with pytest.raises(CorruptCheckpointError, match=r"still being written: 2\.safetensors"):
        fetcher.fetch(f"file://{saved}")


@pytest.mark.parametrize(
    "command",
    [
        "sha256sum * > SHA256SUMS",
        r"sha256sum --binary ./* | sed 's/$/\r/' > ../sums; mv ../sums SHA256SUMS",
        "sha256sum * | sed 's/$/  /' > ../sums; mv ../sums SHA256SUMS",
    ],
)
def test_a_folder_that_matches_its_sums_is_taken_at_once(fetcher, saved, monkeypatch, command):
    shell(saved, command)
    monkeypatch.setattr(writers, "quiet_seconds", lambda nbytes: pytest.fail("it waited"))
    assert fetcher.digest(f"file://{saved}") == digest(saved)


@pytest.mark.parametrize("scheme", ["file", "s3"])
@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("truncate -s -8 2.safetensors; printf 12345678 >> 2.safetensors", "2.safetensors does not match"),
        ("echo {} > generation_config.json", "has no line for generation_config.json"),
        ("rm chat_template.jinja", "names chat_template.jinja, which is not in the folder"),
    ],
    ids=["mixed", "unlisted", "missing"],
)
def test_sums_expose_a_save_that_stopped_halfway(fetcher, bucket, saved, scheme, command, cause):
    (saved / "chat_template.jinja").write_text("template")
    shell(saved, f"sha256sum * > SHA256SUMS; {command}")
    bucket.upload(saved)
    with pytest.raises(CorruptCheckpointError, match=cause):
        fetcher.fetch(f"file://{saved}" if scheme == "file" else "s3://runs/7")


@pytest.mark.parametrize("scheme", ["file", "s3"])
async def test_an_adapter_becomes_a_checkpoint_with_one_side_file(bucket, adapter, tmp_path, scheme):
    bucket.upload(adapter)
    source = f"file://{adapter}" if scheme == "file" else "s3://runs/7"
    checkpoint, _ = await from_source(Store(tmp_path / "store"), source, None, adapter=True)
    assert list(checkpoint.outline.files) == [ADAPTER_CONFIG]
    assert save(load_file(checkpoint.path / WEIGHTS_FILE)) == save(TENSORS)
    assert checkpoint.is_intact()


@pytest.mark.parametrize(
    ("kind", "command", "cause"),
    [
        ("adapter", f"mv {ADAPTER_WEIGHTS} adapter_model.bin", "pickled weights are never loaded"),
        ("adapter", f"rm {ADAPTER_CONFIG}", f"it has no {ADAPTER_CONFIG}"),
        ("adapter", f"sed -i s/LORA/IA3/ {ADAPTER_CONFIG}", "its peft_type is IA3"),
        ("adapter", f"truncate -s -1 {ADAPTER_WEIGHTS}", "but its header says"),
        ("model", "true", "a LoRA adapter, not a whole model"),
    ],
)
def test_a_bad_adapter_is_named(fetcher, adapter, kind, command, cause):
    shell(adapter, command)
    with pytest.raises(CorruptCheckpointError, match=cause):
        fetcher.fetch(f"file://{adapter}", kind)
