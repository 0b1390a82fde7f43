"""A sample, as a trainer needs it."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import iadd
from typing import TYPE_CHECKING, Any, Literal, Self, cast

from enginefleet.api.errors import BadReplyError
from enginefleet.api.generation import Array, Sample

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

NO_VERSION = -1
"""The version and serial of tokens that the fleet did not make."""

Finish = Literal["stop", "length", "overlong"]


class _Runs(tuple[tuple[int, int], ...]):
    """Values, each with the number of times that it repeats."""


class _Repetitive:
    """A list that is written out when it is first read.

    These are over half of a batch's entries, all of which each pass of the garbage collector would visit.
    """

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, sample: object, _: type | None = None) -> list[int]:
        if sample is None:
            raise AttributeError(self._name)  # Which tells `dataclass` that there is no default.
        stored = vars(sample)
        if isinstance(runs := stored[self._name], _Runs):
            stored[self._name] = reduce(iadd, ([value] * count for value, count in runs), [])
        return cast(list[int], stored[self._name])

    def __set__(self, sample: object, value: list[int] | _Runs) -> None:
        vars(sample)[self._name] = value


@dataclass(frozen=True)
class Experience:
    """One sample. `tokens` holds the prompt and the reply; the other lists have one entry per new token."""

    tokens: list[int]
    prompt_length: int
    logprobs: list[float] | None
    """Of the model's own distribution, before temperature, top-k and top-p. None if the maker gave none."""
    action_mask: _Repetitive = _Repetitive()
    versions: _Repetitive = _Repetitive()
    serials: _Repetitive = _Repetitive()
    text: str = ""
    finish_reason: Finish = "stop"
    """`overlong` marks a placeholder for a prompt over `max_prompt_tokens`."""
    resumed_at: list[int] = field(default_factory=list)
    """The numbers of new tokens after which another engine took over, and computed its KV cache anew."""
    fallback: bool = False
    """Whether the local fallback made it."""
    top_logprobs: list[dict[int, float]] | None = None
    logits: "NDArray[np.float32] | None" = field(default=None, compare=False)
    routed_experts: "NDArray[np.int32] | None" = field(default=None, compare=False)
    """All tokens but the last, by layers, by chosen experts."""

    @property
    def prompt(self) -> list[int]:
        return self.tokens[: self.prompt_length]

    @property
    def reply(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @classmethod
    def of(
        cls,
        prompt: Sequence[int],
        reply: Sequence[int],
        *,
        logprobs: Sequence[float] | None = None,
        text: str = "",
        finish_reason: Finish = "stop",
        version: int = NO_VERSION,
    ) -> Self:
        """A sample that was made elsewhere, as by a fallback."""
        if logprobs is not None and len(logprobs) != len(reply):
            raise BadReplyError(f"{len(reply)} new tokens have {len(logprobs)} logprobs")
        return cls(
            tokens=[*map(int, prompt), *map(int, reply)],
            prompt_length=len(prompt),
            logprobs=None if logprobs is None else list(map(float, logprobs)),
            action_mask=[1] * len(reply),
            versions=[version] * len(reply),
            serials=[NO_VERSION] * len(reply),
            text=text,
            finish_reason=finish_reason,
        )


def placeholder(prompt: list[int], cap: int) -> Experience:
    """It keeps its group's size, and adds nothing to a loss."""
    return Experience(prompt[: cap + 1], cap, [0.0], [0], [NO_VERSION], [NO_VERSION], "", "overlong")


def from_sample(prompt: list[int], sample: Sample) -> Experience:
    length, spanned = len(sample.tokens), sum(span.length for span in sample.spans)
    if spanned != length or len(sample.logprobs) not in (0, length):
        raise BadReplyError(
            f"{length} new tokens have {len(sample.logprobs)} logprobs and {spanned} versions"
        )
    return Experience(
        tokens=prompt + sample.tokens,
        prompt_length=len(prompt),
        logprobs=sample.logprobs if len(sample.logprobs) == length else None,
        action_mask=_Runs([(1, length)]),
        versions=_Runs((span.version, span.length) for span in sample.spans),
        serials=_Runs((span.serial, span.length) for span in sample.spans),
        text=sample.text,
        finish_reason=sample.finish_reason,
        resumed_at=sample.resumed_at,
        top_logprobs=sample.top_logprobs,
        logits=_unpacked(sample.logits) if sample.logits else None,
        routed_experts=_unpacked(sample.routed_experts) if sample.routed_experts else None,
    )


def joined(earlier: Experience, turn: Experience) -> Experience:
    """`turn` has all of `earlier` at the start of its prompt."""
    gap = turn.prompt_length - len(earlier.tokens)
    offset = turn.prompt_length - earlier.prompt_length
    logprobs = tops = experts = None
    if earlier.logprobs is not None and turn.logprobs is not None:
        logprobs = earlier.logprobs + [0.0] * gap + turn.logprobs
    if earlier.top_logprobs is not None and turn.top_logprobs is not None:
        tops = earlier.top_logprobs + [{} for _ in range(gap)] + turn.top_logprobs
    if earlier.routed_experts is not None and turn.routed_experts is not None:
        experts = turn.routed_experts.copy()
        experts[: len(earlier.routed_experts)] = earlier.routed_experts  # As when they were sampled.
    return replace(
        turn,
        prompt_length=earlier.prompt_length,
        logprobs=logprobs,
        action_mask=earlier.action_mask + [0] * gap + turn.action_mask,
        # Given tokens count as of the weights that went on from them, so that min() tells the staleness.
        versions=earlier.versions + (turn.versions[:1] or earlier.versions[-1:]) * gap + turn.versions,
        serials=earlier.serials + (turn.serials[:1] or earlier.serials[-1:]) * gap + turn.serials,
        text=earlier.text + turn.text,
        resumed_at=earlier.resumed_at + [offset + count for count in turn.resumed_at],
        fallback=earlier.fallback or turn.fallback,
        top_logprobs=tops,
        logits=None,
        routed_experts=experts,
    )


def _unpacked(array: Array) -> "NDArray[Any]":
    import numpy as np

    try:
        data = bytearray(base64.b64decode(array.data))  # torch takes only arrays that can be written to.
        return np.frombuffer(data, np.dtype(array.dtype).newbyteorder("<")).reshape(array.shape)
    except ValueError as error:
        raise BadReplyError(f"an array of shape {array.shape} is damaged: {error}") from error
