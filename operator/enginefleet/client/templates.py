"""What can be told exactly about a chat template from the ids of its renderings. No I/O."""

import json
from collections.abc import Collection, Sequence
from typing import Literal

from enginefleet.api.base import Json
from enginefleet.api.errors import InvalidRequestError, TemplateError
from enginefleet.api.generation import Chat
from enginefleet.client.options import validated

Turns = Literal["all", "last"]

_QUESTION = {"role": "user", "content": "Hello"}
_MARKS = ("one", "two")
"""One token each, in any vocabulary that matters."""


def chat(messages: Sequence[Json], tools: Sequence[Json] | None, template_options: Json | None) -> Chat:
    """If the last message is the assistant's, it is continued."""
    made = validated(Chat, messages=messages, tools=tools, template_options=template_options or {})
    return made.replace(ending=_ending(made.messages))


def assistant_turns(messages: Sequence[Json], turns: Turns) -> list[int]:
    if turns not in ("all", "last"):
        raise InvalidRequestError('turns must be "all" or "last"')
    roles = [message.get("role") for message in messages]
    asked = max((index for index, role in enumerate(roles) if role == "user"), default=0)
    found = [i for i, role in enumerate(roles) if role == "assistant" and (turns == "all" or i >= asked)]
    if not found:
        where = " after the last user message" if turns == "last" else ""
        raise InvalidRequestError(f"the conversation has no assistant message{where}")
    if found[0] == 0:
        raise InvalidRequestError("the conversation begins with an assistant message, which leaves no prompt")
    return found


def mask_renderings(chat: Chat, turns: list[int]) -> list[Chat]:
    """The whole conversation, and then each turn before and after it was made."""
    return [
        chat.replace(ending="closed"),
        *(
            chat.replace(messages=chat.messages[:end], ending=ending)
            for turn in turns
            for end, ending in ((turn, "prompt"), (turn + 1, "closed"))
        ),
    ]


def filler_renderings(chat: Chat) -> list[Chat]:
    """One answer as the last message, and in the history."""
    messages = [_QUESTION, {"role": "assistant", "content": _MARKS[0]}]
    return [
        chat.replace(messages=messages, ending="closed"),
        chat.replace(messages=[*messages, _QUESTION], ending="prompt"),
    ]


def filler_of(last: list[int], history: list[int]) -> list[int]:
    """The empty reasoning that thinking templates put into the last answer only."""
    start = _shared(last, history)
    ends = (end for end in range(start, len(last)) if _begins(history[start:], last[end:]))
    return last[start : next(ends, start)]


def action_mask(
    renderings: list[list[int]], turns: list[int], eos: Collection[int], filler: list[int]
) -> list[int]:
    """For each token of the whole conversation, whether the assistant would have sampled it."""
    whole, *steps = renderings
    mask = [0] * len(whole)
    for turn, before, after in zip(turns, steps[::2], steps[1::2], strict=True):
        start = len(before)
        if not _begins(after, before):
            raise TemplateError(
                f"the tokens of message {turn} do not follow those of the prompt that would have led to it"
            )
        # What the template writes after the end of the turn, such as a newline, is never sampled.
        ends = [place + 1 for place in range(start, len(after)) if after[place] in eos]
        made = after[: max(ends, default=len(after))]
        if (fork := _shared(made, whole)) < len(made) and filler and _begins(made[fork:], filler):
            made = made[:fork] + made[fork + len(filler) :]
            start = start if start <= fork else max(fork, start - len(filler))
        if not _begins(whole, made) or len(made) == start:
            raise TemplateError(
                f"the chat template rewrites the conversation up to message {turn} once others follow. If it "
                'drops earlier reasoning, pass turns="last", or make an experience of each turn'
            )
        mask[start : len(made)] = [1] * (len(made) - start)
    return mask


def bridge_renderings(chat: Chat, messages: list[Json]) -> list[Chat]:
    """New messages after a stand-in for the history, after one with other text, and with other calls."""
    results = [message for message in messages if message.get("role") == "tool"]

    def answer(text: str, argument: str) -> Json:
        # Templates refuse a result that has no call, or take its tool's name from there.
        calls = [
            {
                "id": result.get("tool_call_id", "call00000"),
                "type": "function",
                "function": {"name": result.get("name", "tool"), "arguments": json.dumps({"a": argument})},
            }
            for result in results
        ]
        return {"role": "assistant", "content": text} | ({"tool_calls": calls} if calls else {})

    # With no tools, which some templates would list again before the last user message.
    one, two = _MARKS
    return [
        chat.replace(messages=[_QUESTION, answer(*marks), *messages], tools=None, ending=_ending(messages))
        for marks in ((one, one), (two, one), (one, two))
    ]


def bridge(renderings: list[list[int]], eos: Collection[int], last: int) -> list[int]:
    """The tokens from an answer that ends with `last` to the start of the next one."""
    one, other_text, other_calls = renderings
    if one == other_text == other_calls:
        raise TemplateError("the chat template leaves earlier answers out")
    tokens = one[len(one) - min(_shared(one[::-1], other[::-1]) for other in (other_text, other_calls)) :]
    end = next((place for place, token in enumerate(tokens) if token in eos), None)
    if one != other_calls:  # The rest of a call is the model's to sample.
        if end is None:
            raise TemplateError("cannot tell where the chat template ends a tool call")
        tokens, end = tokens[end:], 0
    if end in (0, 1) and tokens[end] == last:  # Some templates put a space before it.
        return tokens[end + 1 :]
    return tokens[1:] if tokens[:1] == [last] else tokens


def _ending(messages: list[Json]) -> str:
    return "continue" if messages[-1].get("role") == "assistant" else "prompt"


def _shared(one: list[int], other: list[int]) -> int:
    """The length of their common beginning."""
    if _begins(other, one):
        return len(one)
    pairs = enumerate(zip(one, other, strict=False))
    return next((place for place, (a, b) in pairs if a != b), len(other))


def _begins(tokens: list[int], prefix: list[int]) -> bool:
    return tokens[: len(prefix)] == prefix
