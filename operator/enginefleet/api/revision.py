"""Versions of the weights, and the fleet's durable record of which one it serves."""

from typing import Annotated, Literal

from pydantic import Field

from enginefleet.api.base import MAX_INT64, Model, checked, rule
from enginefleet.api.errors import Failure

_SOURCE = r"^(hf://[\\w.-]+(/[\\w.-]+)?(@[\\w./-]+)?|file:///[^[:cntrl:]]+|(s3|gs|pvc)://[\\w.-]+(/[^[:cntrl:]]*)?)$"
SOURCE_FORMS = (
    "hf://ORG/MODEL[@REVISION], s3://BUCKET/PATH, gs://BUCKET/PATH, pvc://CLAIM/PATH or file:///ABSOLUTE/PATH"
)


def is_source(field: str) -> str:
    """In CEL."""
    return f"{field}.matches('{_SOURCE}')"


Source = Annotated[
    str, Field(max_length=1024, json_schema_extra=checked(rule(is_source("self"), f"must be {SOURCE_FORMS}")))
]
Version = Annotated[int, Field(ge=0, le=MAX_INT64)]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
Identifier = Annotated[str, Field(min_length=1, max_length=64)]


class Stamp(Model):
    """What a token says about the weights that made it."""

    version: int
    serial: int


class Publication(Model):
    id: Identifier
    """Identifies one call of `publish`, so that repeating it is harmless."""
    trainer: Identifier
    """Identifies the client that published."""
    digest: Digest | None = None
    """The content digest of the weights that the trainer sends."""
    source: str | None = Field(None, max_length=1024)
    """Where the trainer has written a checkpoint, if it sends nothing."""
    rewind: bool = False
    """Whether the trainer went back to an earlier step."""


class Intent(Model):
    """A version that somebody asks for."""

    version: Version
    """The user's number for these weights."""
    origin: Literal["fleet", "rollout", "trainer", "adapter"]
    """Who asked: the fleet's `model.source`, a declared rollout, a trainer, or `lora.adapters`."""
    source: str | None = None
    """Where the checkpoint lies, unless a trainer sends it."""
    published: Publication | None = None
    """The publish that brought it."""

    @property
    def is_sent(self) -> bool:
        """Only a trainer, or whoever got it from one, has it."""
        return self.source is None

    def means(self, other: "Intent | None") -> bool:
        return other is not None and (self.version, self.source, self.published) == (
            other.version,
            other.source,
            other.published,
        )


class Commit(Model):
    method: Literal["Swap", "Reload"]
    """Whether the changed elements were written in place, or all weights were loaded."""
    stall_microseconds: int
    """How long that blocked the engine."""
    cause: str | None = None
    """Why it could not swap."""


class Revision(Intent):
    """One activation of a version."""

    serial: int
    """Rises with every activation and is never reused, although version numbers may be."""
    digest: Digest | None = None
    """The content digest of the whole checkpoint, once an engine has fetched it."""
    pinned_source: str | None = None
    """The source as it was resolved: a hub branch becomes its commit."""
    restored: bool = False
    """The fleet has gone back to it from a version that was given up."""
    rewound_at: int = 0
    """The serial with which a trainer last went back. No request from before it may go on."""
    commit: Commit | None = None
    """How the engine that stood still the longest took it. Absent if all engines started with it."""

    @property
    def stamp(self) -> Stamp:
        return Stamp(version=self.version, serial=self.serial)


class Rejection(Model):
    intent: Intent
    """The version that was given up."""
    failure: Failure
    """Why."""
    generation: int = 0
    """Of the rollout that asked for it."""


class Spread(Model):
    step: int
    """The canary's step, from 0."""
    percent: int
    """The share of the engines that are to serve the target."""
    paused: bool = False
    """They do, and the rollout waits."""
    paused_until: str | None = None
    """Absent if it waits to be promoted."""


class Weights(Model):
    serial: int = 0
    """The last serial given out, or set aside for a trainer's next version."""
    floor: int = 0
    """No engine below this serial may take a request."""
    active: Revision | None = None
    """The revision that the fleet serves."""
    target: Revision | None = None
    """The revision on its way in."""
    phase: Literal["Staging", "Spreading", "Committing", "Fencing"] | None = None
    """How far the target has come."""
    abandoned: Revision | None = None
    """What some engines serve while the fleet goes back."""
    spread: Spread | None = None
    """While only some engines serve the target."""
    failure: Failure | None = None
    """Why the target cannot go on, or why the active revision cannot be served."""
    rejected: Rejection | None = None
    """A version that is not tried again until the spec changes."""
    base_source: str | None = None
    """The `model.source` that is accounted for. When the spec names another, that one is loaded."""
    template_source: str | None = None
    """The last source served. Published versions have its config, tokenizer and tensor shapes."""

    @property
    def abortable(self) -> Revision | None:
        """The target, while it can still be given up."""
        return self.target if self.phase in ("Staging", "Spreading") else None

    @property
    def committed(self) -> Revision | None:
        """The revision that every engine is to serve, unless a rollout has chosen it for the next."""
        return self.target if self.phase in ("Committing", "Fencing") else self.active
