"""OpenAI streams that break off and go on."""

import pytest

from tests.support.calls import Agent
from tests.support.models import TOLERANCE

STREAM = {"stream": True, "stream_options": {"include_usage": True}, "temperature": 0}


def whole(heard):
    """What a client makes of a stream."""
    choices, events = {}, heard.events
    for choice in (choice for event in events for choice in event["choices"]):
        own = choices.setdefault(
            choice["index"], dict.fromkeys(["role", "text", "finish", "name", "arguments", "reasoning"], "")
        )
        delta, logprobs = choice.get("delta", {}), choice.get("logprobs") or {}
        own["role"] += delta.get("role") or ""
        own["text"] += delta.get("content") or choice.get("text") or ""
        own["reasoning"] += delta.get("reasoning") or delta.get("reasoning_content") or ""
        own["finish"] += choice.get("finish_reason") or ""
        for call in delta.get("tool_calls") or ():
            for name in ("name", "arguments"):
                own[name] += call["function"].get(name) or ""
        values = logprobs.get("token_logprobs") or [each["logprob"] for each in logprobs.get("content") or ()]
        own["logprobs"] = own.get("logprobs", []) + values
        assert not choice.get("token_ids")
    assert len({(event["id"], event["object"], event["model"]) for event in events}) == 1
    assert b"".join(part.events for part in heard.parts).count(b"[DONE]") == 1
    return choices, {name: events[-1]["usage"][name] for name in ("prompt_tokens", "completion_tokens")}


def assert_goes_on(served, path, body, cuts):
    """Break the stream off after some of its parts, and again on the last engine."""
    first, second = Agent(served, 0), Agent(served, -1)
    heard = first.call(path, body)
    expected, usage = whole(heard)
    assert all(part.progress for part in heard.parts[:-1])
    for count in cuts(len(heard.parts)):
        moved = second.call(path, body, after=heard.first(count))
        moved_twice = first.call(path, body, after=moved.first(min(count + 1, len(moved.parts) - 1)))
        for each in (moved, moved_twice):
            choices = {
                index: own | {"logprobs": pytest.approx(own["logprobs"], abs=TOLERANCE)}
                for index, own in expected.items()
            }
            assert whole(each) == (choices, usage), count
    return expected


def some(parts):
    return sorted({1, parts // 2, parts - 1} - {0})


def every(parts):
    return range(1, parts)
