"""Refusing what could harm an engine or another request, and what an engine would ignore."""

import re
from typing import Annotated, Any, Literal

import msgspec

from enginefleet.api.base import Json
from enginefleet.api.errors import InvalidRequestError
from enginefleet.api.generation import MAX_TOP_LOGPROBS, GenerateRequest
from enginefleet_engine.drivers.base import Driver, images_in
from enginefleet_engine.drivers.jobs import refuse
from enginefleet_engine.plugin.orders import OWN_FIELD

TokenKey = Annotated[str, msgspec.Meta(pattern=r"^[0-9]{1,18}$")]

_DATA_URL = re.compile(r"data:image/[\w.+-]+;base64,")
_STALE = "it could reuse another version's cache"
_NOT_PASSED_ON = {
    # SGLang's sessions continue from a KV cache whatever its salt, and vLLM's transfers bring one in.
    **dict.fromkeys(("session_params", "kv_transfer_params", "ec_transfer_params", "lora_path"), _STALE),
    **dict.fromkeys(("custom_logit_processor", "custom_params", "prompt_embeds"), "it could carry a pickle"),
}
_LOGPROB_FIELDS = ("logprobs", "prompt_logprobs", "top_logprobs", "top_logprobs_num", "token_ids_logprob")
_SAMPLING = (
    "top_p top_k min_p repetition_penalty presence_penalty frequency_penalty logit_bias allowed_token_ids "
    "json_schema regex bad_words images routed_experts"
)
_BOUNDS = {"temperature": (0, 100), "repetition_penalty": (0.01, 100)}
"""Beyond them, logits stop being numbers."""
_GUIDES = ("regex", "ebnf", "json_schema", "structured_outputs", "response_format", "tool_choice")
_MAX_BEAMS = MAX_TOP_LOGPROBS // 2


class _Image(msgspec.Struct):
    url: str


class _Part(msgspec.Struct, forbid_unknown_fields=True):
    """vLLM goes by a part's keys when it has a `uuid`, whatever its type."""

    type: Literal["text", "refusal", "thinking", "image_url"]
    text: object = None
    refusal: object = None
    thinking: object = None
    closed: object = None
    cache_control: object = None
    image_url: _Image | None = None


class _Message(msgspec.Struct):
    content: str | list[str | _Part] | None = None


class _Ids(msgspec.Struct):
    prompt: str | list[str | int | list[int]] | None = None
    input_ids: list[int] | None = None
    stop_token_ids: list[int] | None = None
    allowed_token_ids: list[int] | None = None
    logit_bias: dict[TokenKey, float] | None = None
    vllm_xargs: Json | None = None


def check_generation(request: GenerateRequest, driver: Driver) -> None:
    if request.encoder_prompt:
        refuse("encoder_prompt", f"no route of {driver.package} takes it beside the decoder's")
    if len(guides := request.chosen("json_schema", "regex")) > 1:
        raise InvalidRequestError("json_schema and regex exclude each other")
    for name in (
        request.chosen("min_tokens", "allowed_token_ids", "bad_words", "ignore_eos") if guides else ()
    ):
        refuse(f"{name} with {guides[0]}", "together they could leave no token to choose")
    if request.beams:
        for name in request.chosen(*_SAMPLING.split()) + (
            [] if request.temperature in (0, 1) else ["temperature"]
        ):
            refuse(f"{name} with beams", "a beam search goes by the model's own logprobs")
        if request.n > request.beams:
            raise InvalidRequestError(f"n is {request.n}, but there are only {request.beams} beams")
        if request.beams > _MAX_BEAMS and not driver.searches_beams:
            refuse(f"beams={request.beams}", f"{driver.package} gives the logprobs for at most {_MAX_BEAMS}")
    _check_images(request.images, driver)
    driver.check(request)


def check_openai(body: Json, driver: Driver) -> None:
    for name, why in _NOT_PASSED_ON.items():
        if body.get(name):
            refuse(name, why)
    check_harmless(body)
    check_messages(body)
    _check_images([part["image_url"]["url"] for part in images_in(body)], driver)
    try:
        ids = msgspec.convert(body, _Ids)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(str(error)) from None
    if OWN_FIELD in (ids.vllm_xargs or ()):
        refuse(f"vllm_xargs.{OWN_FIELD}", "the agent sets it")
    prompts = ids.prompt if isinstance(ids.prompt, list) else []
    if len(set(map(type, prompts))) > 1:
        raise InvalidRequestError("the prompt mixes text, token ids and lists")
    rows = [each for each in prompts if isinstance(each, list)]
    rows += [[each for each in prompts if isinstance(each, int)], list(map(int, ids.logit_bias or ()))]
    for row in (*rows, ids.input_ids, ids.stop_token_ids, ids.allowed_token_ids):
        check_token_ids(row or [], driver.vocabulary)


def check_token_ids(ids: list[int], vocabulary: int) -> None:
    """SGLang dies of an id that is out of range, and the gateway would carry it on to the next engine."""
    if ids and not 0 <= min(ids) <= max(ids) < vocabulary:
        raise InvalidRequestError(f"token ids must be from 0 to {vocabulary - 1}")


def check_harmless(fields: Json) -> None:
    """SGLang has no limit on logprobs, and aborts all requests whose ids begin with a given one."""
    if fields.get("rid"):
        raise InvalidRequestError("rid is not supported: ending that request could end others")
    for name, (least, most) in _BOUNDS.items():
        value = fields.get(name)  # The engines would make a number of a string.
        if value is not None and not (isinstance(value, int | float) and least <= value <= most):
            raise InvalidRequestError(f"{name} must be from {least} to {most}")
    if fields.get("min_tokens") or fields.get("min_new_tokens"):
        for name in _GUIDES:
            if fields.get(name) not in (None, "auto", "none", {"type": "text"}):
                refuse(f"min_tokens with {name}", "together they could leave no token to choose")
    for name in _LOGPROB_FIELDS:
        given = fields.get(name)
        rows = given if isinstance(given, list) and given and isinstance(given[0], list) else [given]
        counts = (len(row) if isinstance(row, list) else row for row in rows)
        if any(count is not None and count not in range(MAX_TOP_LOGPROBS + 1) for count in counts):
            raise InvalidRequestError(f"{name} must ask for 0 to {MAX_TOP_LOGPROBS} logprobs for each token")


def check_messages(body: Json) -> None:
    """An engine would fetch whatever a part of another kind names."""
    try:
        messages = msgspec.convert(body.get("messages") or [], list[_Message])
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"messages must hold text only, or images: {error}") from None
    for part in (part for each in messages if isinstance(each.content, list) for part in each.content):
        if isinstance(part, _Part) and (part.type == "image_url") != bool(part.image_url):
            raise InvalidRequestError(
                "messages must hold text only, or images: image_url and its type go together"
            )


def check_placeholders(prompt: list[int], images: int, config: Json) -> None:
    """vLLM would expand the first ones and keep the rest, as with the ids of an earlier sample."""
    placeholder: Any = config.get("image_token_id", config.get("image_token_index"))
    if (count := prompt.count(placeholder)) > images:
        raise InvalidRequestError(
            f"the prompt has {count} placeholders for {images} images, and takes one each"
        )


def _check_images(urls: list[str], driver: Driver) -> None:
    if not all(map(_DATA_URL.match, urls)):
        raise InvalidRequestError(
            "images must be given as data:image/...;base64 URLs; an engine fetches nothing"
        )
    if urls and not driver.takes_images:
        refuse("images", f"what {driver.package} caches of an image would outlast an update")
    if urls and not any("vision" in key or "visual" in key for key in driver.outline.config):
        refuse("images", "the model has no vision encoder")
