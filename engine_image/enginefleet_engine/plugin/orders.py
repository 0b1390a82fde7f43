"""What the agent asks of a worker: one line of JSON each way, on a Unix socket that the worker serves."""

from pathlib import Path

from enginefleet.api.agent import Epoch
from enginefleet.api.base import Model
from enginefleet.api.errors import Failure

SOCKETS_ENV = "ENGINEFLEET_WORKER_SOCKETS"


def socket_path(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}"


class Receive(Model):
    """Take part in the epoch's next broadcast, and write it into `file` from `start` on."""

    epoch: Epoch
    rank_offset: int
    address: str
    file: Path
    start: int
    nbytes: int


class Order(Model):
    """With nothing set, this only asks whether the worker is alive."""

    receive: Receive | None = None
    leave: str | None = None
    """The key of an epoch to abort, if the worker is still in it."""


class Outcome(Model):
    failure: Failure | None = None
