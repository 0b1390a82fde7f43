"""What can be told exactly about a chat template from the ids of its renderings. No I/O."""

from collections.abc import Callable, Collection, Sequence
from typing import Literal

from enginefleet.api.base import Json
from enginefleet.api.errors import InvalidRequestError, TemplateError
from enginefleet.api.generation import Chat
from enginefleet.client.options import validated

Turns = Literal["all", "last"]

_QUESTION = {"role": "user", "content": "Hello"}
_MARKS = ("one", "two")
_TAIL = 4
"""The tokens at the end of a rendered turn, among which is the one that ends it."""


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
                f"the tokens of message {turn} do not follow those of the prompt that would have led to it. "
                "A prompt that opens the reasoning needs a message that has some"
            )
        # What the template writes after the end of the turn, such as a newline, is never sampled.
        tail = range(max(start, len(after) - _TAIL), len(after))
        made = after[: next((place + 1 for place in tail if after[place] in eos), len(after))]
        if (fork := _shared(made, whole)) < len(made) and filler and _begins(made[fork:], filler):
            made = made[:fork] + made[fork + len(filler) :]
            start = start if start <= fork else max(fork, start - len(filler))
        if not _begins(whole, made) or len(made) == start:
            raise TemplateError(
                f"the chat template rewrites the conversation up to message {turn} once others follow. If it "
                'drops earlier reasoning, pass turns="last", or make an experience of each turn'
            )
        end = len(made)
        end += (
            made[-1] not in eos and end < len(whole) and whole[end] in eos
        )  # The next role's token ends it.
        mask[start:end] = [1] * (end - start)
    return mask


def bridge_renderings(chat: Chat, messages: list[Json], form: Callable[[Json], object]) -> list[Chat]:
    """New messages after a stand-in for the history, and then with one thing changed at a time.

    The changes are the stand-in's last word, and the content of each role among the messages. `form` gives
    a call's arguments as the template takes them.
    """
    results = [message for message in messages if message.get("role") == "tool"]

    def rendering(answer: Json, messages: list[Json]) -> Chat:
        # With no tools, which some templates would list again before the last user message.
        return chat.replace(messages=[_QUESTION, answer, *messages], tools=None, ending=_ending(messages))

    def changed(role: object) -> list[Json]:
        return [
            each | {"content": _MARKS[each.get("content") == _MARKS[0]]} if each.get("role") == role else each
            for each in messages
        ]

    # Templates refuse a result that has no call, or take the tool's name from there. Others ignore calls.
    answers = [_answer(mark, form({"a": ""}), results) for mark in _MARKS]
    answers += [_answer("", form({"a": mark}), results) for mark in _MARKS] if results else []
    return [
        *(rendering(answers[0], changed(role)) for role in _roles(messages)),
        *(rendering(answer, messages) for answer in answers),
    ]


def bridge(renderings: list[list[int]], messages: list[Json], eos: Collection[int], last: int) -> list[int]:
    """The tokens from an answer that ends with `last`, over the messages, to the start of the next answer."""
    roles = _roles(messages)
    one, other, *calls = renderings[len(roles) :]
    after_answer = one[-_shared(one[::-1], other[::-1]) :]
    for role, changed in zip(roles, renderings, strict=False):
        # Some templates put a tool's result before the words of the answer that called it.
        if changed == one or (role != "tool" and changed[-len(after_answer) :] == after_answer):
            raise TemplateError(f"the chat template leaves out or moves a message whose role is {role}")
    if is_call := bool(calls) and calls[0] != calls[1]:
        one, other = calls
    if one == other:
        raise TemplateError("the chat template leaves out earlier answers")
    tokens = one[len(one) - _shared(one[::-1], other[::-1]) :]
    end = next((place for place, token in enumerate(tokens) if token in eos), None)
    if is_call:  # The rest of it is the model's to sample.
        if end is None:
            raise TemplateError("cannot tell where the chat template ends a tool call")
        tokens, end = tokens[end:], 0
    if end in (0, 1) and tokens[end] == last:  # Some templates put a space before it.
        return tokens[end + 1 :]
    return tokens[1:] if tokens[:1] == [last] else tokens


def _answer(text: str, arguments: object, results: list[Json]) -> Json:
    calls = [
        {
            "id": result.get("tool_call_id", "call00000"),
            "type": "function",
            "function": {"name": result.get("name", "tool"), "arguments": arguments},
        }
        for result in results
    ]
    return {"role": "assistant", "content": text} | ({"tool_calls": calls} if calls else {})


def _roles(messages: list[Json]) -> list[object]:
    return list(dict.fromkeys(message.get("role") for message in messages))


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
