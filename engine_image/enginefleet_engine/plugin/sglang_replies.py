"""Hooks that put into SGLang's replies what another engine needs to go on with a request."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import msgspec

from enginefleet_engine.plugin.orders import OWN_FIELD


def add_versions(_result: None, stream: Any, *, req: Any) -> None:
    """SGLang names the weights only in a stream's last event, which an engine that dies never sends."""
    if req.sampling_params.stream_interval and stream.rids[-1:] == [req.rid] and not req.finished():
        from sglang.srt.utils.weight_versions import compute_weight_version_spans

        stream.weight_versions[-1] = compute_weight_version_spans(
            req.weight_version_events, stream.current_weight_version, len(req.output_ids)
        )


async def add_token_ids(
    original: Callable[..., AsyncIterator[str]], chat: Any, **step: Any
) -> AsyncIterator[str]:
    """Give the first event of each step of a chat its token ids and logprobs, as vLLM does."""
    request, content, index = step["request"], step["content"], step["index"]
    if OWN_FIELD not in (request.custom_params or {}):
        async for event in original(chat, **step):
            yield event
        return
    events = [event async for event in original(chat, **step | {"choice_logprobs": None})]
    if events:
        first = msgspec.json.decode(events[0].removeprefix("data: "))
    else:
        first = {
            "id": step["wire"].response_id(content["meta_info"]["id"]),
            "object": "chat.completion.chunk",
            "created": step["created"],
            "model": request.model,
            "choices": [{"index": index, "delta": {}, "finish_reason": None}],
        }
    ids = content["output_ids"]
    first["choices"][0] |= {"logprobs": step["choice_logprobs"], "token_ids": ids}
    if content["meta_info"]["completion_tokens"] == len(ids):
        first["prompt_token_ids"] = content["prompt_token_ids"]
    yield "".join([f"data: {msgspec.json.encode(first).decode()}\n\n", *events[1:]])


async def parse_given(
    original: Callable[..., Awaitable[Any]], chat: Any, inner: Any, request: Any, *rest: Any, wire: Any
) -> Any:
    """Answer a chat with tokens that are given, so that only its reasoning and tool parsers run."""
    if not isinstance(given := (request.custom_params or {}).get(OWN_FIELD), list):
        return await original(chat, inner, request, *rest, wire=wire)
    text = chat.tokenizer_manager.tokenizer.decode(given, skip_special_tokens=request.skip_special_tokens)
    counts = {"prompt_tokens": 0, "completion_tokens": len(given)}
    meta = {"id": "", "weight_version": "", "finish_reason": {"type": "stop", "matched": None}} | counts
    output = {"text": text, "output_ids": given, "meta_info": meta}
    return chat._build_chat_response(request, [output], int(time.time()), wire=wire)
