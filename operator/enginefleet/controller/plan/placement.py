"""Where a fleet's engines are, and whether the fleets that it is placed with are in place."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from enginefleet.api.fleet import EngineFleet
from enginefleet.api.placement import Backoff, EngineStatus
from enginefleet.controller.plan.engines import Engine

_MAX_ENTRIES, _MAX_MESSAGES, _MESSAGE_LENGTH = 256, 20, 500


@dataclass(frozen=True)
class Company:
    """What `placement.group` means for a fleet now."""

    missing: str | None = None
    """Why the group is not whole. Until it is, the fleet's pods stay as they are."""
    unplaced: str | None = None
    """A fleet that is not in place, which may be this one."""


def plan_company(fleet: EngineFleet, others: Sequence[EngineFleet]) -> Company:
    if not fleet.spec.placement.group or fleet.status.group_placed:
        return Company()
    known = {each.metadata.name: each for each in (fleet, *others)}
    for name in fleet.group:
        if name not in known:
            return Company(missing=f"There is no EngineFleet {name}", unplaced=name)
        if (known[name].group, known[name].spec.placement.gang) != (fleet.group, fleet.spec.placement.gang):
            return Company(missing=f"Fleet {name} has another placement.group or gang", unplaced=name)
    return Company(unplaced=next((name for name in fleet.group if not _is_placed(known[name])), None))


def _is_placed(fleet: EngineFleet) -> bool:
    status = fleet.status
    current = (status.observed_generation, status.replicas) == (fleet.metadata.generation, fleet.spec.engines)
    return current and all(engine.nodes and all(engine.nodes) for engine in status.engines)


def engine_statuses(engines: Sequence[Engine], waiting: Sequence[Backoff]) -> tuple[EngineStatus, ...]:
    entries = {
        each.index: EngineStatus(
            index=each.index, reason="BackOff", message=f"{each.cause}; the next try is at {each.not_before}"
        )
        for each in waiting
    }
    for engine in engines:
        entry, cause = _placed_on(engine.index, engine.nodes), engine.why_unplaced
        entries[engine.index] = (
            entry.replace(reason=cause.reason, message=cause.message[:_MESSAGE_LENGTH]) if cause else entry
        )
    # The API server takes about 0.1 ms for each entry, in every write that a publish waits for.
    urgent = sorted(entries.values(), key=lambda each: (not each.reason, all(each.nodes), each.index))
    kept = urgent[:_MAX_MESSAGES] + [
        each.replace(message=None) if each.message else each for each in urgent[_MAX_MESSAGES:_MAX_ENTRIES]
    ]
    return tuple(sorted(kept, key=lambda each: each.index))


@lru_cache(maxsize=8192)
def _placed_on(index: int, nodes: tuple[str, ...]) -> EngineStatus:
    """The same object again costs nothing to make, or to compare with the stored status."""
    return EngineStatus(index=index, nodes=nodes)
