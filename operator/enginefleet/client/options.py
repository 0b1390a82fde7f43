"""What a call can be told. Each field's meaning is in docs/generation.md."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, Protocol, TypedDict

from pydantic import ValidationError
from pydantic_core import PydanticSerializationError

from enginefleet.api.base import MAX_INT64, Json, Model, describe
from enginefleet.api.errors import InvalidRequestError
from enginefleet.api.generation import Chat
from enginefleet.client.images import Image


class _Array(Protocol):
    def tolist(self) -> list[int]: ...


type Tokens = Sequence[int] | _Array
type Prompt = str | Tokens | Chat
type Words = Sequence[str | Sequence[int]]


class PerPrompt[T]:
    """In place of an option's value: one value for each prompt."""

    def __init__(self, values: Iterable[T]) -> None:
        self.values: Sequence[T] = list(values)


type Each[T] = T | PerPrompt[T]


class Sampling(TypedDict, total=False):
    """The fields of `GenerateRequest`."""

    n: Each[int] | Sequence[int]
    max_tokens: Each[int | None]
    min_tokens: Each[int]
    temperature: Each[float]
    top_p: Each[float]
    top_k: Each[int | None]
    min_p: Each[float]
    repetition_penalty: Each[float]
    presence_penalty: Each[float]
    frequency_penalty: Each[float]
    logit_bias: Each[dict[int, float]]
    allowed_token_ids: Each[Sequence[int] | None]
    json_schema: Each[Json | None]
    regex: Each[str | None]
    seed: Each[int | None]
    stop: Each[Words]
    stop_token_ids: Each[Sequence[int]]
    bad_words: Each[Words]
    ignore_eos: Each[bool]
    beams: Each[int | None]
    adapter: Each[str | None] | Sequence[str | None]
    add_bos: Each[bool | None]
    max_prompt_tokens: Each[int | None]
    top_logprobs: Each[int]
    logits: Each[Literal["prompt", "reply"] | None]
    routed_experts: Each[bool]
    images: Each[Sequence[Image]]
    encoder_prompt: Each[str | Sequence[int] | None]


class Calling(TypedDict, total=False):
    """Of every call that runs on the engines."""

    timeout: float | None
    request_id: str | None
    version: int | None
    min_version: int | None
    max_staleness: int | None


class Generating(Sampling, Calling, total=False):
    max_prompts: int | None
    overlong: Literal["placeholder", "refuse"]
    share_samples: bool
    partial: bool
    progress: bool | Callable[[int, int], object]


class Scoring(Calling, total=False):
    temperature: float
    adapter: str | None


def check_names(call: str, options: Iterable[str], known: type) -> None:
    if unknown := set(options) - known.__annotations__.keys():
        raise InvalidRequestError(f"{call} has no option {min(unknown)}")


def whole_number(name: str, value: object, least: int, most: int = MAX_INT64) -> int:
    if not isinstance(number := plain(value), int) or not least <= number <= most:
        raise InvalidRequestError(f"{name} must be a whole number from {least} to {most}, not {value!r}")
    return int(number)


def validated[M: Model](kind: type[M], **fields: object) -> M:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise InvalidRequestError(describe(error)) from None


def body_of(request: Model) -> bytes:
    try:
        return request.model_dump_json(exclude_defaults=True).encode()
    except PydanticSerializationError as error:
        raise InvalidRequestError(f"the request is no JSON: {error}") from None


def plain(value: object) -> object:
    """Numbers and token ids may come as tensors or arrays."""
    return value.tolist() if hasattr(value, "tolist") else value
