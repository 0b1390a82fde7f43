"""The only routes that reach the engine. Each request is salted, and each reply names its weights."""

import re
from collections.abc import Callable
from typing import Literal

import msgspec
import xxhash
from aiohttp import ClientResponse

from enginefleet.api.agent import EngineConfig
from enginefleet.api.base import Json
from enginefleet.api.channel import Answer, Call, Report
from enginefleet.api.errors import InvalidRequestError
from enginefleet.api.generation import GENERATE_PATH, OPENAI_PATHS, GenerateReply, GenerateRequest
from enginefleet.api.revision import Stamp
from enginefleet.transport import serving
from enginefleet_engine.agent.gate import Gate

_OBJECT_START = re.compile(rb"^((?:data: )?\{)(?=\")", re.MULTILINE)
# Inside a JSON string the quotes would be escaped, so this cannot match generated text.
_LABEL = re.compile(rb'(?<!\\)("(?:weight_)?version": ?")\d+:')
# SGLang's sessions continue from a KV cache whatever its salt, and vLLM's transfers bring one from outside.
_UNSALTED = ("session_params", "kv_transfer_params", "lora_path")
_MAX_LOGPROBS = 128
_LOGPROB_FIELDS = ("logprobs", "prompt_logprobs", "top_logprobs", "top_logprobs_num", "token_ids_logprob")
_PROMPTS = str | list[str | int | list[int]] | None


class _Part(msgspec.Struct):
    type: Literal["text", "refusal", "thinking"]


class _Message(msgspec.Struct):
    content: str | list[str | _Part] | None = None


class Inference:
    def __init__(self, gate: Gate, config: EngineConfig) -> None:
        self._gate = gate
        self._model_name = config.model_name

    def answers(self) -> dict[str, Answer]:
        return {GENERATE_PATH: self._generate, **dict.fromkeys(OPENAI_PATHS, self._openai)}

    async def _generate(self, call: Call, report: Report) -> bytes:
        wanted = serving.decode(call.body, GenerateRequest)
        async with self._gate.admit(call.min_serial) as (driver, stamps):
            prompt = await driver.tokenize(wanted.prompt) if isinstance(wanted.prompt, str) else wanted.prompt
            check_token_ids(prompt, driver.outline.vocabulary)
            # One engine would refuse this, and the other would cut the reply short.
            if len(prompt) + wanted.max_tokens > (most := await driver.context_length()):
                asked = f"{len(prompt)} prompt tokens and max_tokens {wanted.max_tokens}"
                raise InvalidRequestError(f"{asked} exceed the model's limit of {most}")
            with self._gate.adapters.using(wanted.adapter) as adapter:
                samples = await driver.generate(
                    wanted, prompt, salt_for(stamps[-1], adapter=adapter), adapter
                )
        return GenerateReply(prompt=prompt, samples=samples).model_dump_json(exclude_none=True).encode()

    async def _openai(self, call: Call, report: Report) -> bytes:
        body = serving.decode_openai(call.body, [self._model_name, *self._gate.adapters.names])
        asked = body["model"]
        if refused := [field for field in _UNSALTED if body.get(field)]:
            raise InvalidRequestError(
                f"{refused[0]} is not supported: it could reuse another version's cache"
            )
        check_text_only(body)
        check_harmless(body)
        async with self._gate.admit(call.min_serial) as (driver, stamps):
            check_token_ids(_token_ids(body), driver.outline.vocabulary)
            with self._gate.adapters.using(None if asked == self._model_name else asked) as adapter:
                body |= {"model": driver.model_name(adapter)}
                inner, outer = (b'"model":' + msgspec.json.encode(name) for name in (body["model"], asked))
                salt = salt_for(stamps[0], body.get("cache_salt"), adapter)
                async with driver.post(call.path, await driver.adapt(call.path, body, salt)) as upstream:
                    return await relay(
                        upstream, report, lambda data: _stamp(data, stamps).replace(inner, outer)
                    )


async def relay(upstream: ClientResponse, report: Report, edit: Callable[[bytes], bytes]) -> bytes:
    """Pass a reply on. `edit` sees a whole body, or one or more whole events."""
    if upstream.content_type != serving.EVENT_STREAM:
        return edit(await upstream.read())
    async for events in serving.events_of(upstream):
        report(edit(events))
    return b""


def check_token_ids(ids: list[int], vocabulary: int) -> None:
    """SGLang dies of an id that is out of range, and the gateway would carry it on to the next engine."""
    if ids and not 0 <= min(ids) <= max(ids) < vocabulary:
        raise InvalidRequestError(f"token ids must be from 0 to {vocabulary - 1}")


def check_harmless(fields: Json) -> None:
    """SGLang has no limit on logprobs, and aborts all requests whose ids begin with a given one."""
    if fields.get("rid"):
        raise InvalidRequestError("rid is not supported: ending that request could end others")
    for name in _LOGPROB_FIELDS:
        given = fields.get(name)
        rows = given if isinstance(given, list) and given and isinstance(given[0], list) else [given]
        counts = (len(row) if isinstance(row, list) else row for row in rows)
        if any(count is not None and count not in range(_MAX_LOGPROBS + 1) for count in counts):
            raise InvalidRequestError(f"{name} must ask for 0 to {_MAX_LOGPROBS} logprobs for each token")


def check_text_only(body: Json) -> None:
    """Both engines cache what they compute from an image by the image alone, whatever the salt."""
    try:
        msgspec.convert(body.get("messages") or [], list[_Message])
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"messages must hold text only: {error}") from None


def _token_ids(body: Json) -> list[int]:
    """All ids in an OpenAI request: its prompt is text, ids, or a list of either."""
    try:
        prompts = msgspec.convert(body.get("prompt"), _PROMPTS)
        ids = msgspec.convert(body.get("input_ids") or [], list[int])
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"the prompt is neither text nor token ids: {error}") from None
    if isinstance(prompts, list) and len(set(map(type, prompts))) > 1:
        raise InvalidRequestError("the prompt mixes text, token ids and lists")
    for item in prompts if isinstance(prompts, list) else ():
        ids += [] if isinstance(item, str) else item if isinstance(item, list) else [item]
    return ids


def salt_for(stamp: Stamp, own: object = None, adapter: int | None = None) -> str:
    """Keeps the prefix cache of one serial from all others, and still keeps callers' own salts apart."""
    return f"{stamp.serial}-{xxhash.xxh3_128_hexdigest(msgspec.json.encode([own, adapter]))}"


def with_plain_versions(data: bytes) -> bytes:
    """An engine's own version fields hold our label, which begins with the serial."""
    return _LABEL.sub(rb"\1", data)


def _stamp(data: bytes, stamps: list[Stamp]) -> bytes:
    """Add, to a body or to each event, all the weights that were live since the request began."""
    field = b'"weight_versions":' + msgspec.json.encode([stamp.to_json() for stamp in stamps]) + b","
    return _OBJECT_START.sub(lambda match: match[1] + field, with_plain_versions(data))
