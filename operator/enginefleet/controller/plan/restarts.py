"""Which engines lose all their pods together, and how long they wait for new ones.

It is decided from the pods that exist now. An engine is never topped up, so all its pods have one template.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import xxhash

from enginefleet.api.base import seconds_of, timestamp
from enginefleet.api.fleet import FleetSpec
from enginefleet.api.placement import Backoff
from enginefleet.controller.plan.engines import Engine

_FIRST_SECONDS, _MAX_SECONDS, _FORGIVEN_SECONDS = 5, 300, 600


@dataclass(frozen=True)
class Restarts:
    delete: tuple[tuple[Engine, str], ...] = ()
    """Each with the reason."""
    backoffs: tuple[Backoff, ...] = ()
    waiting: tuple[Backoff, ...] = ()
    """Of engines that get no pods yet."""
    given_up: tuple[Engine, ...] = ()
    wake: float | None = None
    """The seconds until this plan changes by itself."""


def plan_restarts(
    spec: FleetSpec,
    template: str,
    engines: Sequence[Engine],
    known: Sequence[Backoff],
    unplaced_fleet: str | None,
    now: float,
) -> Restarts:
    current = sorted((engine for engine in engines if not engine.terminating), key=lambda each: each.index)
    serving, present = {e.index for e in current if e.serving}, {e.index for e in current}
    backoffs = {
        each.index: each
        for each in known
        if (each.index < spec.engines or each.index in present)
        and not (each.index in serving and now > _due(each) + _FORGIVEN_SECONDS)
    }
    delete, given_up, times = [], [], []

    def count_of(engine: Engine) -> int:
        return backoffs[engine.index].restarts if engine.index in backoffs else 0

    def restart(engine: Engine, cause: str, *, longest: float, at_once: bool) -> None:
        count = count_of(engine)
        pause = 0 if at_once and not count else min(_FIRST_SECONDS * 2 ** min(count, 10), longest)
        due = timestamp(now + pause)
        backoffs[engine.index] = Backoff(index=engine.index, restarts=count + 1, cause=cause, not_before=due)
        delete.append((engine, cause))

    limit, timeout = spec.lifecycle.max_restarts, spec.placement.timeout_seconds
    for engine in current:
        if engine.broken and limit is not None and count_of(engine) >= limit:
            given_up.append(engine)
        elif engine.broken:
            restart(engine, engine.broken, longest=_MAX_SECONDS, at_once=True)

    # Engines from before the fleet joined a group do not answer for it.
    grouped = {engine.uid for engine in current if unplaced_fleet and engine.template == template}
    holding = [e for e in current if not e.broken and e.placed_since and (e.uid in grouped or not e.placed)]
    for engine in holding:
        assert engine.placed_since
        # Rivals must not all let go at once. A fleet's first outwaits the others, by a chance amount.
        patience = 2 + xxhash.xxh32_intdigest(engine.uid.encode()) / 2**32 if engine is holding[0] else 1
        if now < (due := engine.placed_since + (1 if engine.placed else patience) * timeout):
            times.append(due)
        else:
            lacking = f"fleet {unplaced_fleet} of its group" if engine.placed else "some of its pods"
            cause = f"it held GPUs while {lacking} found no node"
            # A group's fleets must hold for longer than they wait, or they could miss each other for ever.
            longest = timeout / 2 if engine.placed else max(timeout / 2, _FIRST_SECONDS)
            restart(engine, cause, longest=longest, at_once=False)

    ordered = tuple(backoffs[index] for index in sorted(backoffs))
    waiting = tuple(each for each in ordered if now < _due(each))
    times += map(_due, waiting)
    return Restarts(tuple(delete), ordered, waiting, tuple(given_up), min(times) - now if times else None)


def _due(backoff: Backoff) -> float:
    return seconds_of(backoff.not_before)
