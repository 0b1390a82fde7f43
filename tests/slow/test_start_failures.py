"""Real engines that cannot start."""

import pytest

from tests.support.cluster import gpu_fleet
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
