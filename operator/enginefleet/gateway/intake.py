"""What the scheduler has to know of a request, from its headers and a look at its body."""

import math
import re
from collections.abc import Mapping
from typing import Annotated

import msgspec
from msgspec import Raw

from enginefleet.api import scheduling
from enginefleet.api.base import MAX_INT64
from enginefleet.api.errors import InvalidRequestError

MAX_SAMPLES = 4096
_LABEL = re.compile(scheduling.LABEL_PATTERN).fullmatch
_BATCH = re.compile(rb'\[\s*["\[]').match
_NOTHING = Raw()
_Count = Annotated[int, msgspec.Meta(le=MAX_SAMPLES)] | None


class _Sampling(msgspec.Struct, gc=False):
    n: _Count = None


class Outline(msgspec.Struct, gc=False):
    """The fields of all inference routes that matter here. The agent checks the others."""

    model: str | None = None
    adapter: str | None = None
    n: _Count = None
    best_of: _Count = None
    beams: _Count = None
    sampling_params: _Sampling | None = None
    prompt: Raw = _NOTHING
    messages: Raw = _NOTHING
    input_ids: Raw = _NOTHING
    token_ids: Raw = _NOTHING
    text: Raw = _NOTHING

    def prompt_bytes(self) -> memoryview:
        fields = self.prompt, self.messages, self.input_ids, self.token_ids, self.text
        return memoryview(max(fields, key=len))

    def samples(self, prompt: memoryview) -> int:
        inner = self.sampling_params and self.sampling_params.n
        count = max(self.n or 1, self.best_of or 1, self.beams or 1, inner or 1)
        if _BATCH(prompt):
            count *= MAX_SAMPLES + 1 - msgspec.structs.astuple(_decode_batch(prompt)).count(None)
        if count > MAX_SAMPLES:
            raise InvalidRequestError(f"a request may ask for {MAX_SAMPLES} samples over all its prompts")
        return count


_decode = msgspec.json.Decoder(Outline).decode
# Unlike a list, this skips the prompts beyond the limit, of which a body has room for millions.
_Batch = msgspec.defstruct("_Batch", [(f"p{i}", Raw, None) for i in range(MAX_SAMPLES + 1)], array_like=True)
_decode_batch = msgspec.json.Decoder(_Batch).decode


def outline_of(body: bytes) -> Outline:
    try:
        return _decode(body)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"the body is not the JSON object that this route takes: {error}") from None


def label(headers: Mapping[str, str], name: str) -> str:
    if (text := headers.get(name, "")) and not _LABEL(text):
        raise InvalidRequestError(f"{name} must be up to 128 ASCII characters, with no space")
    return text


def version(headers: Mapping[str, str], name: str) -> int | None:
    if (text := headers.get(name)) is None:
        return None
    if not re.fullmatch(r"[0-9]{1,19}", text) or int(text) > MAX_INT64:
        raise InvalidRequestError(f"{name} must be a whole number from 0 to {MAX_INT64}")
    return int(text)


def timeout(headers: Mapping[str, str]) -> float:
    try:
        seconds = float(headers.get(scheduling.TIMEOUT_HEADER, scheduling.DEFAULT_TIMEOUT_SECONDS))
    except ValueError:
        seconds = math.nan
    most = scheduling.MAX_TIMEOUT_SECONDS
    if not 0 < seconds <= most:
        raise InvalidRequestError(f"{scheduling.TIMEOUT_HEADER} must be in seconds, above 0 and up to {most}")
    return seconds
