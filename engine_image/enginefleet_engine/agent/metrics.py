"""What an agent counts, and what it passes on of its engine's metrics."""

import os
import shutil
from typing import TYPE_CHECKING

from prometheus_client import Counter, Histogram

from enginefleet.api.names import STAGING_ENV
from enginefleet.transport.metrics import SECONDS, exposition, gauge
from enginefleet.weights.store import Store

if TYPE_CHECKING:
    from enginefleet_engine.agent.agent import Agent

FAILURES = Counter("enginefleet_engine_failures", "Runs of the engine that died or did not start.")
STAGING = Histogram("enginefleet_staging_seconds", "Getting a version ready to commit.", buckets=SECONDS)
STALLS = Histogram(
    "enginefleet_commit_stall_seconds",
    "How long a commit blocked the engine.",
    ["method"],
    buckets=(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, *SECONDS[2:]),
)
for _method in ("Swap", "Reload"):
    STALLS.labels(_method)  # Or a rate would miss the first.


async def scrape(store: Store, agent: "Agent | None" = None) -> bytes:
    """A follower has no agent with an engine of its own, and shows only its disk."""
    free = shutil.disk_usage(os.environ[STAGING_ENV]).free
    families = [
        gauge("checkpoints", "Checkpoints on the pod's disk.", len(store.checkpoints)),
        gauge("disk_free_bytes", "Room on the volume that holds them.", free),
    ]
    if agent is None or agent.supervisor is None:
        return exposition(families)
    gate, live, engine = agent.gate, agent.gate.live, agent.supervisor.engine
    families += [
        gauge("engine_serving", "Whether the engine takes requests.", gate.is_open),
        gauge("engine_version", "The version of its live weights.", live.version if live else None),
        gauge("engine_serial", "Their serial.", live.serial if live else None),
        gauge("engine_requests", "Requests that it is running.", len(gate.requests)),
    ]
    return exposition(families) + (await engine.driver.metrics() if engine else b"")
