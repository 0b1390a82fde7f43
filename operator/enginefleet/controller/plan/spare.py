"""A serial that is set aside for a trainer's next patch, so that only the patch's end takes a write.

It is stored with the end of the patch before. Only the operator that stored it may use it, and for one
publish. After any doubt it is forgotten, which leaves a gap in the serials, and maybe engines that serve it.
"""

from typing import NamedTuple

from enginefleet.api.fleet import EngineFleet, FleetStatus
from enginefleet.api.revision import Intent, Weights


class Spare(NamedTuple):
    fleet_uid: str
    serial: int
    unwritten: Weights | None = None
    """The record as agents have heard it, once a patch has taken the serial."""


def with_spare(fleet: EngineFleet, spare: Spare | None) -> Weights:
    """The record to plan from."""
    weights = fleet.status.weights
    if spare and (spare.fleet_uid, spare.serial) == (fleet.metadata.uid, weights.serial):
        return spare.unwritten or weights.replace(serial=spare.serial - 1)
    return weights


def next_spare(fleet: EngineFleet, spare: Spare | None, planned: Weights) -> Spare | None:
    """The one that is still unused, or a new one as a patch ends."""
    stored = fleet.status.weights
    if planned.serial < stored.serial:
        return spare
    ends = _is_patch(fleet, planned.active) and planned.active != stored.active and not planned.target
    return Spare(fleet.metadata.uid, planned.serial + 1) if ends else None


def taken_spare(fleet: EngineFleet, planned: FleetStatus) -> Spare | None:
    """The spare, if the status has no other news than that a patch is staged or committed under it."""
    stored, target, phase = fleet.status, planned.weights.target, planned.weights.phase
    if stored.weights.target or not (target and _is_patch(fleet, target)):
        return None
    # A rewind ends running requests, and would do so again under the serial that replaces a forgotten one.
    if phase != "Staging" and (phase != "Committing" or target.rewound_at == target.serial):
        return None
    is_all = planned == stored.replace(weights=stored.weights.replace(target=target, phase=phase))
    return Spare(fleet.metadata.uid, target.serial, planned.weights) if is_all else None


def _is_patch(fleet: EngineFleet, intent: Intent | None) -> bool:
    """Not a broadcast, since its group is planned from the stored target."""
    return fleet.spec.sync.method == "delta" and intent is not None and intent.is_sent
