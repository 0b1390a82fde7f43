"""What an engine leaves with the gateway so that another can go on with a request, and when one may.

It is lines of JSON, because the gateway only joins the pieces.
"""

from collections.abc import Sequence
from typing import Literal

import msgspec

from enginefleet.api.agent import Goal
from enginefleet.api.base import Json
from enginefleet.api.errors import GenerationAbortedError, UnavailableError
from enginefleet.api.generation import FinishReason

FORMAT = 1


class _Line(msgspec.Struct, array_like=True, gc=False): ...


class Leg(_Line, tag=0):
    """An engine has taken the request up, or has changed its weights under it."""

    format: int
    serial: int
    version: int
    adapter: int | None
    lexicon: int
    is_on_trial: bool


class Start(_Line, tag=1):
    """The request begins, for the first time or again."""

    prompt: list[int]
    """Empty if the request has the ids."""
    head: Json
    """What all events of an OpenAI stream have in common."""


class Grown(_Line, tag=2):
    """More tokens of one sample."""

    index: int
    tokens: list[int]
    logprobs: list[float]
    spans: list[tuple[int, int, int]]
    """Serial, version and length."""
    top: list[dict[int, float]]
    finish: FinishReason | None
    is_seam: bool


class Said(_Line, tag=3):
    """An event that the client of an OpenAI stream has had."""

    index: int
    tokens: list[int]
    text: str


class Parsed(_Line, tag=4):
    """What such an event had besides text."""

    index: int
    kind: Literal["reasoning", "name", "arguments", "finish"]
    text: str
    call: int = 0


Line = Leg | Start | Grown | Said | Parsed
write = msgspec.json.Encoder().encode_lines
_READ = msgspec.json.Decoder(Line).decode_lines


def read(progress: bytes, here: Leg, goal: Goal, *, has_streamed: bool) -> Sequence[Line]:
    """The lines to go on from, of which the first is a `Start`, or none to begin again."""
    try:
        lines: list[Line] = _READ(progress)
    except msgspec.DecodeError:
        lines = []
    starts = [place for place, line in enumerate(lines) if type(line) is Start]
    lines = lines[starts[-1] :] if starts else []
    legs = [line for line in lines if type(line) is Leg]
    if obstacle := _obstacle(legs, here, goal):
        if has_streamed:
            raise GenerationAbortedError(f"the stream lost its engine, and cannot go on: {obstacle}")
        return ()
    newest = max(legs, key=lambda leg: leg.serial)
    if newest.serial == here.serial:
        return lines
    if not has_streamed:  # Better to lose the work than to mix in older or unproven weights.
        return () if here.serial < newest.serial or here.is_on_trial or newest.is_on_trial else lines
    if here.serial < newest.serial and not newest.is_on_trial:
        raise UnavailableError(f"this engine is behind version {newest.version}, which the stream has had")
    return lines


def _obstacle(legs: list[Leg], here: Leg, goal: Goal) -> str | None:
    if not legs or any(leg.format != FORMAT for leg in legs):
        return "the engines run different releases of enginefleet"
    first = legs[0]
    if goal.serve and first.serial < goal.serve.revision.rewound_at:
        return "the trainer rewound"
    if first.adapter != here.adapter:
        return "its adapter has been replaced"
    if first.lexicon != here.lexicon:
        return "the tokenizer has changed"
    if first.serial != here.serial and goal.sync.in_flight != "keep":
        return f"version {here.version} has come, and the fleet has inFlight: {goal.sync.in_flight}"
    return None
