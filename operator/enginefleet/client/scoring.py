"""Tokens for text and chats, logprobs for tokens, and both for a finished conversation."""

from collections.abc import Iterator, Sequence

from enginefleet.api.errors import BadReplyError, TemplateError
from enginefleet.api.generation import (
    ENCODE_PATH,
    SCORE_PATH,
    Chat,
    EncodeReply,
    EncodeRequest,
    ScoreReply,
    ScoreRequest,
)
from enginefleet.client import templates
from enginefleet.client.calling import Call, Caller
from enginefleet.client.experience import Experience, placeholder
from enginefleet.client.options import Scoring, Tokens, body_of, plain, validated
from enginefleet.transport.waiting import together

_PROMPTS_PER_REQUEST = 1024
_BYTES_PER_REQUEST = 4 << 20


async def encode(
    caller: Caller, call: Call, prompts: Sequence[str | Chat], *, special_tokens: bool
) -> EncodeReply:
    """There must be a prompt."""
    requests = [
        validated(EncodeRequest, prompts=part, special_tokens=special_tokens) for part in _parts(prompts)
    ]
    replies = await together(
        *(
            caller.ask(call, call.part(number, len(requests)), ENCODE_PATH, body_of(request), EncodeReply)
            for number, request in enumerate(requests)
        )
    )
    tokens = [each for reply in replies for each in reply.tokens]
    if len(tokens) != len(prompts):
        raise BadReplyError(f"{len(tokens)} encodings came for {len(prompts)} prompts")
    return replies[0].replace(tokens=tokens)


async def score(
    caller: Caller, call: Call, sequences: Sequence[Tokens], options: Scoring
) -> list[ScoreReply]:
    async def ask(name: str, request: ScoreRequest) -> ScoreReply:
        reply = await caller.ask(call, name, SCORE_PATH, body_of(request), ScoreReply)
        if len(reply.logprobs) != len(request.tokens) - 1:
            raise BadReplyError(f"{len(reply.logprobs)} logprobs came for {len(request.tokens)} tokens")
        return reply

    fields = {"temperature": options.get("temperature", 1.0), "adapter": options.get("adapter")}
    requests = [validated(ScoreRequest, tokens=plain(tokens), **fields) for tokens in sequences]
    return await together(
        *(ask(call.part(number, len(requests)), each) for number, each in enumerate(requests))
    )


async def to_experience(
    caller: Caller, call: Call, chat: Chat, which: templates.Turns, cap: int | None, options: Scoring
) -> Experience:
    turns = templates.assistant_turns(chat.messages, which)
    encoded = await encode(caller, call, templates.mask_renderings(chat, turns), special_tokens=False)
    try:
        mask = templates.action_mask(encoded.tokens, turns, encoded.eos, [])
    except TemplateError:
        samples = await encode(caller, call, templates.filler_renderings(chat), special_tokens=False)
        mask = templates.action_mask(encoded.tokens, turns, encoded.eos, templates.filler_of(*samples.tokens))
    start, whole = mask.index(1), len(mask) - mask[::-1].index(1)
    end = min(whole, encoded.context_length - 1)  # Engines score by generating one more token.
    if start > (cap := min(cap or end, end - 1)):
        caller.counters.placeholders += 1
        return placeholder(encoded.tokens[0], cap)
    tokens = encoded.tokens[0][:end]
    (scored,) = await score(caller, call, [tokens], options)
    said = (chat.messages[turn].get("content") for turn in turns)
    return Experience(
        tokens=tokens,
        prompt_length=start,
        logprobs=scored.logprobs[start - 1 :],
        action_mask=mask[start:end],
        versions=[scored.version] * (end - start),
        serials=[scored.serial] * (end - start),
        text="".join(each for each in said if isinstance(each, str)),
        finish_reason="stop" if end == whole else "length",
    )


def _parts(prompts: Sequence[str | Chat]) -> Iterator[list[str | Chat]]:
    part: list[str | Chat] = []
    size = 0
    for prompt in prompts:
        own = len(body_of(prompt) if isinstance(prompt, Chat) else str(prompt))
        if part and (len(part) == _PROMPTS_PER_REQUEST or size + own > _BYTES_PER_REQUEST):
            yield part
            part, size = [], 0
        part.append(prompt)
        size += own
    yield part
