import codecs
import json
import time

import pytest
from safetensors.torch import load_file, save_file

from tests.support.cluster import eventually, resource
from tests.support.models import edit_json


def test_a_rollout_changes_the_weights_with_no_restart_and_no_failed_request(served):
    served.assert_serves(served.client.version)
    before = served.processes()
    with served.traffic() as samples:
        version = served.roll_out(shard_size="20MB")
        completed = time.monotonic()
        served.assert_serves(version)
    assert served.processes() == before
    assert {each for began, sample in samples if began > completed for each in sample.versions} == {version}
    assert served.cluster.get("fleet", "policy")["status"]["version"] == version
    assert f"The fleet serves version {version}" in served.cluster.events("RolledOut")


def test_a_lower_version_is_a_rollback_under_a_new_serial(served):
    first = served.roll_out()
    source = served.cluster.get("rollout", "policy")["spec"]["source"]
    second = served.roll_out()
    served.assert_serves(second)
    served.declare(first, source)
    served.cluster.wait("rollout", "policy", "Ready")
    served.assert_serves(first)
    history = served.cluster.get("rollout", "policy")["status"]["history"][:3]
    assert [each["version"] for each in history] == [first, second, first]
    assert history[0]["serial"] > history[1]["serial"] > history[2]["serial"]
    assert history[0]["digest"] == history[2]["digest"] != history[1]["digest"]
    served.roll_out()


def test_deleting_the_rollout_keeps_its_version(served):
    version = served.roll_out()
    serial = served.cluster.get("fleet", "policy")["status"]["weights"]["serial"]
    served.reset()
    served.cluster.patch("fleet", "policy", sync={"timeoutSeconds": 1799 - version})  # To see a pass happen.
    served.wait_until_ready()
    assert served.cluster.get("fleet", "policy")["status"]["weights"]["serial"] == serial
    served.assert_serves(version)


@pytest.mark.slow
def test_files_that_were_only_saved_differently_cause_no_restart(served):
    served.roll_out()  # An earlier test may have left another chat template.
    version = served.next_version()
    folder = served.models.save(served.seed(version))
    config = json.loads((folder / "config.json").read_text()) | {
        "transformers_version": "4.1.0",
        "use_cache": False,
    }
    text = json.dumps(config, indent=8).replace("\n", "\r\n")
    (folder / "config.json").write_bytes(codecs.BOM_UTF8 + text.encode())
    (folder / "trainer_state.json").write_text('{"global_step": 5}')
    before = served.processes()
    served.declare(version, f"file://{folder}/")
    served.cluster.wait("rollout", "policy", "Ready", seconds=200)
    served.assert_serves(version)
    assert served.processes() == before
    served.roll_out()


def truncated(models):
    folder = models.save(1)
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1000])
    return f"file://{folder}"


def lacking_a_tensor(models):
    folder = models.save(1)
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, folder / "model.safetensors")
    return f"file://{folder}"


def with_a_broken_tokenizer(models):
    folder = models.save(1)
    edit_json(folder / "tokenizer.json", model={"type": "BPE"})
    return f"file://{folder}"


@pytest.mark.parametrize(
    ("make_source", "reason", "cause"),
    [
        (
            lambda _: "file:///no/such/folder",
            "SourceUnavailable",
            "/no/such/folder: the engine's container has no",
        ),
        (lambda _: "hf://HuggingFaceTB/no-such-model", "SourceUnavailable", "no such model"),
        (truncated, "CorruptCheckpoint", "model.safetensors has"),
        (with_a_broken_tokenizer, "CorruptCheckpoint", "cannot read its config or tokenizer"),
        (lambda models: models.source(1, architecture="Qwen2"), "IncompatibleCheckpoint", "Qwen2ForCausalLM"),
        (
            lambda models: models.source(1, intermediate_size=64),
            "IncompatibleCheckpoint",
            "down_proj.weight is",
        ),
        (lacking_a_tensor, "IncompatibleCheckpoint", "model.norm.weight is missing"),
    ],
    ids=["no folder", "no model", "truncated", "tokenizer", "architecture", "shape", "tensor"],
)
def test_a_bad_checkpoint_stalls_while_the_old_version_serves(served, make_source, reason, cause):
    old, before = served.client.version, served.processes()
    served.declare(served.next_version(), make_source(served.models))
    assert cause in served.cluster.wait("rollout", "policy", "Stalled", reason, seconds=200)["message"]
    served.cluster.wait("fleet", "policy", "Ready")
    served.assert_serves(old)
    assert served.processes() == before
    eventually(lambda: any(cause in message for message in served.cluster.events(reason)))


def test_a_checkpoint_that_appears_late_ends_the_stall(served, tmp_path):
    version = served.next_version()
    served.declare(version, f"file://{tmp_path}/late")
    served.cluster.wait("rollout", "policy", "Stalled", "SourceUnavailable")
    (tmp_path / "late").symlink_to(served.models.save(served.seed(version)))
    served.cluster.wait("rollout", "policy", "Ready", seconds=120)
    served.assert_serves(version)


def test_a_second_rollout_is_refused(served):
    version = served.roll_out()
    served.cluster.apply(resource("ModelRollout", "second", fleet="policy", version=999, source="file:///x"))
    assert "policy" in served.cluster.wait("rollout", "second", "Stalled", "Duplicate")["message"]
    served.assert_serves(version)


def test_an_operator_killed_during_a_rollout_finishes_it(served):
    before, version = served.processes(), served.next_version()
    with served.traffic():
        served.declare(version, served.models.source(served.seed(version)))
        eventually(lambda: served.cluster.get("rollout", "policy").get("status", {}).get("conditions"))
        served.cluster.program("operator").kill()
        served.cluster.wait("rollout", "policy", "Ready", seconds=120)
    served.assert_serves(version)
    assert served.processes() == before
    served.roll_out()
