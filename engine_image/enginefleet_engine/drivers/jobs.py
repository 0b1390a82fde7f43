"""What the agent asks an engine to generate, and what comes back, in no engine's terms."""

import base64
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import msgspec
import numpy as np

from enginefleet.api.errors import EngineFailedError, UnsupportedError
from enginefleet.api.generation import Array, FinishReason, GenerateRequest

MAX_BAD_RUNS, MAX_BAD_TOKENS = 512, 4096


@dataclass(frozen=True, slots=True)
class Job:
    options: GenerateRequest
    """Of its fields, those that are repeated here do not count."""
    prompt: list[int]
    salt: str
    adapter: int | None
    n: int
    max_tokens: int | None
    min_tokens: int
    seed: int | None
    stop_token_ids: Sequence[int]
    """With the model's own, unless those are to be ignored."""
    stop: Sequence[str]
    """The agent finds them itself. They save work where it cannot end the job at once."""
    bad_runs: Sequence[Sequence[int]]
    interval: int
    """The tokens in a chunk; at least 2, by which the plug-in knows to name the weights in each."""


class Labelled(msgspec.Struct, gc=False):
    """An engine's record of which weights made the tokens up to `end`."""

    version: str
    end: int


class Chunk(msgspec.Struct, gc=False):
    index: int
    tokens: list[int]
    logprobs: list[float]
    labels: list[Labelled]
    """From the first token of the job on."""
    finish: FinishReason | None
    top: list[dict[int, float]] = []
    prompt: list[int] | None = None
    """With the places that images take."""
    routed_experts: Array | None = None
    logits: Array | None = None


Take = Callable[[Chunk], bool]
"""Returns whether the engine should stop the job."""


def finish_of(reason: str | None) -> FinishReason | None:
    match reason:
        case None | "stop" | "length":
            return reason
    raise EngineFailedError(f"the engine ended the request with {reason!r}")


def array_of(values: np.typing.NDArray[Any]) -> Array:
    is_float = values.dtype.kind == "f"
    data = base64.b64encode(values.astype("<f4" if is_float else "<i4").tobytes()).decode()
    return Array(dtype="float32" if is_float else "int32", shape=list(values.shape), data=data)


def values_of(array: Array) -> np.typing.NDArray[Any]:
    kind = "<f4" if array.dtype == "float32" else "<i4"
    return np.frombuffer(base64.b64decode(array.data), kind).reshape(array.shape)


def refuse(field: str, why: str) -> NoReturn:
    raise UnsupportedError(f"{field} is not supported: {why}")
