"""A serial that is set aside for a trainer's next patch, so that staging it takes no write of the status.

It is stored with the end of the patch before. Only the operator that stored it may use it, and for one
publish. After any doubt it is forgotten, which leaves a gap in the serials.
"""

from typing import NamedTuple

from enginefleet.api.fleet import EngineFleet, FleetStatus
from enginefleet.api.revision import Intent, Weights


class Spare(NamedTuple):
    fleet_uid: str
    serial: int
    taken_by: Intent | None = None


def with_spare_unused(fleet: EngineFleet, spare: Spare | None, intent: Intent | None) -> Weights:
    """The record to plan from. Its next serial is the spare, if that may be used."""
    weights = fleet.status.weights
    is_last = spare and (spare.fleet_uid, spare.serial) == (fleet.metadata.uid, weights.serial)
    if spare and is_last and (spare.taken_by is None or spare.taken_by.means(intent)):
        return weights.replace(serial=spare.serial - 1)
    return weights


def next_spare(fleet: EngineFleet, spare: Spare | None, planned: Weights) -> Spare | None:
    """The one that is still unused, or a new one as a patch ends."""
    stored = fleet.status.weights
    if planned.serial < stored.serial:
        return spare
    ends = _is_patch(fleet, planned.active) and planned.active != stored.active and not planned.target
    return Spare(fleet.metadata.uid, planned.serial + 1) if ends else None


def taken_spare(fleet: EngineFleet, planned: FleetStatus) -> Spare | None:
    """The spare, if the status has no other news than that a patch is being staged under it."""
    stored, target = fleet.status, planned.weights.target
    if stored.weights.target or not (target and _is_patch(fleet, target)):
        return None
    staging = stored.replace(weights=stored.weights.replace(target=target, phase="Staging"))
    return Spare(fleet.metadata.uid, target.serial, target) if planned == staging else None


def _is_patch(fleet: EngineFleet, intent: Intent | None) -> bool:
    """Not a broadcast, since its group is planned from the stored target."""
    return fleet.spec.sync.method == "delta" and intent is not None and intent.is_sent
