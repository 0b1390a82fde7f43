"""A request that one engine began goes on on the other, with no token repeated or lost."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from enginefleet.api import errors
from enginefleet.api.generation import GENERATE_PATH, OPENAI_PATHS
from tests.support.calls import Agent, experiences
from tests.support.cluster import eventually, process_of
from tests.support.models import assert_made_by, reciting
from tests.support.seams import STREAM, assert_goes_on, every, some, whole

COMPLETIONS, CHAT = OPENAI_PATHS
HELLO = [{"role": "user", "content": "Hi"}]
ENDLESS = {"prompt": [5], "max_tokens": 4000, "ignore_eos": True}
CALL = '[add(first=12, second="x y")]'
TEXT = "Grüß 🦊 zu END danach"
PARAMETERS = {"type": "object", "properties": {"first": {"type": "integer"}, "second": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": PARAMETERS}}]


def test_samples_go_on_from_their_tokens(plain):
    first, second = Agent(plain, 0), Agent(plain, 1)
    options = {
        "n": 3,
        "seed": 7,
        "max_tokens": 40,
        "min_tokens": 20,
        "top_logprobs": 1,
        "repetition_penalty": 1.2,
    }
    heard = first.call(GENERATE_PATH, {"prompt": "Hello"} | options)
    assert sum(part.finished for part in heard.parts) == 2
    for count in some(len(heard.parts) + 1):
        moved = second.generate("Hello", heard.first(count), **options)
        assert any(sample.resumed_at for sample in moved)
        for sample, expected in zip(moved, experiences(heard), strict=True):
            assert (sample.tokens, sample.text, len(sample.top_logprobs)) == (
                expected.tokens,
                expected.text,
                40,
            )
            assert_made_by(sample, plain.by_version, greedy=False)


def test_an_ending_is_found_across_the_seam(plain, tokenizer):
    first, second = Agent(plain, 0), Agent(plain, 1)
    options = {"temperature": 0, "max_tokens": 20}
    heard = first.call(GENERATE_PATH, {"prompt": [5]} | options)
    reply = experiences(heard)[0].reply
    (seam,) = second.generate([5], heard.first(1), **options)[0].resumed_at
    for stop in (reply[seam - 1 : seam + 1], tokenizer.decode(reply[seam - 1 : seam + 1])):
        (sample,) = second.generate([5], heard.first(1), stop=[stop], **options)
        assert (sample.reply, sample.text) == (reply[: seam + 1], tokenizer.decode(reply[: seam - 1]))
    (sample,) = second.generate([5], heard.first(1), logit_bias={2: 100}, min_tokens=seam + 1, **options)
    assert (len(sample.reply), sample.finish_reason) == (seam + 2, "stop")


def test_what_cannot_go_on_exactly_leaves_no_progress(plain):
    agent = Agent(plain)
    for options in ({"frequency_penalty": 1}, {"regex": "[a-z]{90}"}, {"bad_words": [[7, 8]]}, {"beams": 2}):
        assert not agent.call(GENERATE_PATH, {"prompt": [5], "max_tokens": 3} | options).progress
    heard = agent.call(COMPLETIONS, {"prompt": "a", "max_tokens": 3, "presence_penalty": 1} | STREAM)
    assert (whole(heard)[1]["completion_tokens"], heard.progress) == (3, b"")


def test_openai_streams_go_on(plain):
    sampled = STREAM | {"n": 2, "max_tokens": 10, "temperature": 1, "seed": 3}
    assert_goes_on(plain, COMPLETIONS, sampled | {"prompt": "Hello", "logprobs": 1}, some)
    chat = assert_goes_on(
        plain, CHAT, sampled | {"messages": HELLO, "logprobs": True, "top_logprobs": 2}, some
    )
    assert [(own["role"], own["finish"], len(own["logprobs"])) for own in chat.values()] == [
        ("assistant", "length", 10)
    ] * 2


@pytest.fixture
def scripted(served, tokenizer):
    """It answers a chat with a tool call, and a colon with a text."""
    served.serve(reciting(served.models, tokenizer, ("\n", CALL), (":", TEXT)))
    return served


def test_characters_and_stop_words_survive_every_seam(scripted):
    for stop, text in ([], TEXT), (["zu END"], "Grüß 🦊 "):
        choices = assert_goes_on(
            scripted, COMPLETIONS, STREAM | {"prompt": "a:", "stop": stop, "max_tokens": 30}, every
        )
        assert (choices[0]["text"], choices[0]["finish"]) == (text, "stop")


def test_tool_calls_reach_the_openai_client_and_survive_every_seam(scripted):
    request = {"model": "policy", "messages": HELLO, "tools": TOOLS, "temperature": 0, "max_tokens": 40}
    chats, arguments = scripted.openai().chat.completions, {"first": 12, "second": "x y"}
    (choice,) = chats.create(**request).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "add")
    assert json.loads(call.function.arguments) == arguments
    deltas = [choice.delta for chunk in chats.create(**request, stream=True) for choice in chunk.choices]
    assert (
        json.loads("".join(c.function.arguments or "" for d in deltas for c in d.tool_calls or ()))
        == arguments
    )
    result = {"role": "tool", "tool_call_id": call.id, "content": "13"}
    answered = [*HELLO, {"role": "assistant", "content": "", "tool_calls": [call.model_dump()]}, result]
    assert (
        chats.create(**request | {"messages": answered, "tool_choice": "none"}).choices[0].message.content
        == CALL
    )

    assert all(part.stays for part in Agent(scripted, 0).call(CHAT, request | STREAM).parts)
    streamed = assert_goes_on(scripted, CHAT, request | STREAM, every)[0]
    assert (streamed["name"], json.loads(streamed["arguments"]), streamed["finish"]) == (
        "add",
        arguments,
        "tool_calls",
    )


def test_versions_stay_exact_across_a_commit_and_a_seam(served, plain):
    first, second, old = Agent(plain, 0), Agent(plain, 1), plain.client.version
    with ThreadPoolExecutor() as pool:
        published = []

        def has_met_a_commit(heard):
            published[:] = published or [pool.submit(plain.step)]
            lines = map(json.loads, heard.parts[-1].progress.splitlines())
            return published[0].done() and any(line[0] == 2 and line[4][0][1] != old for line in lines)

        exact = pool.submit(second.call, GENERATE_PATH, ENDLESS, version=old)
        heard = first.call(GENERATE_PATH, ENDLESS, until=has_met_a_commit)
        with pytest.raises(errors.GenerationAbortedError, match="came before"):
            exact.result()
    length = sum(len(line[2]) for line in map(json.loads, heard.progress.splitlines()) if line[0] == 2)
    (sample,) = second.generate(after=heard, **ENDLESS | {"max_tokens": length + 3})
    assert (sample.resumed_at, sorted(set(sample.versions))) == ([length], [old, plain.client.version])
    assert_made_by(sample, plain.by_version, greedy=False)
    for demand in ({"version": old}, {"min_version": plain.client.version + 1}):
        with pytest.raises(errors.UnavailableError, match="rules out"):
            first.call(GENERATE_PATH, ENDLESS, **demand)


def test_nothing_goes_on_after_a_rewind(served, plain):
    first, second = Agent(plain, 0), Agent(plain, 1)
    body = {"prompt": [5], "max_tokens": 4, "temperature": 0}
    begun, stream = first.call(GENERATE_PATH, body).first(1), first.call(COMPLETIONS, body | STREAM).first(1)
    version = plain.client.version
    plain.step()
    plain.client.publish(plain.by_version[version], version=version, rewind=True)
    plain.step()
    assert second.generate(after=begun, **body)[0].resumed_at == []
    with pytest.raises(errors.GenerationAbortedError, match="rewound"):
        second.call(COMPLETIONS, body | STREAM, after=stream)


@pytest.mark.slow
@pytest.mark.parametrize("end", ["kill", "drain"])
def test_requests_outlive_their_engine(plain, end):
    request = {"model": "policy", "messages": HELLO, "max_tokens": 600, "temperature": 0, "logprobs": True}
    request["extra_body"], chats = {"ignore_eos": True}, plain.openai().chat.completions
    expected = chats.create(**request).choices[0]

    def stream():
        choices, tokens = [], 0
        for choice in (each for chunk in chats.create(**request, stream=True) for each in chunk.choices):
            choices.append(choice)
            tokens += len(choice.logprobs.content) if choice.logprobs else 0
            if tokens > 100:  # By now the samples have left some of their tokens with the gateway too.
                started.set()
        return choices

    started = threading.Event()
    with ThreadPoolExecutor(8) as pool:
        samples = pool.submit(plain.client.generate, [[5], [6], [7], [8]], max_tokens=600, ignore_eos=True)
        eventually(lambda: plain.client.pending().active == 4)  # Two on each engine.
        streams = [pool.submit(stream) for _ in range(4)]
        eventually(started.is_set)
        pod = plain.cluster.engines()[0]
        if end == "kill":
            for process in process_of(pod).children(recursive=True):
                process.kill()
        else:
            plain.cluster.kubectl("delete", "pod", pod["metadata"]["name"], "--wait=false")
        for choices in (each.result() for each in streams):
            assert "".join(choice.delta.content or "" for choice in choices) == expected.message.content
            assert sum(len(choice.logprobs.content) for choice in choices if choice.logprobs) == 600
        assert any(sample.resumed_at for (sample,) in samples.result())
        for (sample,) in samples.result():
            assert len(sample.logprobs) == 600
            assert_made_by(sample, plain.by_version, greedy=False)
    plain.wait_until_ready()
