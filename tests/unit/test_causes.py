"""Why an engine does not serve, from its process or its pod to the fleet's condition."""

import asyncio
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest.mock import AsyncMock, MagicMock

import pytest
from huggingface_hub import constants

from enginefleet.api.errors import (
    EngineFailedError,
    Failure,
    FleetError,
    OutOfMemoryError,
    SourceUnavailableError,
)
from enginefleet.api.fleet import EngineFleet
from enginefleet.api.names import SHARED_MEMORY_ENV
from enginefleet.controller.observe import observe_engine
from enginefleet.controller.plan.restarts import Restarts
from enginefleet.controller.plan.status import fleet_verdict
from enginefleet.transport.waiting import race
from enginefleet.weights.sources import hub
from enginefleet_engine.agent import process, steps
from enginefleet_engine.agent.engine import Engine
from tests.support.plans import SERVING, SPEC, engine, silent

CUDA = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
ECHO = "RuntimeError: Engine core initialization failed. See root cause above."


@pytest.fixture
def kills(tmp_path, monkeypatch):
    """The cgroup's counters, at which an earlier kill is on record."""
    monkeypatch.setenv(SHARED_MEMORY_ENV, str(tmp_path))
    (events := tmp_path / "memory.events").write_text("oom 4\noom_kill 1\noom_group_kill 0\n")
    monkeypatch.setattr(process, "_OOM_COUNTS", (events, tmp_path / "absent"))
    return events


async def end_of(script, *arguments):
    with pytest.raises(FleetError) as raised:
        async with process.spawned("vllm", ["-S", "-u", "-c", script, *arguments], {}) as running:
            await running.until_exit()
    return raised.value.to_failure()


@pytest.mark.parametrize(
    ("output", "reason", "cause"),
    [
        (
            "".join(f"ImportError: no extra{n}\n" for n in range(5))
            + f"\x1b[1;36m(Worker pid=7)\x1b[0m ERROR {CUDA}\n"
            + f"{ECHO}\n" * 99,
            "OutOfMemory",
            "CUDA out of memory. Tried to allocate 2.00 GiB",
        ),
        ("RuntimeError: Not enough memory. Please try to increase it\n", "OutOfMemory", "Not enough"),
        ("ValueError: bad rope\n" + f"{ECHO}\n" * 99, "EngineFailed", f"ValueError: bad rope; {ECHO}"),
        (f"WARNING {CUDA}, retrying\nserve: error: unrecognized: --x", "EngineFailed", "1: error: unrec"),
        ("loading\nno driver found\n\n", "EngineFailed", "its last line was: no driver found"),
    ],
    ids=["cuda", "kv", "echoes", "flag", "no exception"],
)
async def test_the_root_cause_is_found_in_an_engines_output(kills, output, reason, cause):
    failure = await end_of("import sys; sys.stdout.write(sys.argv[1]); sys.exit(1)", output)
    assert failure.reason == reason
    assert cause in failure.message


async def test_an_earlier_kill_for_memory_is_not_blamed(kills):
    kills.write_text("oom 9\noom_kill 7\n")
    failure = await end_of("import os; os.kill(os.getpid(), 9)")
    assert (failure.reason, "signal 9" in failure.message) == ("EngineFailed", True)


async def test_a_worker_that_was_killed_for_memory_is_the_cause_although_its_server_lives(kills):
    with pytest.raises(OutOfMemoryError, match="the kernel"):
        async with process.spawned("vllm", ["-S", "-c", "import time; time.sleep(600)"], {}):
            kills.write_text("oom_kill 2\n")
            raise EngineFailedError("the engine's worker 0 does not answer")


async def test_what_an_engine_logs_during_a_load_is_not_forgotten(monkeypatch):
    """A Keep step would clear the record of its output."""
    monkeypatch.setattr("enginefleet_engine.agent.engine._CHECK_SECONDS", 0.001)
    taken = []

    async def take(step):
        taken.append(type(step))
        return []

    async def load(_):
        taken.clear()
        await asyncio.sleep(0.1)
        assert steps.Keep not in taken

    ranks = MagicMock(take=take, driver=AsyncMock(load=load))
    running = Engine(ranks, [])

    async def load_and_idle():
        await running.load("0" * 32)
        while steps.Keep not in taken:
            await asyncio.sleep(0.001)

    await race(running.until_silent(), load_and_idle())


def verdict_of(*engines):
    fleet = EngineFleet(metadata={"name": "f"}, spec=SPEC.replace(replicas=len(engines)))
    return fleet_verdict(fleet, SERVING, engines, Restarts(), template="now", gateway_ready=True)


def pod(state, last=None, *, ready=False, since="2027-01-01T00:00:00Z"):
    container = {"name": "engine", "ready": ready, "state": state, "lastState": {"terminated": last or {}}}
    conditions = [{"type": "Ready", "status": str(ready), "lastTransitionTime": since}]
    body = {
        "metadata": {"name": "p", "uid": "p", "labels": {}},
        "spec": {"nodeName": "n"},
        "status": {"phase": "Running", "containerStatuses": [container], "conditions": conditions},
    }
    return observe_engine([body], None)


def test_a_container_that_was_killed_for_memory_says_so_until_it_has_been_ready_again():
    killed = {"reason": "OOMKilled", "exitCode": 137}
    running = {"running": {"startedAt": "2027-01-01T00:05:00Z"}}
    looping = {"waiting": {"reason": "CrashLoopBackOff", "message": "back-off 10s"}}
    for each in (pod({"terminated": killed}), pod(looping, killed), pod(running, killed)):
        assert verdict_of(each)[1:] == (
            "OutOfMemory",
            "p: container engine was OOMKilled; it needs more memory",
        )
    assert pod(running, killed, ready=True).trouble is None
    assert pod(running, killed, since="2027-01-01T09:00:00Z").trouble is None
    assert "status 3" in verdict_of(pod(looping, {"reason": "Error", "exitCode": 3})).message
    pull = {"waiting": {"reason": "ImagePullBackOff", "message": "not found"}}
    assert verdict_of(pod(pull, killed))[1:] == ("ImagePullBackOff", "p: not found")


def test_a_fleet_that_is_short_of_engines_says_what_they_wait_for():
    died = engine(1, live=None, failure=Failure(reason="OutOfMemory", message="CUDA"))
    assert verdict_of(engine(0), died) == ("Reconciling", "OutOfMemory", "pod-1 is restarting: CUDA")
    for other, wait in [
        (engine(1, live=None, pod={"running": False}), "pulling the image"),
        (silent(1), "cannot reach"),
        (engine(1, live=None), "being fetched"),
        (engine(1, live=None, holds=("0" * 32,)), "being loaded"),
    ]:
        assert wait in verdict_of(engine(0), other).message


def test_a_gated_model_is_called_that(tmp_path, monkeypatch):
    class Gate(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(403)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Gate) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        try:
            with pytest.raises(SourceUnavailableError, match=r"gated: .*spec\.model\.tokenSecret"):
                hub.locate("some/model", tmp_path)
        finally:
            server.shutdown()
