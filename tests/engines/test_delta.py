import re
import time

import pytest

from enginefleet.api import errors
from tests.support.cluster import eventually, process_of
from tests.support.models import nudged


def sizes(uploads):
    return [(re.search("as a patch|whole", line)[0], int(line.split()[-2])) for line in uploads()]


def test_a_step_is_sent_once_as_a_patch_and_swapped_in(served, uploads):
    served.reconnect()
    served.step()
    served.assert_serves(served.client.version)
    before = served.processes()
    with served.traffic() as samples:
        for _ in range(3):
            published = served.step()
            completed = time.monotonic()
            assert (published.commit.method, published.commit.cause) == ("Swap", None)
            assert published.digest in served.store_holds()
            served.assert_serves(published.version)
    assert served.processes() == before
    assert {each for began, sample in samples if began > completed for each in sample.versions} == {
        published.version
    }
    (first, whole), *patches = sizes(uploads)
    assert (first, [kind for kind, _ in patches]) == ("whole", ["as a patch"] * 3)
    assert all(size < whole / 50 for _, size in patches)


def test_too_many_changes_are_reloaded_and_the_status_says_why(served):
    served.step()
    published = served.step(share=0.2)
    served.assert_serves(published.version)
    commit = served.cluster.get("fleet", "policy")["status"]["weights"]["active"]["commit"]
    assert (commit["method"], commit["cause"]) == ("Reload", "more than 5% of the elements changed")
    assert served.step().commit.method == "Swap"
    served.assert_serves(served.client.version)


@pytest.mark.parametrize("count", [5, pytest.param(200, marks=pytest.mark.slow)])
def test_after_many_patches_the_engines_own_checksums_are_those_of_a_fresh_load(served, tmp_path, count):
    served.assert_swaps_equal_a_load(tmp_path, count)
    eventually(lambda: len(served.store_holds()) == 1, what="old versions are pruned")


def test_a_close_checkpoint_and_a_close_broadcast_are_swapped_too(served):
    served.roll_out()
    version = served.next_version(nudged(served.by_version[served.client.version]))
    folder = served.models.save(0)
    served.by_version[version].save_pretrained(folder)
    served.declare(version, f"file://{folder}")
    served.cluster.wait("rollout", "policy", "Ready")
    assert served.cluster.get("rollout", "policy")["status"]["history"][0]["commit"]["method"] == "Swap"
    served.assert_serves(version)
    served.reset("nccl")
    assert served.step().commit.method == "Swap"
    served.assert_serves(served.client.version)


def test_a_refused_publish_does_not_cost_the_next_one_its_base(served, uploads):
    version = served.step().version
    with pytest.raises(errors.VersionConflictError):
        served.client.publish(nudged(served.by_version[version]), version=version)
    served.assert_serves(served.step().version)
    assert sizes(uploads)[-1][0] == "as a patch"


def test_a_dry_run_maps_names_and_sends_nothing(served, uploads):
    model = served.models.model(0)
    mapped = served.client.dry_run({f"module.{name}": tensor for name, tensor in model.state_dict().items()})
    assert mapped == {name: f"module.{name}" for name in model.state_dict()}
    with pytest.raises(errors.InvalidWeightsError, match="lack tensor"):
        served.client.dry_run(model, convert=lambda name, tensor: [] if "norm" in name else [(name, tensor)])
    assert uploads() == []


def test_a_lost_store_refills_from_the_engines(served):
    with served.connect() as trainer:
        digest = served.step(trainer).digest
    served.cluster.kubectl("delete", "pod", served.store()["metadata"]["name"])
    eventually(lambda: served.store_holds() == [digest])


def test_a_patch_goes_around_a_frozen_store(served):
    served.step()
    frozen = process_of(served.store())
    frozen.suspend()
    try:
        published = served.step()
    finally:
        frozen.resume()
    served.assert_serves(published.version)
    eventually(lambda: served.store_holds() == [published.digest])


@pytest.mark.slow
def test_a_trainer_of_two_processes_publishes_sharded_weights_and_fails_as_one(served, tmp_path):
    assert served.step_from_two_processes(tmp_path) == [
        "InvalidWeights",
        "InvalidWeights",
        "Swap",
        "VersionConflict",
        "InvalidWeights",
        "True",
        "VersionConflict",
    ]


@pytest.mark.slow
@pytest.mark.parametrize("found_by", ["request", "period", "update"])
def test_an_engine_whose_weights_differ_leaves_rotation_and_is_repaired(served, found_by):
    version, before = served.step().version, served.processes()
    served.behind_the_agent()[0].load(served.models.save(0))
    if found_by == "request":
        with pytest.raises(errors.WeightsDivergedError, match=r"policy-engine-0.*live values of"):
            served.client.verify()
    elif found_by == "period":
        served.cluster.patch("fleet", "policy", sync={"verifySeconds": 1})
    else:
        version = served.step().version
    eventually(lambda: not served.agent_states()[0]["serving"])
    served.wait_until_ready()
    served.assert_serves(version)
    assert (served.processes()[0], served.processes()[1][1]) == (before[0], before[1][1])


@pytest.mark.slow
def test_the_store_on_a_claim_outlasts_every_pod_and_the_trainer(served, tmp_path):
    cluster, size = served.cluster, {"storage": "1Gi"}
    common = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
    volume = common | {"capacity": size, "hostPath": {"path": str(tmp_path)}}
    claim = common | {"resources": {"requests": size}, "volumeName": cluster.namespace}
    for kind, spec in (("PersistentVolume", volume), ("PersistentVolumeClaim", claim)):
        cluster.apply(
            {"apiVersion": "v1", "kind": kind, "metadata": {"name": cluster.namespace}, "spec": spec}
        )
    cluster.patch("fleet", "policy", replicas=0, sync={"store": {"claimName": cluster.namespace}})
    eventually(
        lambda: (
            len(cluster.list("pods", "-l", "enginefleet.io/agent=policy")) == 1 and any(tmp_path.iterdir())
        ),
        120,
    )
    with served.connect() as trainer:
        version = [served.step(trainer).version for _ in range(2)][-1]
    served.reconnect()
    cluster.kubectl("delete", "pods", "-l", "enginefleet.io/agent=policy")
    cluster.patch("fleet", "policy", replicas=2)
    served.wait_until_ready()
    served.assert_serves(version)
    cluster.patch("fleet", "policy", sync={"store": {"claimName": None}})
    eventually(
        lambda: (
            len(cluster.list("pods", "-l", "enginefleet.io/store=policy")) == 1
            and "claimName" not in str(served.store())
        )
    )


@pytest.mark.slow
def test_files_that_are_damaged_on_disk_are_fetched_again_and_never_served(served):
    served.reconnect()  # So that the version is sent whole, and lies in one file.
    version = served.next_version(nudged(served.by_version[served.client.version]))
    digest = served.client.publish(served.by_version[version], version=version).digest
    with served.staged_weights(served.cluster.engines()[0], digest).open("r+b") as file:
        file.seek(-1000, 2)
        file.write(bytes(1000))
    with pytest.raises(errors.WeightsDivergedError):
        served.client.verify()
    served.wait_until_ready()
    served.assert_serves(version)
