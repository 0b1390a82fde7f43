"""A fleet's objects, on a real API server. No engine starts here."""

import asyncio
import re
import time
from contextlib import AsyncExitStack, aclosing

import pytest

from enginefleet import Fleet
from enginefleet.api import errors
from enginefleet.kube.client import Kind, Kube
from tests.support.cluster import Cluster, eventually, gpu_fleet, resource, started, uids
from tests.support.serving import START_SECONDS

CHILDREN = "pods,deployments,services,secrets,roles,rolebindings,poddisruptionbudgets"
WRITES = "POST|PUT|PATCH|APPLY|DELETE"


def writes(cluster):
    """The API server's counts of each sort of write that the operator makes."""
    children = f'(?:ingresses|networkpolicies|{CHILDREN.replace(",", "|")})".*subresource=""'
    own = '(?:enginefleets|modelrollouts|weightgroups)"'  # A child's status is Kubernetes' to write.
    pattern = rf'^apiserver_request_total{{(.*resource="(?:{own}|{children}).*verb="(?:{WRITES})".*)}} (\d+)'
    return dict(re.findall(pattern, cluster.kubectl("get", "--raw", "/metrics"), re.MULTILINE))


def test_a_fleet_becomes_pods_a_gateway_services_and_tokens(cluster):
    model = {"source": "hf://a/b", "volumes": [{"path": "/models", "hostPath": "/srv/models"}]}
    cluster.apply(
        gpu_fleet(replicas=2, model=model, bundle={"tensorParallel": 4, "memory": "1Gi", "disk": "2Gi"})
    )
    pods = cluster.wait_for_engines(2)
    for index, pod in enumerate(pods):
        (container,) = pod["spec"]["containers"]
        assert container["resources"] == {
            "limits": {"nvidia.com/gpu": "4"},
            "requests": {"nvidia.com/gpu": "4", "cpu": "5", "memory": "1Gi", "ephemeral-storage": "2Gi"},
        }
        assert pod["metadata"]["labels"]["enginefleet.io/engine"] == str(index)
        assert pod["metadata"]["labels"]["enginefleet.io/node-rank"] == "0"
        assert {mount["mountPath"] for mount in container["volumeMounts"]} >= {"/models", "/dev/shm"}
        assert not any("projected" in volume for volume in pod["spec"]["volumes"])
    assert [service["metadata"]["name"] for service in cluster.list("services")] == [
        "policy-engines",
        "policy-gateway",
    ]
    assert len({cluster.token(kind) for kind in ("inference", "admin", "internal")}) == 3
    assert (
        "Insufficient nvidia.com/gpu"
        in cluster.wait("fleet", "policy", "Reconciling", "Unschedulable")["message"]
    )
    assert re.search(r"policy +vllm +2 +0 +False +Unschedulable", cluster.kubectl("get", "fleet"))
    assert cluster.events("PodCreated")
    fleet = cluster.get("fleet", "policy")["metadata"]
    assert "finalizers" not in fleet
    assert not any("kopf" in key for key in fleet["annotations"])


def test_it_scales_replaces_lost_pods_and_cleans_up(cluster):
    cluster.apply(gpu_fleet())
    first = uids(cluster.wait_for_engines(1))
    cluster.kubectl("scale", "fleet", "policy", "--replicas=3")
    pods = cluster.wait_for_engines(3)
    assert first < uids(pods)
    scale = lambda: cluster.kubectl("get", "fleet", "policy", "--subresource=scale", "-ojsonpath={.status}")  # noqa: E731
    eventually(lambda: scale() == '{"replicas":3,"selector":"enginefleet.io/fleet=policy"}')

    cluster.kubectl("delete", "pod", pods[1]["metadata"]["name"])
    failed = '{"status": {"phase": "Failed", "reason": "Evicted"}}'
    cluster.kubectl("patch", "pod", pods[2]["metadata"]["name"], "--subresource=status", "-p", failed)
    eventually(lambda: len(now := uids(cluster.engines())) == 3 and now & uids(pods) == first)

    cluster.patch("fleet", "policy", replicas=1)
    assert uids(cluster.wait_for_engines(1)) == first
    cluster.kubectl("delete", "fleet", "policy")
    eventually(lambda: not cluster.list(CHILDREN), seconds=90)


def test_a_pod_deleted_while_the_operator_is_blind_is_replaced(cluster):
    cluster.apply(gpu_fleet(replicas=2))
    lost, kept = cluster.wait_for_engines(2)
    operator = cluster.program("operator")
    operator.suspend()
    cluster.kubectl("delete", "pod", lost["metadata"]["name"])
    operator.kill()  # It never sees the deletion.
    eventually(lambda: len(now := uids(cluster.engines())) == 2 and now & uids([lost, kept]) == uids([kept]))


@pytest.fixture
def own_cluster():
    """The API server counts writes for all namespaces together."""
    with started() as home, Cluster.in_new_namespace(home) as cluster:
        yield cluster


def test_a_converged_fleet_causes_no_writes_even_across_a_restart(own_cluster):
    cluster = own_cluster
    cluster.apply(
        gpu_fleet(replicas=2),
        resource("ModelRollout", "policy", fleet="policy", version=1, source="hf://a/c"),
    )
    cluster.kubectl("wait", "deployment/policy-gateway", "--for=create", "--timeout=60s")
    cluster.kubectl("wait", "deployment/policy-gateway", "--for=condition=Available", "--timeout=60s")
    cluster.kubectl(
        "wait", "pod", "-l", "enginefleet.io/store=policy", "--for=condition=Ready", "--timeout=60s"
    )
    cluster.wait("fleet", "policy", "Reconciling", "Unschedulable")

    def settled_count():
        count = writes(cluster)
        time.sleep(3)
        return count == writes(cluster) and count

    def logins():
        return cluster.home.log("operator").read_text().count("has finished")

    count, before = eventually(settled_count), logins()
    assert any('resource="pods"' in sort for sort in count)
    assert any('resource="enginefleets"' in sort for sort in count)
    status = cluster.get("fleet", "policy")["status"]
    cluster.program("operator").kill()
    eventually(lambda: logins() > before)
    time.sleep(5)
    assert cluster.get("fleet", "policy")["status"] == status
    assert writes(cluster) == count


def test_deleted_and_altered_children_are_restored(cluster):
    cluster.apply(gpu_fleet(replicas=0))
    cluster.wait("fleet", "policy", "Ready")
    token = cluster.token("admin")
    cluster.kubectl("delete", "service", "policy-gateway")
    cluster.kubectl("patch", "role", "policy-gateway", "-p", '{"rules": []}')
    eventually(
        lambda: cluster.get("service", "policy-gateway") and cluster.get("role", "policy-gateway")["rules"]
    )
    assert cluster.token("admin") == token

    cluster.kubectl("delete", "secret", "policy-tokens")
    eventually(lambda: cluster.get("secret", "policy-tokens"))
    assert cluster.token("admin") != token


def test_somebody_elses_object_is_never_taken_over(cluster):
    cluster.kubectl("create", "secret", "generic", "policy-tokens", "--from-literal=mine=1")
    cluster.apply(gpu_fleet())
    assert "Secret policy-tokens" in cluster.wait("fleet", "policy", "Stalled", "NameTaken")["message"]
    assert (cluster.get("secret", "policy-tokens")["data"].keys(), cluster.engines()) == ({"mine"}, [])
    cluster.kubectl("delete", "secret", "policy-tokens")
    cluster.wait_for_engines(1)


def test_a_quota_shows_in_the_condition(cluster):
    cluster.kubectl("create", "quota", "gpus", "--hard=requests.nvidia.com/gpu=1")
    eventually(lambda: cluster.get("quota", "gpus")["status"].get("used"))
    cluster.apply(gpu_fleet(replicas=2))
    assert "exceeded quota" in cluster.wait("fleet", "policy", "Stalled", "CreateRefused")["message"]


def test_any_legal_name_works(cluster):
    name = "7b.model-" + "x" * 200
    cluster.apply(gpu_fleet(name, sync={"method": "checkpoint"}))
    cluster.wait("fleet", name, "Reconciling", "Unschedulable")
    with Fleet.from_cluster(name, namespace=cluster.namespace, kubeconfig=cluster.home.kubeconfig) as fleet:
        assert fleet.version is None
        with pytest.raises(errors.UnavailableError, match="Insufficient nvidia.com/gpu"):  # noqa: RUF043
            fleet.generate(["Hi"], timeout=1)
        with pytest.raises(errors.PublishRefusedError, match="method checkpoint"):
            fleet.publish({}, version=1)


def test_resources_may_arrive_in_any_order(cluster):
    cluster.apply(
        resource("ModelRollout", "early", fleet="policy", version=3, source="hf://a/c"),
        resource("WeightGroup", "early", fleet="policy", masterAddress="trainer", masterPort=29500),
    )
    with pytest.raises(errors.NotFoundError, match="no EngineFleet policy"):
        Fleet.from_cluster("policy", namespace=cluster.namespace, kubeconfig=cluster.home.kubeconfig)
    for kind in ("rollout", "weightgroup"):
        cluster.wait(kind, "early", "Reconciling", "FleetNotFound")
    cluster.apply(gpu_fleet(replicas=0, sync={"method": "none"}))
    for kind in ("rollout", "weightgroup"):
        cluster.wait(kind, "early", "Stalled", "SyncDisabled")
    cluster.patch("fleet", "policy", sync={"method": "nccl"})
    for kind in ("rollout", "weightgroup"):
        cluster.wait(kind, "early", "Reconciling", "WaitingForEngines")


def test_a_missing_model_stalls_the_fleet_with_the_cause(cluster):
    cluster.apply(gpu_fleet(model={"source": "file:///no/such/model"}, bundle={"device": "cpu"}))
    stalled = cluster.wait("fleet", "policy", "Stalled", "SourceUnavailable", seconds=START_SECONDS)
    assert "/no/such/model" in stalled["message"]
    eventually(lambda: cluster.events("SourceUnavailable"))


def test_an_image_without_a_supported_engine_is_refused(cluster, models):
    engine = {"type": "vllm", "image": "localhost/enginefleet/operator:any"}
    cluster.apply(gpu_fleet(model={"source": models.source(0)}, engine=engine, bundle={"device": "cpu"}))
    assert (
        "only 0.36.x is supported"
        in cluster.wait("fleet", "policy", "Stalled", "UnsupportedEngine")["message"]
    )


async def test_open_watches_leave_room_for_requests(cluster):
    """An operator has one for each of its namespaces."""
    async with aclosing(await Kube.connect(cluster.home.kubeconfig)) as kube, AsyncExitStack() as stack:
        path = Kind("v1", "serviceaccounts").path(cluster.namespace)
        version = await kube.version_of(path)
        cluster.kubectl("create", "serviceaccount", "news")
        async with asyncio.timeout(60):
            for _ in range(110):
                await anext(
                    await stack.enter_async_context(aclosing(kube.watch(path, resourceVersion=version)))
                )
            assert await kube.items(path)
