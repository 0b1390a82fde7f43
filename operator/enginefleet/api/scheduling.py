"""How a request tells the gateway's scheduler who sends it and what it demands. All of it is optional."""

from pydantic import Field

from enginefleet.api.base import Model
from enginefleet.api.revision import Stamp

ID_HEADER = "X-Request-Id"
"""Unique among pending requests. Every reply has it."""
TAG_HEADER = "Enginefleet-Tag"
"""Tags take turns. A reply has its request's."""
LABEL_PATTERN = r"[!-~]{1,128}"
"""Of an id and of a tag."""
TIMEOUT_HEADER = "Enginefleet-Timeout"
MIN_VERSION_HEADER = "Enginefleet-Min-Version"
VERSION_HEADER = "Enginefleet-Version"
DEFAULT_TIMEOUT_SECONDS = 600.0
MAX_TIMEOUT_SECONDS = 86400

PENDING_PATH = "/enginefleet/v1/pending"
ABORT_PATH = "/enginefleet/v1/abort"


class AbortRequest(Model):
    ids: list[str]


class Counts(Model):
    """Of requests."""

    active: int = 0
    waiting: int = 0


class Pending(Counts):
    tags: dict[str, Counts]
    engines: dict[str, int]
    """The samples that each runs, for all gateways."""
    weights: dict[str, Stamp] = Field(default_factory=dict)
    """What each that takes requests serves."""
