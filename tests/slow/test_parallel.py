"""Engines of several ranks, in one pod and in two."""

import pytest

from enginefleet.transport.agents import agent_url
from tests.support.cluster import eventually, process_of
from tests.support.models import MOE
from tests.support.serving import ENGINES, START_SECONDS, Served
from tests.support.stock import http

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


def takes_every_kind_of_update(served):
    served.assert_serves(0)
    served.step()
    with served.traffic(threads=2):
        for _ in range(3):
            commit = served.step().commit
            assert (commit.method, commit.cause) == ("Swap", None)
    served.assert_serves(served.client.version)
    assert len(served.client.verify()) == 1
    served.reset("nccl")
    served.assert_serves(served.publish())
    assert [served.step().commit.method for _ in range(3)] == ["Swap"] * 3
    served.assert_serves(served.client.version)
    assert served.cluster.get("weightgroup", "policy")["status"]["worldSize"] == 3
    served.reset()
    served.assert_serves(served.roll_out())
    served.reset()


@pytest.mark.parametrize("engine", ENGINES)
def test_an_engine_of_two_pods_takes_updates_and_restarts_as_one(home, models, engine):
    bundle = {"tensorParallel": 2, "gpusPerNode": 1}
    with Served.start(home, models, engine, replicas=1, bundle=bundle) as served:
        takes_every_kind_of_update(served)
        for pod in served.cluster.engine_pods():
            assert b"enginefleet_disk_free_bytes{" in http("GET", f"{agent_url(pod)}/metrics")[1]
        version, (pods, runs) = served.step().version, served.processes()
        process_of(served.cluster.engine_pods()[1]).kill()
        eventually(lambda: served.processes()[1] != runs)
        served.wait_until_ready()
        served.assert_serves(version)
        assert served.processes()[0] == pods

        # An evicted follower keeps its ranks running until the leader has finished its requests.
        before = served.cluster.engine_pods()
        with served.traffic(threads=1, max_tokens=200):
            served.cluster.kubectl("delete", "pod", before[1]["metadata"]["name"], "--timeout=60s")
            eventually(lambda: served.processes()[0] not in ([], pods), START_SECONDS)
        names = {pod["metadata"]["name"] for pod in [*before, *served.cluster.engine_pods()]}
        assert len(names) == 4


@pytest.mark.parametrize("engine", ENGINES)
def test_a_pipeline_over_two_pods_takes_updates(home, models, engine):
    bundle = {"pipelineParallel": 2, "gpusPerNode": 1}
    with Served.start(home, models, engine, replicas=1, bundle=bundle) as served:
        takes_every_kind_of_update(served)


@pytest.mark.parametrize("engine", ENGINES)
def test_swaps_on_two_ranks_of_one_pod_equal_a_load(home, models, engine, tmp_path):
    with Served.start(home, models, engine, replicas=1, bundle={"tensorParallel": 2}) as served:
        served.assert_serves(0)
        served.assert_swaps_equal_a_load(tmp_path, count=10)


def test_data_parallel_copies_take_updates_while_they_serve(home, models):
    """SGLang's data-parallel attention does not start on a CPU."""
    with Served.start(home, models, "vllm", replicas=1, bundle={"dataParallel": 2}) as served:
        takes_every_kind_of_update(served)


@pytest.mark.parametrize("whole_experts", [False, True], ids=["split experts", "whole experts"])
def test_updates_do_not_deadlock_ranks_that_step_together(home, models, whole_experts, tmp_path):
    """vLLM's ranks of a mixture of experts meet in each step, also when only one of them has a request."""
    bundle = {"dataParallel": 2, "expertParallel": whole_experts}
    with Served.start(home, models, "vllm", replicas=1, bundle=bundle, **MOE) as served:
        served.step()
        for threads in 1, 3:
            with served.traffic(threads):
                assert {served.step().commit.method for _ in range(10)} == {"Swap"}
                assert served.step(share=1).commit.method == "Reload"
        served.assert_swaps_equal_a_load(tmp_path, count=2)
