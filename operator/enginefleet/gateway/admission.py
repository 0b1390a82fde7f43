"""Whether a publish may go ahead, and how it has ended. Pure."""

from collections.abc import Iterable

from enginefleet.api import errors
from enginefleet.api.fleet import EngineFleet
from enginefleet.api.publishing import Published, PublishRequest
from enginefleet.api.revision import Intent, Publication, Revision, Stamp, Weights
from enginefleet.api.rollout import ModelRollout


def check_open(fleet: EngineFleet, rollout: ModelRollout | None, *, sends: bool) -> None:
    """`sends` is false for a trainer that names a source."""
    name, method = fleet.metadata.name, fleet.spec.sync.method
    if method == "none" or (sends and not fleet.spec.sync.takes_publishes):
        raise errors.PublishRefusedError(
            f"fleet {name} has spec.sync.method {method}; set it to delta or nccl to publish"
        )
    if rollout and not (rollout.spec.published and rollout.metadata.name == name):
        raise errors.PublishRefusedError(
            f"ModelRollout {rollout.metadata.name} declares the version of fleet {name}; delete it to publish"
        )


def admit(
    fleet: EngineFleet, rollout: ModelRollout | None, request: PublishRequest, live: Iterable[Stamp]
) -> Published | None:
    """Raise if the publish must not be recorded. Returns the result if it would change nothing.

    `live` is what the engines serve. In a canary or a quick patch, that is ahead of the status.
    """
    wanted, weights = request.publication, fleet.status.weights
    owner = rollout and rollout.spec.published
    if request.continues and owner and owner.trainer != wanted.trainer:
        raise errors.TrainerFencedError(
            f"another trainer has published to fleet {fleet.metadata.name} since this one last did"
        )
    current = weights.committed
    ahead = (each.version for each in live if current is None or each.serial > current.serial)
    if rollout and owner and rollout.spec.version in ahead:
        _check_follows(request, rollout.spec.intent, owner.digest)
    if current is None:
        return None
    _check_follows(request, current, current.digest)
    settled = weights.target is None and (rollout is None or rollout.spec.intent.means(current))
    return _result(current) if settled and _repeats(request, current, current.digest) else None


def _repeats(request: PublishRequest, current: Intent, digest: str | None) -> bool:
    wanted = request.publication
    is_same = wanted.source == current.source if wanted.source else wanted.digest == digest
    return is_same and request.version == current.version and not wanted.rewind


def _check_follows(request: PublishRequest, current: Intent, digest: str | None) -> None:
    """Raise if it goes back, or gives the number to other weights, with no rewind."""
    if request.publication.rewind or request.version > current.version or _repeats(request, current, digest):
        return
    if current.origin == "fleet":
        return  # Trainers count from 0 too.
    relation = "already serves other weights as" if request.version == current.version else "is ahead, at"
    raise errors.VersionConflictError(
        f"cannot publish version {request.version}: the fleet {relation} version {current.version}; "
        "pass rewind=True if the trainer resumed from a checkpoint"
    )


def outcome(weights: Weights, publication: Publication) -> Published | errors.FleetError | None:
    """None while the publish is under way."""
    if weights.active and weights.active.published == publication:
        return _result(weights.active)
    if weights.rejected and weights.rejected.intent.published == publication:
        return weights.rejected.failure.to_error()
    if weights.failure and weights.target and weights.target.published == publication:
        error = weights.failure.to_error()
        # The trainer that waits here is about to send what is missing.
        return None if isinstance(error, errors.WeightsUnavailableError) else error
    return None


def _result(revision: Revision) -> Published:
    assert revision.digest
    return Published(
        version=revision.version,
        serial=revision.serial,
        digest=revision.digest,
        commit=revision.commit,
    )
