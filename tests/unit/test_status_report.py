"""What `status` makes of a large fleet in the middle of a canary."""

import asyncio
import sys

import pytest

from enginefleet.api import names
from enginefleet.api.fleet import EngineFleet
from enginefleet.api.revision import Spread, Stamp
from enginefleet.api.rollout import ModelRollout
from enginefleet.api.scheduling import Counts, Pending
from enginefleet.cli import status
from enginefleet.cli.status_report import Report, Seen, report
from enginefleet.cli.status_text import status_text
from enginefleet.kube.client import KubeError
from tests.support.plans import BASE, DECLARED, SPEC, heading_for

WEIGHTS = heading_for(DECLARED, "Spreading").replace(spread=Spread(step=1, percent=2, paused=True))
FLEET = EngineFleet(metadata={"name": "f"}, spec=SPEC.replace(replicas=100), status={"weights": WEIGHTS})
STRATEGY = {"type": "Canary", "canary": {"steps": [{"percent": 1}, {"percent": 2}, {"percent": 50}]}}
ROLLOUT = ModelRollout(
    metadata={"name": "f"}, spec={"fleet": "f", "version": 7, "source": DECLARED.source, "strategy": STRATEGY}
)


def pod(index, waiting=None):
    container = {"name": "engine", "ready": not waiting, "restartCount": 0}
    container["state"] = {"waiting": waiting} if waiting else {"running": {}}
    return {
        "metadata": {"name": f"p{index}", "uid": str(index), "labels": {names.ENGINE_LABEL: str(index)}},
        "spec": {"nodeName": "n"},
        "status": {
            "containerStatuses": [container],
            "conditions": [{"type": "Ready", "status": str(not waiting)}],
        },
    }


PODS = [*map(pod, range(99)), pod(99, {"reason": "ErrImagePull", "message": "no\n\x1b[2Jsuch"})]


def test_gateways_add_up_and_the_engines_that_stand_out_are_listed():
    weights = {f"p{index}": Stamp(version=7, serial=2) if index > 96 else BASE.stamp for index in range(99)}
    load = Pending(active=5, tags={"eval": Counts(active=5)}, engines={"p98": 12}, weights=weights)
    other = load.replace(active=1, waiting=3, tags={"eval": Counts(active=1), "train": Counts(waiting=3)})
    text = status_text(Report(fleets=[report(Seen(FLEET, [ROLLOUT], PODS, loads=[load, other]))]))
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert "version 7, Canary, step 2 of 3, on 2 of 100 engines" in text
    assert set(lines) >= {
        "Requests 6 running, 3 waiting",
        "tag eval: 6 running, 0 waiting",
        "engine 98 p98 n Ready 0 7 2 12",
        r"engine 99 p99 n ErrImagePull 0 - - - no\n\x1b[2Jsuch",
        "... 68 more engines; -o json lists all",
    }


def test_without_the_gateways_an_engines_version_is_not_guessed_during_a_rollout():
    during = report(Seen(FLEET, [ROLLOUT], PODS))
    assert (during.rollout.updated, {each.weights for each in during.engines}) == (None, {None})
    settled = FLEET.replace(status=FLEET.status.replace(weights=WEIGHTS.replace(target=None)))
    assert [each.weights for each in report(Seen(settled, [], PODS)).engines] == [BASE.stamp] * 99 + [None]


def test_an_evicted_pod_shows_the_cause():
    evicted = pod(0) | {"status": {"phase": "Failed", "reason": "Evicted", "message": "low on: disk"}}
    (engine,) = report(Seen(FLEET, [], [evicted])).engines
    assert (engine.state, engine.message) == ("Evicted", "low on: disk")


async def test_a_watch_redraws_a_terminal_on_change_only_and_outlasts_the_api_server(monkeypatch, capsys):
    empty = Report(fleets=[])
    readings = iter([empty, empty, KubeError(0, "no answer"), empty, asyncio.CancelledError()])

    async def read(*_):
        if isinstance(reading := next(readings), BaseException):
            raise reading
        return reading

    monkeypatch.setattr(status, "_read", read)
    monkeypatch.setattr(status, "_WATCH_SECONDS", 0)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    with pytest.raises(asyncio.CancelledError):
        await status.show(None, None, None, as_json=False, watch=True)
    assert capsys.readouterr() == ("\x1b[H\x1b[2JNo fleets found\n" * 2, "error: no answer\n")
