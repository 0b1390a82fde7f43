"""Passing an engine's reply on. Each names its weights, and a stream leaves its tokens with the gateway."""

import re
from collections.abc import Callable, Sequence

import msgspec
from aiohttp import ClientResponse

from enginefleet.api.base import Json
from enginefleet.api.channel import Call, Part, Report
from enginefleet.api.errors import EngineFailedError
from enginefleet.api.revision import Stamp
from enginefleet.transport import serving
from enginefleet_engine.agent.progress import Line, Parsed, Said, Start
from enginefleet_engine.agent.visit import Visit
from enginefleet_engine.drivers.base import DONE, payloads

END = b"data: " + DONE + b"\n\n"

_OBJECT_START = re.compile(rb"^((?:data: )?\{)(?=\")", re.MULTILINE)
# Inside a JSON string the quotes would be escaped, so these cannot match generated text.
_LABEL = re.compile(rb'(?<!\\)("(?:weight_)?version": ?")\d+:')
_ID = re.compile(rb'\{"id":"[^"]*"')
_TOKEN_IDS = re.compile(rb',"(?:prompt_)?token_ids":(?:null|\[[0-9,]*\])')


class _Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: str | None = None


class _ToolCall(msgspec.Struct, gc=False):
    index: int | None = None
    function: _Function | None = None


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(msgspec.Struct, gc=False):
    index: int
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None


class _Event(msgspec.Struct, gc=False):
    choices: list[_Choice]
    usage: msgspec.Raw = msgspec.Raw(b"null")
    prompt_token_ids: list[int] | None = None


_EVENT = msgspec.json.Decoder(_Event)


async def relay(
    call: Call, report: Report, upstream: ClientResponse, edit: Callable[[bytes], bytes]
) -> bytes:
    """As it is, which ties a stream to this engine. `edit` sees a whole body, or one or more whole events."""
    if upstream.content_type != serving.EVENT_STREAM:
        return edit(await upstream.read())
    async for events in serving.events_of(upstream):
        report(Part(call.number, edit(events)), 0)
    return b""


async def follow(visit: Visit, upstream: ClientResponse, edit: Callable[[bytes], bytes]) -> None:
    """Relay an OpenAI stream whose events have token ids, and note in each part what the client then has."""
    held: list[bytes] = []
    lines: list[Line] = []
    closing: list[bytes] = []
    lengths, longest, has_started, opening = dict[int, int](), 0, False, b""
    async for events in serving.events_of(upstream):
        finished = 0
        for data in payloads(events):
            if data == DONE:
                visit.report(edit(_framed([*held, *closing])) + END)
                await upstream.read()  # So that the connection can be used again.
                return
            event = visit.driver.read(data, _EVENT)
            if own := _ID.match(data):  # SGLang gives each choice another.
                opening = opening or own[0]
                data = opening + data[own.end() :]
            if not event.choices:
                closing += [data] if bytes(event.usage) != b"null" else []
                continue
            held.append(data)
            for choice in event.choices:
                lines += _lines_of(choice)
                lengths[choice.index] = lengths.get(choice.index, 0) + len(choice.token_ids or ())
                finished += bool(choice.finish_reason)
            if not has_started and (prompt := event.prompt_token_ids or event.choices[0].prompt_token_ids):
                head = msgspec.json.decode(data)
                lines.insert(0, Start(prompt, {name: head[name] for name in ("id", "object", "created")}))
                has_started = True
        steps = max(lengths.values(), default=0) - longest
        longest += steps
        # A role may come before the prompt's ids. If text does, there are none, and the stream is tied.
        if held and (has_started or any(type(line) is not Said or line.text for line in lines)):
            visit.report(edit(_framed(held)), visit.note(lines) if has_started else b"", finished, steps)
            held, lines = [], []
    raise EngineFailedError("the engine's stream broke off")


def _lines_of(choice: _Choice) -> list[Line]:
    index, delta = choice.index, choice.delta
    lines: list[Line] = [Said(index, choice.token_ids or [], (delta.content if delta else choice.text) or "")]
    if delta and (thought := delta.reasoning or delta.reasoning_content):
        lines.append(Parsed(index, "reasoning", thought))
    for call in (delta.tool_calls if delta else None) or ():
        function = call.function or _Function()
        lines.append(Parsed(index, "name", function.name or "", call.index or 0))
        lines.append(Parsed(index, "arguments", function.arguments or "", call.index or 0))
    if choice.finish_reason in ("abort", "error"):
        raise EngineFailedError(f"the engine ended the request with {choice.finish_reason!r}")
    return [*lines, Parsed(index, "finish", choice.finish_reason)] if choice.finish_reason else lines


def _framed(events: list[bytes]) -> bytes:
    return _TOKEN_IDS.sub(b"", b"".join(b"data: " + data + b"\n\n" for data in events))


def with_plain_versions(data: bytes) -> bytes:
    """An engine's own version fields hold our label, which begins with the serial."""
    return _LABEL.sub(rb"\1", data)


def versions_field(stamps: Sequence[Stamp]) -> Json:
    return {"weight_versions": [{"version": stamp.version, "serial": stamp.serial} for stamp in stamps]}


def stamped(data: bytes, stamps: list[Stamp]) -> bytes:
    """Add, to a body or to each event, all the weights that were live since the request began."""
    field = msgspec.json.encode(versions_field(stamps))[1:-1] + b","
    return _OBJECT_START.sub(lambda match: match[1] + field, with_plain_versions(data))
