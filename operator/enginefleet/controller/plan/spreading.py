"""Between staging and the commit on all engines: some serve the new version, and it can still be given up."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from enginefleet.api.base import seconds_of, timestamp
from enginefleet.api.errors import EngineFailedError, Failure
from enginefleet.api.revision import Revision, Spread, Weights
from enginefleet.api.strategy import Strategy
from enginefleet.controller.plan.engines import Engine


@dataclass(frozen=True)
class Course:
    """What a rollout says besides its version, and the time."""

    strategy: Strategy = Strategy()
    generation: int = 0
    promoted: str = ""
    aborted: str = ""
    now: float = 0
    idle_seconds: float = 0
    """How long `progress` has been the same."""
    history: Sequence[Revision] = ()


Told = dict[tuple[int, str], str]
"""By serial and pod uid, the run of each agent that was seen to follow a spreading version."""


def with_falls(weights: Weights, engines: Sequence[Engine], told: Told) -> tuple[list[Engine], Told]:
    """An agent cannot report that the version has killed its container, so the operator remembers it."""
    if weights.target is None or weights.phase != "Spreading":
        return list(engines), {}
    serial = weights.target.serial
    told = {
        (serial, e.uid): e.agent.run for e in engines if e.agent.wanted == serial and not e.is_store
    } | told
    return [
        replace(
            each, fell=not each.terminating and told.get((serial, each.uid), each.agent.run) != each.agent.run
        )
        for each in engines
    ], told


def progress(weights: Weights, engines: Sequence[Engine]) -> tuple[object, ...] | None:
    """Changes whenever an engine gets further. None while no deadline runs, as with all pods in a queue."""
    target, spread = weights.abortable, weights.spread
    agents = [engine.agent for engine in engines if engine.present and not engine.is_store]
    if not (target and agents) or (spread and spread.paused):
        return None
    staged = sum(bool(agent.staged_for(target.serial)) for agent in agents)
    return target.serial, spread, staged, sum(agent.serves(target.serial) for agent in agents)


def reason_to_give_up(weights: Weights, course: Course, engines: Sequence[Engine]) -> Failure | None:
    target, seconds = weights.abortable, course.strategy.progress_deadline_seconds
    if target is None:
        return None
    if course.aborted == str(target.serial):
        return Failure(reason="Aborted", message="The rollout was aborted; change its spec to go on")
    if course.idle_seconds >= seconds:
        cause = f": {weights.failure.message}" if weights.failure else ""
        return Failure(
            reason="ProgressDeadlineExceeded", message=f"No engine got further in {seconds} s{cause}"
        )
    failures = list(filter(None, (_failure(engine, target.serial) for engine in engines)))
    if weights.phase != "Spreading" or not failures:
        return None
    # A canary is there to be believed. Otherwise the budget says how many may fail while others serve it.
    tolerant = not course.strategy.trial and _arrived(engines, target.serial)
    return None if tolerant and len(failures) < course.strategy.max_unavailable else failures[0]


def _failure(engine: Engine, serial: int) -> Failure | None:
    if (setback := engine.agent.setback_for(serial)) and setback.loading:
        return setback.failure.replace(message=f"{engine.pod}: {setback.failure.message}")
    if engine.fell and (engine.answers or not engine.running):  # Otherwise it may be only the network.
        return EngineFailedError(f"{engine.pod}: its container ended under the new version").to_failure()
    return None


def is_gradual(target: Revision, course: Course, engines: Sequence[Engine]) -> bool:
    reports = (engine.agent.staged_for(target.serial) for engine in engines)
    restarts = any(report and report.needs_restart for report in reports)
    in_turn = (restarts or course.strategy.type == "Rolling") and any(engine.serving for engine in engines)
    return in_turn or course.strategy.type == "Canary"


def next_spread(
    spread: Spread | None, serial: int, course: Course, engines: Sequence[Engine]
) -> Spread | None:
    """None when every engine that can serves the version."""
    trial = course.strategy.trial
    steps = trial.steps if trial else ()
    first = len(steps) if course.promoted == f"{serial}/all" else spread.step if spread else 0
    count, arrived = len(_eligible(engines, serial)), _arrived(engines, serial)
    for step in range(min(first, len(steps)), len(steps) + 1):
        percent = steps[step].percent if step < len(steps) else 100
        here = Spread(step=step, percent=percent)
        if arrived < _quota(percent, count):
            return here
        if step < len(steps) and course.promoted != f"{serial}/{step}":
            if (pause := steps[step].pause_seconds) is None:
                return here.replace(paused=True)
            known = spread and spread.step == step and spread.paused_until
            until = known or timestamp(course.now + pause)
            if course.now < seconds_of(until):
                return here.replace(paused=True, paused_until=until)
    return None


def chosen(spread: Spread, serial: int, budget: int, engines: Sequence[Engine]) -> set[str]:
    """The engines that are to serve the version now. Their agents remember it, so the status need not."""
    eligible = _eligible(engines, serial)
    told = [engine for engine in eligible if engine.agent.wanted == serial]
    changing = sum(not engine.agent.serves(serial) for engine in told)
    changing += sum(engine.fell or bool(_failure(engine, serial)) for engine in engines)
    room = min(_quota(spread.percent, len(eligible)) - len(told), budget - changing)
    ready = (
        engine for engine in eligible if engine.agent.wanted != serial and engine.agent.staged_for(serial)
    )
    added = sorted(ready, key=lambda each: (each.serving, each.index))[: max(room, 0)]
    return {engine.uid for engine in added} | {each.uid for each in engines if each.agent.wanted == serial}


def _eligible(engines: Sequence[Engine], serial: int) -> list[Engine]:
    return [
        engine
        for engine in engines
        if (engine.up or (engine.present and engine.agent.wanted == serial) or _is_stranded(engine, serial))
        and not (engine.fell or engine.agent.setback_for(serial))
    ]


def _is_stranded(engine: Engine, serial: int) -> bool:
    """It has the new version, and cannot start with the old one, of which every copy may be lost."""
    agent = engine.agent
    has_only_new = agent.staged_for(serial) and not agent.staged_for(agent.wanted)
    return bool(has_only_new and engine.present and not engine.is_store)


def _arrived(engines: Sequence[Engine], serial: int) -> int:
    return sum(engine.present and engine.agent.serves(serial) for engine in engines)


def _quota(percent: int, count: int) -> int:
    """At least one engine. A step leaves one with the old version, if there are two."""
    return max(min(math.ceil(count * percent / 100), count - (percent < 100)), 1)
