"""Every failure that a fleet reports. The same type is raised on both sides of a connection."""

from typing import ClassVar

from enginefleet.api.base import Json, Model

MAX_MESSAGE = 2000


class Failure(Model):
    reason: str
    """The cause, as one word."""
    message: str
    """The cause, for people."""

    def to_error(self) -> "FleetError":
        kinds = {kind.code(): kind for kind in FleetError.__subclasses__()}
        return kinds.get(self.reason, FleetError)(self.message)


class FleetError(Exception):
    """The base of all errors."""

    status: ClassVar[int] = 500
    retry_after: float | None = None
    """The seconds to wait before asking again."""

    @classmethod
    def code(cls) -> str:
        return cls.__name__.removesuffix("Error")

    def to_failure(self) -> Failure:
        return Failure(reason=self.code(), message=str(self)[:MAX_MESSAGE])

    def to_json(self) -> Json:
        """The body of an HTTP error, in the shape that OpenAI clients read."""
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code()}}


class InvalidRequestError(FleetError):
    """The request is malformed, or the engine refused it."""

    status = 400


class UnauthorizedError(FleetError):
    """The token is missing or is not this fleet's."""

    status = 401


class ForbiddenError(FleetError):
    """The token does not allow this route."""

    status = 403


class NotFoundError(FleetError):
    """There is no such fleet, model or route."""

    status = 404


class TooLargeError(FleetError):
    """The request is over the size limit."""

    status = 413


class UnsupportedError(FleetError):
    """The fleet's engine or model cannot do what a field of the request asks for."""

    status = 400


class DuplicateRequestError(FleetError):
    """A pending request has the same id."""

    status = 409


class OverloadedError(FleetError):
    """The gateway's waiting pool is full."""

    status = 429
    retry_after = 1


class GenerationAbortedError(FleetError):
    """An abort, a rewind, or an update that the request could not outlast ended it."""

    status = 410


class UnavailableError(FleetError):
    """The gateway or an engine could not be reached, or none could take the request in time."""

    status = 503


class DeadlineExceededError(FleetError):
    """The operation did not end in time."""

    status = 504


class EngineFailedError(FleetError):
    """An engine failed to start, died or stopped answering."""

    status = 502


class BadReplyError(FleetError):
    """A reply, or what a fallback returned, does not fit the request."""

    status = 502


class ForeignReplyError(FleetError):
    """A reply has another client's tag. A proxy on the way mixes replies up."""

    status = 502


class TemplateError(FleetError):
    """The chat template renders a conversation so that the assistant's tokens cannot be told exactly."""

    status = 422


class OutOfMemoryError(FleetError):
    """An engine ran out of GPU or host memory, or its weights leave no room for a KV cache."""

    status = 502


class UnsupportedEngineError(FleetError):
    """The image holds an engine version that this release cannot drive."""


class SpecClashError(FleetError):
    """An argument, variable or pod template in the fleet's spec clashes with what enginefleet sets."""

    status = 422


class SourceUnavailableError(FleetError):
    """The source does not exist or cannot be read."""

    status = 422


class CorruptCheckpointError(FleetError):
    """The checkpoint is incomplete or damaged."""

    status = 422


class CorruptPatchError(FleetError):
    """The patch is cut short or damaged, or does not lead to the digest that it names."""

    status = 422


class WrongBaseError(FleetError):
    """The patch was made from other weights than those it is applied to."""

    status = 409


class IncompatibleCheckpointError(FleetError):
    """The checkpoint is of another architecture or shape than the one being served."""

    status = 422


class InvalidWeightsError(FleetError):
    """A published tensor is missing, unknown, misshapen or not finite."""

    status = 422


class WeightsUnavailableError(FleetError):
    """No engine holds a published version, and its trainer has not sent it."""

    status = 503


class DiskFullError(FleetError):
    """An engine pod has no room for the checkpoint."""

    status = 507


class LoadFailedError(FleetError):
    """An engine refused weights that were staged without fault."""

    status = 422


class CanaryFailedError(FleetError):
    """A version failed one of its rollout's probes, or too many requests."""

    status = 422


class CannotSwapError(FleetError):
    """An engine cannot take a version by swapping. It reloads instead, and the revision gives this cause."""


class WeightsDivergedError(FleetError):
    """An engine's live weights are not those of its version. It leaves rotation and restarts."""


class GroupFailedError(FleetError):
    """The weight group could not form, or its broadcast broke off."""

    status = 502


class TrainerUnreachableError(FleetError):
    """An engine cannot connect to the trainer's address."""

    status = 502


class PublishRefusedError(FleetError):
    """The fleet takes no publishes: see its sync method and who owns its rollout."""

    status = 409


class VersionConflictError(FleetError):
    """A publish does not go forward and is no rewind, or a request demands a version that is past."""

    status = 409


class TrainerFencedError(FleetError):
    """Another trainer has taken the fleet over."""

    status = 409
