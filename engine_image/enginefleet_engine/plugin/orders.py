"""What the agent asks of a worker: one line of JSON each way, on a Unix socket that the worker serves."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from enginefleet.api.agent import Epoch
from enginefleet.api.base import Model
from enginefleet.api.errors import Failure
from enginefleet.api.stock import Batch, Membership, Receipt
from enginefleet.weights.edits import Edits
from enginefleet.weights.outline import Outline, TensorSpec

SOCKETS_ENV = "ENGINEFLEET_WORKER_SOCKETS"
RANKS_ENV = "ENGINEFLEET_WORKERS_PER_POD"
RELOAD_PREFIX = "enginefleet-reload-"
OWN_FIELD = "enginefleet"
"""Where a request carries, among an engine\'s free-form parameters, what only the plug-in reads."""
SWAP_ENV = "ENGINEFLEET_WORKER_SWAPS"


def socket_path(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}"


class Receive(Model):
    """Take part in the epoch's next broadcast, and hand it over at the `agent`'s socket."""

    epoch: Epoch
    rank_offset: int
    address: str
    agent: Path
    nbytes: int


class Join(Model):
    """Join a stock trainer's group, and leave any earlier one."""

    membership: Membership
    address: str


class Destination(Model):
    """A draft. Its tensors go into `file` from `start` on."""

    outline: Outline
    file: Path
    start: int


class Collect(Model):
    """Take part in a batch. An update's first one says where the update goes."""

    batch: Batch
    destination: Destination | None = None


class Stage(Model):
    """Get ready to write these edits when the engine is given this version label."""

    label: str
    edits: Edits


class Order(Model):
    """With nothing set, this only asks whether the worker is alive."""

    receive: Receive | None = None
    leave: str | None = None
    """The key of an epoch or a stock group to abort, if the worker is still in it."""
    join: Join | None = None
    collect: Collect | None = None
    trace: tuple[TensorSpec, ...] | None = None
    """Learn where these tensors of the checkpoint go."""
    stage: Stage | None = None
    confirm: str | None = None
    loaded: str | None = None
    """Wait for the end of the reload of this name."""
    compare: Edits | None = None
    hash: Literal["all", "parameters"] | None = None


class Outcome(Model):
    failure: Failure | None = None
    seconds: float = 0
    receipt: Receipt | None = None
    hashes: dict[str, str] = Field(default_factory=dict)
