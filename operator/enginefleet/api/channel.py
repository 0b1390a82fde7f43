"""What a gateway and an agent say about requests. All share one connection, which saves most of a hop."""

from collections.abc import Awaitable, Callable

import msgspec

CHANNEL_PATH = "/agent/v1/channel"


class _Message(msgspec.Struct, array_like=True, tag=True, gc=False):
    """Fields go by position. Add new ones at the end, with defaults."""


class Call(_Message):
    number: int
    path: str
    body: bytes
    min_serial: int = 0
    min_version: int = 0
    version: int | None = None
    """If set, every token must come from this version."""
    progress: bytes = b""
    """The progress of all parts that other engines have sent for this request, joined."""
    has_streamed: bool = False
    """Whether the client has had events, so that the request cannot begin again."""
    id: str = ""
    """For the agent's log."""


class Cancel(_Message):
    number: int


class Part(_Message):
    number: int
    events: bytes = b""
    """Whole server-sent events, for the client."""
    progress: bytes = b""
    """What another engine needs to go on from here. Events without any tie the request to this engine."""
    finished: int = 0
    """How many samples have ended since the last part."""
    stays: bool = False
    """Going on elsewhere would show, so it is better only than losing the request."""


class Done(_Message):
    number: int
    body: bytes
    """The reply in JSON, or nothing after events."""


class Failed(_Message):
    number: int
    reason: str
    message: str


class Load(_Message):
    others: int
    """The samples that the engine runs for other gateways."""
    pace: float | None
    """The seconds that a sample has lately waited for each token."""


class Running(_Message):
    """The samples that this gateway has on the engine."""

    samples: int


class Abort(_Message):
    """An agent passes this on to its other gateways, since any of them may hold the request."""

    ids: list[str]


class Renew(_Message):
    """A channel lasts only while the agent accepts its latest token."""

    token: str


ToAgent = Call | Cancel | Running | Abort | Renew
ToGateway = Part | Done | Failed | Load | Abort


Report = Callable[[Part, int], None]
"""Takes a part, and how far the longest running sample has grown since the last."""
Answer = Callable[[Call, Report], Awaitable[bytes]]
"""Returns the body of `Done`, or raises the error of `Failed`. A `Cancel` cancels it."""
