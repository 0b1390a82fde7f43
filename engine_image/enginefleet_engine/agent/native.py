"""The engines' own generation routes, for the clients of stock trainers. Only known fields pass."""

from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec

from enginefleet.api.agent import EngineConfig
from enginefleet.api.base import Json
from enginefleet.api.channel import Answer, Call, Report
from enginefleet.api.errors import InvalidRequestError, NotFoundError
from enginefleet.api.generation import NATIVE_PATHS
from enginefleet.transport import serving
from enginefleet_engine.agent.gate import Gate
from enginefleet_engine.agent.replies import END, relay, with_plain_versions
from enginefleet_engine.agent.screening import TokenKey, check_harmless, check_messages, check_token_ids
from enginefleet_engine.agent.visit import salt_for
from enginefleet_engine.drivers.base import DONE, images_in, payloads

_Fields = dict[str, Any]
"""By name, the type that a field must have. SGLang hands some to its scheduler unchecked."""
_Int32 = Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)]
_Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_Ids = list[int]
_Batch = list[int | list[int]]
_Texts = str | list[str]

_TOKEN_LISTS = (
    "input_ids token_ids tokens token_ids_logprob stop_token_ids allowed_token_ids logprob_token_ids"
)
_INCREMENTS = {
    "text",
    "output_ids",
    "output_token_logprobs",
    "output_top_logprobs",
    "output_token_ids_logprobs",
}


def _all(kind: object, names: str) -> _Fields:
    return dict.fromkeys(names.split(), kind)


_SAMPLING: _Fields = {
    "n": Annotated[int, msgspec.Meta(ge=1, le=1024)],
    "top_k": _Int32,
    "stop": _Texts,
    "stop_token_ids": _Ids,
    "logit_bias": dict[TokenKey, Annotated[float, msgspec.Meta(ge=-100, le=100)]],
    **_all(float, "temperature top_p min_p frequency_penalty presence_penalty repetition_penalty"),
    **_all(bool, "ignore_eos skip_special_tokens spaces_between_special_tokens"),
}
_CHAT: _Fields = {
    "model": str,
    "chat_template_kwargs": dict,
    "reasoning_effort": str,
    **_all(list, "messages tools documents"),
    **_all(bool, "add_generation_prompt continue_final_message add_special_tokens"),
}


@dataclass(frozen=True)
class _Route:
    engines: tuple[str, ...]
    fields: _Fields
    sampling: _Fields = field(default_factory=dict)
    """Those of `sampling_params`. A route that has them generates, so it is salted."""


_ROUTES = {
    "/generate": _Route(
        ("sglang",),
        {
            "sampling_params": dict,
            "cache_salt": str,
            "text": _Texts,
            **_all(_Batch, "input_ids token_ids_logprob"),
            **_all(_Int32, "logprob_start_len top_logprobs_num"),
            **_all(bool, "stream return_logprob return_text_in_logprobs"),
            **_all(bool, "return_routed_experts return_prompt_token_ids"),
        },
        {
            **_SAMPLING,
            "stop_regex": _Texts,
            "no_stop_trim": bool,
            "sampling_seed": _Int64,
            **_all(_Int32, "max_new_tokens min_new_tokens"),
            **_all(str, "json_schema regex ebnf"),
        },
    ),
    "/inference/v1/generate": _Route(
        ("vllm",),
        {
            "token_ids": _Ids,
            **_all(dict, "sampling_params stream_options"),
            **_all(str, "model cache_salt request_id output_mode"),
            **_all(bool, "stream return_token_ids"),
        },
        {
            **_SAMPLING,
            "seed": _Int64,
            "bad_words": list[str],
            "structured_outputs": dict,
            **_all(_Ids, "logprob_token_ids allowed_token_ids"),
            **_all(_Int32, "max_tokens min_tokens logprobs prompt_logprobs output_kind"),
            **_all(bool, "detokenize include_stop_str_in_output"),
        },
    ),
    "/tokenize": _Route(("sglang", "vllm"), {**_CHAT, "prompt": _Texts, "return_token_strs": bool}),
    "/detokenize": _Route(("sglang", "vllm"), {"model": str, "tokens": _Batch, "skip_special_tokens": bool}),
    "/v1/chat/completions/render": _Route(
        ("vllm",), {**_CHAT, "max_tokens": _Int32, "tool_choice": str | dict}
    ),
}


class Native:
    def __init__(self, gate: Gate, config: EngineConfig) -> None:
        self._gate = gate
        self._config = config

    def answers(self) -> dict[str, Answer]:
        return dict.fromkeys(NATIVE_PATHS, self._pass_on)

    async def _pass_on(self, call: Call, report: Report) -> bytes:
        route, config = _ROUTES[call.path], self._config
        if config.type not in route.engines:
            raise NotFoundError(f"{call.path} is not a route of {config.type}, which this fleet runs")
        body = serving.decode_openai(call.body, [config.model_name])
        if "model" not in route.fields:
            del body["model"]
        body, sampling = _allowed(body, route.fields), {}
        if "sampling_params" in body:
            sampling = body["sampling_params"] = _allowed(body["sampling_params"], route.sampling)
        check_messages(body)
        if images_in(body):
            raise InvalidRequestError("on this route, messages must hold text only")
        async with self._gate.admit(call) as (driver, stamps):
            for fields in (body, sampling):
                _check_against(fields, driver.vocabulary)
            driver.check_counts(sampling)
            if route.sampling:
                body["cache_salt"] = salt_for(stamps[0], body.get("cache_salt"))
            async with driver.post(call.path, body) as upstream:
                adds_up = call.path == "/generate" and body.get("stream")
                edit = _Cumulative() if adds_up else with_plain_versions
                return await relay(call, report, upstream, edit)


class _Cumulative:
    """SGLang's clients expect each event to repeat the earlier ones, which the agent has turned off."""

    def __init__(self) -> None:
        self._sums: dict[tuple[int, str], Any] = {}

    def __call__(self, events: bytes) -> bytes:
        """Of the events that have come together, only each sample's last goes out, as it holds them all."""
        latest, end = dict[int, Json](), b""
        for data in payloads(events):
            if data == DONE:
                end = END
                continue
            event = msgspec.json.decode(data)
            latest[index := -1 if "error" in event else event.get("index", 0)] = event
            for fields in (event, event.get("meta_info", {})):
                for name in fields.keys() & _INCREMENTS:
                    self._sums.setdefault((index, name), fields[name][:0])
                    self._sums[index, name] += fields[name]
                    fields[name] = self._sums[index, name]
        whole = (b"data: " + msgspec.json.encode(event) + b"\n\n" for event in latest.values())
        return with_plain_versions(b"".join(whole)) + end


def _allowed(given: Json, fields: _Fields) -> Json:
    """Others could reuse another version's cache, name a host or carry a pickle. Unset, they do no harm."""
    allowed = {}
    for name, value in given.items():
        if name in fields and value is not None:
            try:
                allowed[name] = msgspec.convert(value, fields[name])
            except msgspec.ValidationError as error:
                raise InvalidRequestError(f"{name}: {error}") from None
        elif value:
            raise InvalidRequestError(f"{name[:100]} is not supported on this route")
    return allowed


def _check_against(fields: Json, vocabulary: int) -> None:
    for name in _TOKEN_LISTS.split():
        given = fields.get(name, [])
        if len(set(map(type, given))) > 1 or [] in given:
            raise InvalidRequestError(f"{name} must hold token ids, or lists of them")
        for ids in given if given and isinstance(given[0], list) else [given]:
            check_token_ids(ids, vocabulary)
    check_token_ids(list(map(int, fields.get("logit_bias", ()))), vocabulary)
    check_harmless(fields)
