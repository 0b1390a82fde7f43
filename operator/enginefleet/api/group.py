"""The WeightGroup resource."""

from typing import Literal

from pydantic import Field

from enginefleet.api.base import Column, Model, Resource, Status
from enginefleet.api.errors import Failure
from enginefleet.api.rollout import FleetName

Backend = Literal["nccl", "gloo"]


class Rendezvous(Model):
    """Where the trainer, as rank 0, waits for the engines."""

    master_address: str = Field(pattern=r"^[A-Za-z0-9:][A-Za-z0-9:.-]*$", max_length=253)
    """The trainer's host name or address, as the engines reach it."""
    master_port: int = Field(ge=1, le=65535)
    """The port that the trainer listens on."""
    backend: Backend = "nccl"
    """The collective library: `nccl` between GPUs, `gloo` otherwise."""
    timeout_seconds: int = Field(30, ge=1, le=3600)
    """How long a rank waits for the others, to join and for each bucket, before it gives the epoch up."""


class GroupSpec(Rendezvous):
    fleet: FleetName
    """The EngineFleet whose engines join, in the same namespace."""

    @property
    def rendezvous(self) -> Rendezvous:
        return Rendezvous.model_validate(self.to_json())


class Member(Model):
    pod: str
    """The engine's pod."""
    incarnation: str
    """Identifies one run of the engine's process."""
    rank_offset: int
    """The rank of the engine's first worker."""
    ranks: int
    """The number of workers that the engine has."""


class GroupStatus(Status):
    epoch: int = 0
    """Rises whenever the group has to form anew."""
    world_size: int = 0
    """The engines' ranks and the trainer's one."""
    members: tuple[Member, ...] = ()
    """The engines of this epoch."""
    trainer: str | None = None
    """The client that is rank 0."""
    failures: int = 0
    """Epochs that failed on the version now being sent."""
    failure: Failure | None = None
    """Why the last of them failed."""
    failed_serial: int | None = None
    """The serial of that version."""


class WeightGroup(Resource):
    """The collective group in which a trainer broadcasts weights. `publish` makes one if there is none."""

    plural = "weightgroups"
    short_name = "wg"
    columns = (
        Column("Fleet", "string", ".spec.fleet"),
        Column("Backend", "string", ".spec.backend"),
        Column("Epoch", "integer", ".status.epoch"),
        Column("World", "integer", ".status.worldSize"),
    )

    spec: GroupSpec
    """Where the trainer waits."""
    status: GroupStatus = GroupStatus()
    """The ranks that the operator assigned."""

    @property
    def epoch_key(self) -> str:
        """Names the epoch for good: a group that is deleted and made again counts from 1."""
        return f"{self.metadata.uid}/{self.status.epoch}"
