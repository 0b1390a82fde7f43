"""Manifests that are applied again and again from git, on the server's side."""

import json

import pytest

from enginefleet.api.publishing import PUBLISH_PATH
from enginefleet.controller.render.images import ImageSource
from tests.support.cluster import RefusedError, eventually, gateway_url, gpu_fleet, resource, uids
from tests.support.operators import install
from tests.support.stock import http

PUBLISH = {
    "version": 5,
    "continues": False,
    "publication": {"id": "call", "trainer": "one", "digest": "0" * 32},
}


def sync(cluster, *bodies, verb="apply"):
    """With no force, so a field that the operator had taken would be a conflict."""
    manifests = "\n".join(map(json.dumps, bodies))
    return cluster.kubectl(verb, "--server-side", "--field-manager=git", "-f", "-", stdin=manifests)


def versions(cluster):
    kinds = "enginefleet-all,secrets,services,roles,rolebindings,networkpolicies,deployments"
    return {each["metadata"]["uid"]: each["metadata"]["resourceVersion"] for each in cluster.list(kinds)}


def test_nothing_drifts_and_an_autoscalers_replicas_stay(cluster):
    manifests = (
        resource("WeightGroup", "ranks", fleet="policy", masterAddress="trainer", masterPort=29500),
        resource("ModelRollout", "release", fleet="policy", version=1, source="hf://a/c"),
        gpu_fleet(sync={"method": "nccl"}),
    )
    sync(cluster, *manifests)
    cluster.wait_for_engines(1)
    cluster.kubectl("scale", "fleet", "policy", "--replicas=3")
    pods = uids(cluster.wait_for_engines(3))
    cluster.kubectl("wait", "deployment/policy-gateway", "--for=condition=Available", "--timeout=60s")

    status, reply = http("POST", gateway_url(cluster) + PUBLISH_PATH, cluster.token("admin"), PUBLISH)
    assert (status, b"ModelRollout release declares the version" in reply) == (409, True)

    def a_sync_changes_nothing():
        before = versions(cluster)
        sync(cluster, *manifests)
        return sync(cluster, *manifests, verb="diff") == "" and versions(cluster) == before

    eventually(a_sync_changes_nothing)
    assert uids(cluster.engines()) == pods
    for each in cluster.list("enginefleet-all", "--show-managed-fields"):
        meta = each["metadata"]
        assert meta["generation"] == (2 if each["kind"] == "EngineFleet" else 1)
        assert not meta.keys() & {"annotations", "labels", "finalizers"}
        others = [entry for entry in meta["managedFields"] if entry["manager"] != "git"]
        assert {entry.get("subresource") for entry in others} <= {"status", "scale"}


def test_a_publish_leaves_the_fleet_as_git_has_it_and_git_cannot_take_it_over_unawares(cluster):
    fleet = gpu_fleet(replicas=0)
    sync(cluster, fleet)
    cluster.wait("fleet", "policy", "Ready")
    assert http("POST", gateway_url(cluster) + PUBLISH_PATH, cluster.token("admin"), PUBLISH)[0] == 200
    assert cluster.get("rollout", "policy")["spec"]["version"] == 5
    assert cluster.get("fleet", "policy")["metadata"]["generation"] == 1
    with pytest.raises(RefusedError, match="a trainer published"):
        sync(cluster, resource("ModelRollout", "policy", fleet="policy", version=5, source="hf://a/c"))


def test_ready_is_of_the_observed_generation_and_an_upgrade_rolls_nothing(operators):
    cluster = operators.cluster
    install(cluster)
    operators.allow()
    eventually(lambda: "enginefleets" in cluster.kubectl("api-resources", "--api-group=enginefleet.io"))
    sync(cluster, gpu_fleet(replicas=0, sync={"method": "none"}), gpu_fleet("other"))
    status = cluster.get("fleet", "policy")["status"]
    assert (status["observedGeneration"], "conditions" in status) == (-1, False)

    old = operators.start("--image-tag=old")
    cluster.wait("fleet", "policy", "Ready")
    (pod,) = cluster.wait_for_engines(1, "other")
    old.stop()
    sync(cluster, gpu_fleet(replicas=1, sync={"method": "none"}))
    with pytest.raises(RefusedError, match="timed out"):
        cluster.kubectl("wait", "fleet/policy", "--for=condition=Ready", "--timeout=1s")

    operators.start("--image-tag=new", "--image-pull-policy=Never", "--image-pull-secret=registry")
    cluster.wait("fleet", "policy", "Reconciling", "Unschedulable")
    conditions = cluster.get("fleet", "policy")["status"]["conditions"]
    assert [(each["status"], each["observedGeneration"]) for each in conditions] == [
        ("False", 2),
        ("True", 2),
        ("False", 2),
    ]
    (spec,) = (each["spec"] for each in cluster.engines())
    assert (
        spec["containers"][0]["image"],
        spec["containers"][0]["imagePullPolicy"],
        spec["imagePullSecrets"],
    ) == (
        f"{ImageSource().prefix}/vllm:old",
        "Never",
        [{"name": "registry"}],
    )
    eventually(lambda: cluster.get("fleet", "other")["status"]["images"].get("pullPolicy"))
    assert uids(cluster.engines("other")) == uids([pod])
