"""Whether a rollout or a group counts for the fleet that it names."""

from collections.abc import Sequence

from enginefleet.api.errors import Failure
from enginefleet.api.fleet import EngineFleet
from enginefleet.api.group import WeightGroup
from enginefleet.api.rollout import ModelRollout


def objection_to(dependent: ModelRollout | WeightGroup, fleet: EngineFleet) -> Failure | None:
    method = fleet.spec.sync.method
    owners = [owner for owner in dependent.metadata.owner_references if owner.kind == EngineFleet.__name__]
    if owners and not dependent.is_owned_by(fleet):
        # Garbage collection has yet to remove it.
        return Failure(reason="Orphaned", message="It belongs to an earlier fleet of this name")
    if isinstance(dependent, ModelRollout):
        if method == "none":
            return Failure(reason="SyncDisabled", message="The fleet's spec.sync.method is none")
    elif method != "nccl":
        return Failure(reason="SyncDisabled", message=f"The fleet's spec.sync.method is {method}, not nccl")
    elif dependent.spec.backend == "nccl" and fleet.spec.bundle.device == "cpu":
        return Failure(reason="WrongBackend", message="The fleet runs on CPUs, so spec.backend must be gloo")
    return None


def in_force(fleet: EngineFleet, rollouts: Sequence[ModelRollout]) -> ModelRollout:
    """Or the oldest, whose condition says why none is."""
    return next((each for each in rollouts if not objection_to(each, fleet)), rollouts[0])
