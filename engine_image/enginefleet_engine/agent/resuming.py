"""Going on with an OpenAI stream that another engine began. This one gets ids; the events are ours."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import msgspec
from pydantic import ValidationError

from enginefleet.api.base import Json
from enginefleet.api.errors import FleetError, GenerationAbortedError
from enginefleet.api.generation import MAX_REPLY_VALUES, GenerateRequest
from enginefleet.api.revision import Stamp
from enginefleet_engine.agent import screening
from enginefleet_engine.agent.endings import BROKEN
from enginefleet_engine.agent.progress import Grown, Leg, Line, Parsed, Said, Start
from enginefleet_engine.agent.replies import END, versions_field
from enginefleet_engine.agent.sampling import Sampling
from enginefleet_engine.agent.visit import Visit
from enginefleet_engine.drivers.base import CHAT, Driver, images_in

_SAME = (
    "n max_tokens min_tokens temperature top_p top_k min_p repetition_penalty logit_bias seed stop "
    "stop_token_ids ignore_eos"
)
_UNDERSTOOD = frozenset(
    f"{_SAME} model prompt messages stream stream_options logprobs top_logprobs max_completion_tokens "
    "tools tool_choice parallel_tool_calls chat_template_kwargs reasoning_effort user cache_salt metadata "
    "store".split()
)


def equivalent(path: str, body: Json, driver: Driver, context: int) -> GenerateRequest | None:
    """What samples as this stream does, but for the prompt. None if nothing does exactly."""
    if not body.get("stream") or (defaults := driver.sampling_defaults(path)) is None:
        return None
    given = {
        name: value for fields in (defaults, body) for name, value in fields.items() if value is not None
    }
    # False is not the default of every switch, nor 0 of every number.
    idle = {name for name in ("presence_penalty", "frequency_penalty", "echo") if not given.get(name)}
    prompt, options = given.get("prompt"), given.get("stream_options", {})
    is_batch = isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)
    is_guided = given.get("tool_choice", "auto") not in ("auto", "none")
    is_guided = is_guided or b'"strict":true' in msgspec.json.encode(given.get("tools"))
    if given.keys() - _UNDERSTOOD - idle or is_batch or is_guided or images_in(body):
        return None
    if not isinstance(options, dict) or options.get("continuous_usage_stats"):
        return None
    fields = {name: given[name] for name in _SAME.split() if name in given}
    fields["max_tokens"] = given.get(
        "max_completion_tokens", given.get("max_tokens", None if path == CHAT else 16)
    )
    fields["top_logprobs"] = given.get("top_logprobs" if path == CHAT else "logprobs", 0)
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    if fields.get("top_k") in (0, -1):
        del fields["top_k"]
    try:
        request = GenerateRequest(prompt=[0], **fields)
        screening.check_generation(request, driver)
    except (ValidationError, FleetError):
        return None  # The engine will say what is wrong, if anything is.
    largest = request.n * (context + (request.max_tokens or context) * (1 + request.top_logprobs))
    return request if largest <= MAX_REPLY_VALUES else None


def is_parsed(path: str, body: Json, driver: Driver) -> bool:
    """Whether the engine takes tool calls or reasoning out of the reply's text."""
    return path == CHAT and bool(
        (body.get("tools") and body.get("tool_choice") != "none")
        or driver.has_argument("--reasoning-parser")
        or driver.outline.config.get("model_type") == "gpt_oss"
    )


@dataclass
class _Choice:
    """What the client has had of one."""

    has_role: bool = False
    has_ended: bool = False
    content: str = ""
    parts: dict[tuple[str, int], str] = field(default_factory=lambda: defaultdict(str))
    """Reasoning, and each tool call's name and arguments."""
    decoded: int = 0
    unsent: str = ""
    """Of the text of the tokens that are decoded."""
    offset: int = 0


class Resumed:
    def __init__(self, visit: Visit, body: Json, sampling: Sampling, earlier: Sequence[Line]) -> None:
        start = earlier[0]
        assert type(start) is Start
        self._visit, self._body, self._sampling = visit, body, sampling
        self._head = start.head | {"model": body["model"]}
        self._is_chat = visit.call.path == CHAT
        self._choices = [_Choice() for _ in sampling.drafts]
        self._met = {
            line.serial: Stamp(version=line.version, serial=line.serial)
            for line in earlier
            if type(line) is Leg
        }
        for line in earlier:
            if type(line) is Said:
                choice = self._choices[line.index]
                choice.has_role = True
                choice.content += line.text
                sampling.drafts[line.index].tokens += line.tokens
            elif type(line) is Parsed:
                self._choices[line.index].has_ended |= line.kind == "finish"
                self._choices[line.index].parts[line.kind, line.call] += line.text
        has_reasoned = any(("reasoning", 0) in choice.parts for choice in self._choices)
        self._is_parsed = has_reasoned or is_parsed(visit.call.path, body, visit.driver)

    async def run(self) -> None:
        sampling, seed = self._sampling, self._sampling.request.seed
        for index, (choice, draft) in enumerate(zip(self._choices, sampling.drafts, strict=True)):
            sampling.seeds[index] = None if seed is None else self._visit.driver.seed_of(seed, index)
            choice.offset = len(choice.content)
            if choice.has_ended or sampling.endings.find(draft.tokens, 0) is not None:
                draft.finish = "stop"
            elif len(draft.tokens) >= sampling.max_tokens:
                draft.finish = "length"
            if draft.finish and not choice.has_ended:  # Its last event was lost.
                self._grew(Grown(index, [], [], [], [], draft.finish, False))
        await sampling.run(self._grew, interval=16 if self._is_parsed else 2)
        for index, choice in enumerate(self._choices):
            if not choice.has_ended:
                await self._say_parsed(index)
        counts = len(sampling.prompt), sum(len(draft.tokens) for draft in sampling.drafts)
        usage = {"prompt_tokens": counts[0], "completion_tokens": counts[1], "total_tokens": sum(counts)}
        wants_usage = (self._body.get("stream_options") or {}).get("include_usage")
        self._visit.report((self._event(choices=[], usage=usage) if wants_usage else b"") + END)

    def _grew(self, grown: Grown) -> None:
        """The engines' parsers take only a whole reply, so until then its events have no text."""
        text, finish = ("", None) if self._is_parsed else (self._new_text(grown.index), grown.finish)
        self._say(grown.index, text, finish=finish, grown=grown)

    def _new_text(self, index: int) -> str:
        choice, draft, endings = self._choices[index], self._sampling.drafts[index], self._sampling.endings
        if draft.finish:
            whole = endings.text(draft.tokens, has_stopped=draft.finish == "stop")
            rest = unsent(whole, choice.content)
            return whole[len(choice.content) :] if rest is None else rest
        text = endings.decode(draft.tokens, choice.decoded, len(draft.tokens))
        if not text.endswith(BROKEN):
            if not choice.decoded:
                rest = unsent(text, choice.content)
                text = text[len(choice.content) :] if rest is None else rest
            choice.unsent, choice.decoded = choice.unsent + text, len(draft.tokens)
        # What may be the start of a stop word waits.
        free = max(len(choice.unsent) - max(map(len, endings.words), default=1) + 1, 0)
        text, choice.unsent = choice.unsent[:free], choice.unsent[free:]
        return text

    async def _say_parsed(self, index: int) -> None:
        sampling, choice, driver = self._sampling, self._choices[index], self._visit.driver
        draft, endings = sampling.drafts[index], sampling.endings
        tokens = (
            draft.tokens[:-1] if draft.finish == "stop" and draft.tokens[-1] in endings.ids else draft.tokens
        )
        plain = {"model": driver.model_name(None), "stream": False, "stream_options": None, "n": 1}
        asked = self._body | plain | {"logprobs": False, "top_logprobs": None, "stop": None}
        message = await driver.parse(asked, sampling.prompt, tokens) if tokens else {}
        content = message.get("content") or ""
        if draft.finish == "stop" and (
            places := [p for word in endings.words if (p := content.rfind(word)) >= 0]
        ):
            content = content[: min(places)]
        delta = Json()
        for name in ("reasoning", "reasoning_content"):
            if message.get(name):
                delta[name] = _rest(message[name], choice.parts["reasoning", 0])
        calls = message.get("tool_calls") or []
        if calls:
            delta["tool_calls"] = list(_calls(calls, choice))
        # A parser gives a call that is cut off as text, although its start has been sent as a call.
        is_cut = any(kind == "name" and number >= len(calls) for kind, number in choice.parts)
        finish = "tool_calls" if calls and draft.finish == "stop" else draft.finish
        self._say(index, "" if is_cut else _rest(content, choice.content), delta, finish)

    def _say(
        self,
        index: int,
        text: str,
        delta: Json | None = None,
        finish: str | None = None,
        grown: Grown | None = None,
    ) -> None:
        choice = self._choices[index]
        entry: Json = {"index": index, "logprobs": self._logprobs(choice, grown), "finish_reason": finish}
        if self._is_chat:
            entry["delta"] = (
                ({} if choice.has_role else {"role": "assistant"}) | {"content": text} | (delta or {})
            )
        else:
            entry["text"] = text
        choice.has_role, choice.has_ended = True, bool(finish)
        choice.content += text
        tokens = grown.tokens if grown else []
        lines: list[Line] = [
            Said(index, tokens, text),
            *([Parsed(index, "finish", finish)] if finish else []),
        ]
        self._visit.report(self._event(choices=[entry]), self._visit.note(lines), int(bool(finish)))

    def _event(self, **fields: object) -> bytes:
        met = self._met | {stamp.serial: stamp for stamp in self._visit.stamps}
        return (
            b"data: "
            + msgspec.json.encode(versions_field(list(met.values())) | self._head | fields)
            + b"\n\n"
        )

    def _logprobs(self, choice: _Choice, grown: Grown | None) -> Json | None:
        asked, spell = self._body.get("logprobs"), self._visit.lexicon.spell
        if not grown or not grown.tokens or asked is None or asked is False:
            return None
        rows = list(zip(grown.tokens, grown.logprobs, grown.top or [{}] * len(grown.tokens), strict=True))
        if self._is_chat:

            def entry(token: int, logprob: float) -> Json:
                return {"token": spell(token), "logprob": logprob, "bytes": list(spell(token).encode())}

            content = [
                entry(t, p) | {"top_logprobs": [entry(*each) for each in top.items()]} for t, p, top in rows
            ]
            return {"content": content}
        texts, offsets = [spell(token) for token in grown.tokens], []
        for text in texts:
            offsets.append(choice.offset)
            choice.offset += len(text)
        best = [{spell(each): value for each, value in (top | {t: p}).items()} for t, p, top in rows]
        return {
            "tokens": texts,
            "token_logprobs": grown.logprobs,
            "top_logprobs": best,
            "text_offset": offsets,
        }


def _calls(calls: list[Json], choice: _Choice) -> Iterator[Json]:
    for number, call in enumerate(calls):
        function = call["function"]
        arguments = _rest(function["arguments"], choice.parts.get(("arguments", number), ""))
        if choice.parts.get(("name", number)):
            yield {"index": number, "function": {"arguments": arguments}}
        else:
            yield {"index": number, "id": call["id"], "type": "function", "function": function}


def unsent(whole: str, sent: str) -> str | None:
    """What is left of a text, if that is its start. A parser of whole texts may space them otherwise."""
    if whole.startswith(sent):
        return whole[len(sent) :]
    place = 0
    for character in "".join(sent.split()):
        while whole[place : place + 1].isspace():
            place += 1
        if whole[place : place + 1] != character:
            return None
        place += 1
    return whole[place:].removeprefix(sent[len(sent.rstrip()) :])


def _rest(whole: str, sent: str) -> str:
    if (rest := unsent(whole, sent)) is None:
        raise GenerationAbortedError(
            "the stream lost its engine, and the whole reply parses otherwise than its start"
        )
    return rest
