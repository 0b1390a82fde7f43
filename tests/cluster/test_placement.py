"""Bundles and placement, with the real scheduler."""

import json
import time
from collections import Counter

import pytest

from tests.support.cluster import RefusedError, eventually, uids
from tests.support.nodes import RACK, Nodes
from tests.support.volcano import pod_group_definition


@pytest.fixture
def nodes(cluster):
    with Nodes.of(cluster) as nodes:
        yield nodes


def label(pod, name):
    return pod["metadata"]["labels"][f"enginefleet.io/{name}"]


def test_a_policy_and_its_judge_are_placed_as_one_group_and_mapped_to_nodes(cluster, nodes):
    nodes.add(*"aaaaa")
    cluster.apply(nodes.fleet(gpus=16, replicas=2, placement={"group": ["judge"]}))
    assert (
        "no EngineFleet judge" in cluster.wait("fleet", "policy", "Reconciling", "WaitingForGroup")["message"]
    )
    assert cluster.engine_pods() == []
    cluster.apply(nodes.fleet("judge", gpus=2, placement={"group": ["policy"]}))
    eventually(lambda: all(each["status"].get("groupPlaced") for each in cluster.list("enginefleets")))
    pods = cluster.engine_pods() + cluster.engine_pods("judge")
    assert [int(pod["spec"]["containers"][0]["resources"]["limits"][nodes.gpu]) for pod in pods] == [
        8,
        8,
        8,
        8,
        2,
    ]
    for pod in pods:
        engine = nodes.map(label(pod, "fleet"))[int(label(pod, "engine"))]
        assert engine[int(label(pod, "node-rank"))] == pod["spec"]["nodeName"]
    assert len({pod["spec"]["nodeName"] for pod in pods}) == 5
    assert "policy-engines" in [each["metadata"]["name"] for each in cluster.list("networkpolicies")]
    scale = json.loads(cluster.kubectl("get", "fleet", "policy", "--subresource=scale", "-ojson"))["status"]
    assert len(cluster.list("pods", "-l", scale["selector"])) == scale["replicas"] == 2


def test_the_status_says_why_an_engine_is_unplaced_until_it_is(cluster, nodes):
    nodes.add("a")
    cluster.apply(nodes.fleet(gpus=8, replicas=2))
    (unplaced,) = eventually(lambda: [each for each in nodes.statuses() if "reason" in each])
    assert (unplaced["reason"], unplaced["nodes"]) == ("Unschedulable", [""])
    assert f"Insufficient {nodes.gpu}" in unplaced["message"]
    nodes.add("a")
    eventually(lambda: len(nodes.placed()) == 2 and not any("reason" in each for each in nodes.statuses()))


@pytest.mark.parametrize(("placement", "used"), [({}, 1), ({"policy": "Spread"}, 4)])
def test_engines_are_packed_unless_asked_to_spread(cluster, nodes, placement, used):
    nodes.add(*"aaaa")
    cluster.apply(nodes.fleet(replicas=8, placement=placement))
    eventually(lambda: len(nodes.placed()) == 8)
    assert len({node for (node,) in nodes.placed()}) == used


def test_an_engine_stays_inside_one_topology_domain(cluster, nodes):
    nodes.add(*"abcabc")
    cluster.apply(nodes.fleet(gpus=16, placement={"topologyKey": RACK, "timeoutSeconds": 1}, replicas=3))
    eventually(lambda: len(nodes.placed()) == 3, 120)
    assert sorted(first[0] + second[0] for first, second in nodes.placed()) == ["aa", "bb", "cc"]


def test_a_half_placed_engine_lets_go_so_that_another_can_run(cluster, nodes):
    nodes.add("a", "a")
    cluster.apply(nodes.fleet("large", gpus=24, placement={"timeoutSeconds": 2}))
    eventually(lambda: sum(map(bool, [*nodes.map("large"), []][0])) == 2)
    cluster.apply(nodes.fleet(gpus=16))
    eventually(nodes.placed)
    assert "some of its pods found no node" in cluster.get("fleet", "large")["status"]["backoffs"][0]["cause"]


def test_a_group_that_does_not_fit_holds_no_gpus_for_ever(cluster, nodes):
    nodes.add("a")
    group = {"group": ["policy", "judge"], "timeoutSeconds": 2}
    cluster.apply(nodes.fleet(gpus=8, placement=group), nodes.fleet("judge", gpus=8, placement=group))
    eventually(lambda: any("of its group found no node" in each for each in cluster.events("PodDeleted")))
    nodes.add("a")
    eventually(lambda: all(each["status"].get("groupPlaced") for each in cluster.list("enginefleets")))


def test_an_engine_that_loses_a_pod_restarts_whole_with_back_off_up_to_its_limit(cluster, nodes):
    def lose_a_follower():
        pods = eventually(lambda: len(now := cluster.engine_pods()) == 2 and nodes.placed() and now)
        cluster.kubectl("delete", "pod", pods[1]["metadata"]["name"], "--force")
        return pods

    nodes.add("a", "a")
    cluster.apply(nodes.fleet(gpus=16, lifecycle={"maxRestarts": 2}))
    eventually(nodes.placed)
    # The operator sees no event, and the spec changes too: no old leader may get new followers.
    operator = cluster.program("operator")
    operator.suspend()
    first = lose_a_follower()
    cluster.patch("fleet", "policy", model={"maxModelLen": 99})
    operator.kill()
    second = eventually(
        lambda: len(now := cluster.engine_pods()) == 2 and not uids(now) & uids(first) and now
    )
    assert len({pod["metadata"]["annotations"]["enginefleet.io/template"] for pod in second}) == 1

    lose_a_follower()
    assert "node rank 1" in cluster.wait("fleet", "policy", "Reconciling", "BackOff")["message"]
    leader, _ = lose_a_follower()
    cluster.wait("fleet", "policy", "Stalled", "RestartLimit")
    assert uids(cluster.engine_pods()) == uids([leader])
    cluster.kubectl("delete", "pod", leader["metadata"]["name"], "--force")
    eventually(lambda: len(cluster.engine_pods()) == 2)


def test_a_changed_spec_rolls_on_a_full_cluster(cluster, nodes):
    nodes.add("a", "a")
    cluster.apply(nodes.fleet(gpus=8, replicas=2))
    eventually(lambda: len(nodes.placed()) == 2)
    before = uids(cluster.engines())
    cluster.patch("fleet", "policy", engine={"args": ["--max-num-seqs=8"]})
    eventually(
        lambda: not uids(now := cluster.engines()) & before and all("nodeName" in p["spec"] for p in now)
    )
    assert len(cluster.wait_for_engines(2)) == 2


def test_the_budget_lets_evictions_take_one_engine_at_a_time(cluster, nodes):
    def evict(pod):
        name = pod["metadata"]["name"]
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"/api/v1/namespaces/{cluster.namespace}/pods/{name}/eviction"
        cluster.kubectl("create", "--raw", path, "-f", "-", stdin=json.dumps(body))

    nodes.add(*"aaaa")
    cluster.apply(nodes.fleet(gpus=16, replicas=2))
    eventually(lambda: len(nodes.placed()) == 2)
    pods = cluster.engine_pods()
    ready = {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}
    for pod in pods:
        cluster.kubectl(
            "patch", "pod", pod["metadata"]["name"], "--subresource=status", "-p", json.dumps(ready)
        )
    eventually(lambda: cluster.get("pdb", "policy-engines")["status"]["disruptionsAllowed"] == 1)
    evict(pods[1])
    with pytest.raises(RefusedError, match="disruption budget"):
        evict(pods[2])
    eventually(lambda: uids(cluster.engine_pods()) & uids(pods) == uids(pods[2:]))


def test_time_in_kueues_queue_shows_and_counts_against_no_deadline(cluster, nodes):
    """The gate stands in for the one that Kueue's webhook adds."""
    nodes.add("a", "a")
    gated = {"spec": {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]}}
    placement = {"gang": {"scheduler": "kueue", "queue": "rl"}, "timeoutSeconds": 1}
    cluster.apply(nodes.fleet(gpus=16, placement=placement, engine={"type": "vllm", "podTemplate": gated}))
    cluster.wait("fleet", "policy", "Reconciling", "Queued")
    pods = cluster.engine_pods()
    assert len({pod["metadata"]["labels"]["kueue.x-k8s.io/pod-group-name"] for pod in pods}) == 1
    for rank, pod in enumerate(pods):
        labels, notes = pod["metadata"]["labels"], pod["metadata"]["annotations"]
        assert (labels["kueue.x-k8s.io/queue-name"], labels["kueue.x-k8s.io/pod-group-pod-index"]) == (
            "rl",
            str(rank),
        )
        assert notes["kueue.x-k8s.io/pod-group-total-count"] == "2"
    time.sleep(4)
    assert nodes.statuses()[0]["reason"] == "Queued"
    for pod in pods:
        opened = '{"spec": {"schedulingGates": null}}'
        cluster.kubectl("patch", "pod", pod["metadata"]["name"], "--type=merge", "-p", opened)
    eventually(nodes.placed)
    assert uids(cluster.engine_pods()) == uids(pods)


def test_volcano_gets_a_pod_group_for_each_engine_or_for_a_whole_group(cluster, nodes):
    gang = {"gang": {"scheduler": "volcano", "queue": "rl", "priorityClass": "high"}}
    cluster.apply(nodes.fleet(gpus=16, replicas=2, placement=gang))
    cluster.wait("fleet", "policy", "Stalled", "SchedulerMissing")
    cluster.apply(pod_group_definition())
    cluster.kubectl("wait", "crd/podgroups.scheduling.volcano.sh", "--for=condition=Established")
    together = gang | {"group": ["first", "second"]}
    cluster.apply(
        nodes.fleet("first", gpus=16, placement=together), nodes.fleet("second", placement=together)
    )
    groups = eventually(lambda: len(found := cluster.list("podgroups")) == 3 and found)
    ganged = "--field-selector=spec.schedulerName=volcano"
    pods = eventually(lambda: len(found := cluster.list("pods", ganged)) == 7 and found)
    named = Counter(pod["metadata"]["annotations"]["scheduling.k8s.io/group-name"] for pod in pods)
    assert {each["metadata"]["name"]: each["spec"]["minMember"] for each in groups} == named
    assert groups[0]["spec"] == {
        "minMember": 3,
        "minResources": {nodes.gpu: "17"},
        "queue": "rl",
        "priorityClassName": "high",
    }
