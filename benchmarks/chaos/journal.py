"""What happened in a run. Times are `time.monotonic()`, which all processes share."""

from dataclasses import dataclass, field
from math import inf


@dataclass(kw_only=True)
class Period:
    began: float
    ended: float = inf

    def overlaps(self, other):
        return self.began <= other.ended and other.began <= self.ended


@dataclass(kw_only=True)
class Fault(Period):
    """It has ended when its target is back."""

    kind: str
    target: str


@dataclass(kw_only=True)
class Call(Period):
    kind: str
    seconds: float
    error: str | None = None
    """The code of a typed error, `Disconnected`, or anything else that went wrong."""
    message: str = ""


@dataclass(kw_only=True)
class Publish(Call):
    kind: str = "publish"
    step: int
    """Names the weights. Unlike a version, it never repeats."""
    version: int
    rewind: bool = False
    serial: int | None = None
    method: str | None = None


@dataclass
class Sample:
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    stamps: list[tuple[tuple[int, int], ...]] = field(default_factory=list)
    """For each token, the serials and versions of which the reply says that one made it."""
    has_moved: bool = False


@dataclass(kw_only=True)
class Request(Call):
    prompts: list[list[int]]
    """One for each sample that it asks for."""
    length: int
    top_k: int
    samples: list[Sample] = field(default_factory=list)


@dataclass
class Journal:
    faults: list[Fault] = field(default_factory=list)
    publishes: list[Publish] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)
