"""Real engines that cannot start."""

import time

import pytest

from tests.support.cluster import eventually, gpu_fleet, process_of
from tests.support.serving import START_SECONDS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("engine", "argument", "reason", "cause"),
    [
        ("vllm", "--no-such-flag", "EngineFailed", "unrecognized arguments: --no-such-flag"),
        ("sglang", "--schedule-policy=best", "EngineFailed", "--schedule-policy: invalid choice: 'best'"),
        ("vllm", "--kv-cache-memory-bytes=9000G", "OutOfMemory", "Available memory on node"),
    ],
    ids=["vllm flag", "sglang value", "vllm memory"],
)
def test_the_cause_is_in_the_condition(cluster, models, engine, argument, reason, cause):
    cluster.apply(
        gpu_fleet(
            model={"source": models.source(0), "maxModelLen": 256},
            engine={"type": engine, "args": [argument]},
            bundle={"device": "cpu"},
            sync={"method": "none"},
        )
    )
    stalled = cluster.wait("fleet", "policy", "Stalled", seconds=START_SECONDS)
    assert (stalled["reason"], cause in stalled["message"]) == (reason, True), stalled
    assert cause in cluster.kubectl("get", "fleet", "-o", "wide")


def test_an_engine_that_hangs_while_swapping_is_proved_does_not_get_the_whole_time_to_start(cluster, models):
    cluster.apply(gpu_fleet(model={"source": models.source(0), "maxModelLen": 256}, bundle={"device": "cpu"}))
    (pod,) = cluster.wait_for_engines(1)
    staging = cluster.home.state / "pods" / pod["metadata"]["uid"] / "volumes" / "staging"
    link = eventually(lambda: next(staging.glob("v1/scratch-*/model.safetensors"), None), START_SECONDS)
    (engine,) = eventually(process_of(cluster.engines()[0]).children)
    while link.exists():  # It goes once the engine answers, and the proof takes only a second.
        time.sleep(0.005)
    engine.suspend()
    assert (
        "vllm has not answered for 60 s" in cluster.wait("fleet", "policy", "Stalled", seconds=120)["message"]
    )
