"""Real engines that cannot start."""

import time
from pathlib import Path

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


def test_ranks_that_die_under_a_lingering_server_do_not_get_the_whole_time_to_start(cluster, models):
    cluster.apply(gpu_fleet(model={"source": models.source(0), "maxModelLen": 256}, bundle={"device": "cpu"}))

    def server():
        running = [pod for pod in cluster.engines() if pod["status"]["phase"] == "Running"]
        children = [child for pod in running for child in process_of(pod).children()]
        return next((child for child in children if "serve" in child.cmdline()), None)

    engine = eventually(server, START_SECONDS)
    weights = Path(engine.cmdline()[engine.cmdline().index("serve") + 1], "model.safetensors")
    while weights.exists():  # They go once the engine answers. Proving that it can swap takes a second.
        time.sleep(0.005)
    engine.suspend()
    time.sleep(5)  # By then the agent waits for the server.
    for rank in engine.children(recursive=True):
        rank.kill()
    assert "worker 0 does not answer" in cluster.wait("fleet", "policy", "Stalled", seconds=60)["message"]
