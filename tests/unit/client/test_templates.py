import json

import numpy as np
import pytest

from enginefleet import Chat, Experience, Fleet, PerPrompt, word_lists
from enginefleet.api import errors
from enginefleet.api.generation import ENCODE_PATH, SCORE_PATH
from enginefleet.client.templates import bridge
from tests.unit.client.scripted import URL
from tests.unit.client.templated import Templated, actions, ids, text_of


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


NUMBER = {"type": "object", "properties": {"x": {"type": "integer", "description": "Any"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds", "parameters": NUMBER}}]
CALLS = [{"id": "call12345", "type": "function", "function": {"name": "add", "arguments": {"x": 1}}}]
RESULT = {"role": "tool", "content": "42", "tool_call_id": "call12345", "name": "add"}
CHAT = [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]
TOOL_USE = [user("Q1"), assistant("", tool_calls=CALLS), RESULT, assistant("A2")]
REASONED = [each | {"reasoning_content": "Hm"} if each["role"] == "assistant" else each for each in CHAT]
QWEN_CALL = '<tool_call>\n{"name": "add", "arguments": {"x": 1}}\n</tool_call><|im_end|>'
NO_THOUGHT = "<think>\n\n</think>\n\n"


@pytest.mark.parametrize(
    ("template", "messages", "options", "spans"),
    [
        ("qwen2_5", TOOL_USE, {"tools": TOOLS}, [QWEN_CALL, "A2<|im_end|>"]),
        ("qwen2_5", [*CHAT, user("Q3")], {}, ["A1<|im_end|>", "A2<|im_end|>"]),
        (
            "llama3_1",
            TOOL_USE,
            {"tools": TOOLS},
            ['{"name": "add", "parameters": {"x": 1}}<|eot_id|>', "A2<|eot_id|>"],
        ),
        ("mistral_nemo", CHAT, {}, ["A1</s>", "A2</s>"]),
        ("qwen3", TOOL_USE, {"tools": TOOLS}, [QWEN_CALL, f"{NO_THOUGHT}A2<|im_end|>"]),
        ("qwen3", CHAT, {"template_options": {"enable_thinking": False}}, ["A1<|im_end|>", "A2<|im_end|>"]),
        ("qwen3_5_nothink", CHAT, {}, ["A1<|im_end|>", "A2<|im_end|>"]),
        ("qwen3", REASONED, {"turns": "last"}, ["<think>\nHm\n</think>\n\nA2<|im_end|>"]),
        ("qwen3_5_think", REASONED, {"turns": "last"}, ["Hm\n</think>\n\nA2<|im_end|>"]),
    ],
)
async def test_the_mask_covers_what_the_assistant_would_have_sampled(template, messages, options, spans):
    sample = await Templated(template).client().to_experience(messages, **options)
    assert actions(sample) == spans
    assert sample.action_mask[0] == sample.action_mask[-1] == 1
    assert sample.logprobs == [-token for token in sample.reply]
    assert sample.versions == [7] * len(sample.action_mask) == [7] * len(sample.reply)


async def test_a_turn_that_the_next_roles_token_ends_includes_it():
    sample = await Templated("glm4moe").client().to_experience(TOOL_USE, tools=TOOLS)
    assert actions(sample)[0].endswith("</tool_call><|observation|>")


COUNTING = "{{ messages | length }}{% for m in messages %}{{ m.content }}</s>{% endfor %}"
FORGETFUL = (
    "{% for m in messages %}{{ m.content if loop.last or m.role == 'user' else '...' }}</s>{% endfor %}"
)


@pytest.mark.parametrize(
    ("template", "messages", "kind", "cause"),
    [
        ("qwen2_5", CHAT[:1], errors.InvalidRequestError, "no assistant message"),
        ("qwen2_5", CHAT[1:], errors.InvalidRequestError, "begins with an assistant"),
        ("qwen3", REASONED, errors.TemplateError, 'message 1.*turns="last"'),
        ("qwen3_5_think", CHAT, errors.TemplateError, "opens the reasoning"),
        (COUNTING, CHAT, errors.TemplateError, "message 1"),
        (FORGETFUL, CHAT, errors.TemplateError, "rewrites"),
    ],
)
async def test_a_mask_that_cannot_be_exact_is_an_error(template, messages, kind, cause):
    with pytest.raises(kind, match=cause):
        await Templated(template).client().to_experience(messages)


async def test_a_conversation_over_the_limits_is_marked():
    whole = await Templated("smollm2").client().to_experience(CHAT)
    cut = await Templated("smollm2", context_length=len(whole.tokens)).client().to_experience(CHAT)
    assert (cut.tokens, cut.action_mask) == (whole.tokens[:-1], whole.action_mask[:-1])
    assert (whole.finish_reason, cut.finish_reason) == ("stop", "length")
    fleet = (gateway := Templated("smollm2")).client()
    assert await fleet.to_experience(CHAT, max_prompt_tokens=whole.prompt_length) == whole
    over = await fleet.to_experience(CHAT, max_prompt_tokens=8)
    assert (over.tokens, over.action_mask, over.finish_reason) == (whole.tokens[:9], [0], "overlong")
    assert [call.url.removeprefix(URL) for call in gateway.calls] == [ENCODE_PATH, SCORE_PATH, ENCODE_PATH]


async def test_logprobs_are_raw_unless_the_call_gives_a_temperature():
    fleet = (gateway := Templated("smollm2")).client(defaults={"temperature": 0.7, "adapter": "x"})
    assert await fleet.logprobs(np.array([5, 6, 7])) == [-6, -7]
    assert await fleet.logprobs([[5, 6], np.array([7, 8])], temperature=0.5) == [[-6], [-8]]
    assert [(body.get("temperature"), body["adapter"]) for body in gateway.bodies[:2]] == [
        (None, "x"),
        (0.5, "x"),
    ]
    with pytest.raises(errors.InvalidRequestError, match="at least 2"):
        await fleet.logprobs([5])


async def test_chat_opens_a_turn_or_continues_the_assistants():
    fleet = Templated("qwen2_5", "a", "b", "c").client()
    (opened,), (continued,) = await fleet.chat([CHAT[:1], CHAT[:2]], tools=TOOLS)
    assert text_of(opened.prompt).endswith("<|im_start|>assistant\n")
    assert continued.prompt == opened.prompt + ids("A1")
    assert "Adds" in text_of(opened.prompt)
    assert (await fleet.chat(CHAT[:1], tools=TOOLS))[0][0].prompt == opened.prompt


@pytest.mark.parametrize(
    "template", ["qwen2_5", "qwen3_coder", "llama3_1", "mistral_nemo", "gemma4", "smollm2"]
)
async def test_a_conversation_has_the_tokens_that_its_template_would_give(template):
    messages = [*TOOL_USE, user("Q3"), assistant("A3")]
    expected = await Templated(template).client().to_experience(messages)
    conversation = Templated(template, *actions(expected)).client().conversation(messages[:1])
    for message in (RESULT, user("Q3")):
        await conversation.generate()
        conversation.add(message)
    await conversation.generate()
    sample = conversation.experience()
    assert (text_of(sample.tokens), actions(sample)) == (text_of(expected.tokens), actions(expected))


def test_sampled_tokens_are_never_rendered_again():
    """The template would drop this reasoning, and the tokenizer would join these letters."""
    first = [*ids("<think>\nSecret\n</think>\n\n"), *ids("t"), *ids("h"), *ids("e"), *ids("<|im_end|>")]
    gateway = Templated("qwen3", first, "Done<|im_end|>")
    with Fleet(URL, token="t", transport=gateway) as fleet:
        conversation = fleet.conversation([user("Q1")], seed=1)
        one = conversation.generate()
        conversation.add(RESULT, RESULT)
        two = conversation.generate()
    sample, gap = conversation.experience(), two.prompt_length - len(one.tokens)
    assert (sample.prompt, sample.tokens, sample.reply[: len(first)]) == (one.prompt, two.tokens, first)
    assert text_of(sample.tokens).count("<tool_response>\n42") == 2
    assert sample.logprobs == one.logprobs + [0] * gap + two.logprobs
    assert sample.action_mask == [1] * len(first) + [0] * gap + [1] * len(two.reply)
    assert sample.versions == [1] * len(first) + [2] * (gap + len(two.reply))
    assert "Q1" not in json.dumps(gateway.bodies[1:])
    assert gateway.bodies[0]["seed"] != gateway.bodies[-1]["seed"]


async def test_a_turn_that_was_cut_off_can_go_on_or_be_closed():
    gateway = Templated("smollm2", "one two three", " more<search>", "ok", "bye<|im_end|>")
    conversation = gateway.client().conversation([user("Q1")])
    assert (await conversation.generate(max_tokens=2)).finish_reason == "length"
    await conversation.generate(stop=["<search>"])
    conversation.extend("found")
    conversation.extend(ids("!"))
    await conversation.generate()
    conversation.add(user("Q2"))
    await conversation.generate()
    sample = conversation.experience()
    assert text_of(sample.reply) == (
        "one two more<search>found!ok<|im_end|>\n"
        "<|im_start|>user\nQ2<|im_end|>\n<|im_start|>assistant\nbye<|im_end|>"
    )
    assert actions(sample) == ["one two more<search>", "ok", "bye<|im_end|>"]
    with pytest.raises(errors.InvalidRequestError, match="add a message first"):
        await conversation.generate()


async def test_a_turn_that_fails_can_be_taken_again():
    conversation = (
        Templated("smollm2", "a", errors.EngineFailedError("died"), "b").client().conversation(CHAT[:1])
    )
    await conversation.generate()
    conversation.add(user("Q2"))
    with pytest.raises(errors.EngineFailedError):
        await conversation.generate()
    assert text_of((await conversation.generate()).tokens).count("Q2") == 1


async def test_a_fallback_must_go_on_from_the_conversations_tokens():
    gateway = Templated("smollm2", "a", errors.EngineFailedError("died"))
    conversation = gateway.client(fallback=lambda _: [Experience.of([5], [6])]).conversation(CHAT[:1])
    first = await conversation.generate()
    with pytest.raises(errors.BadReplyError, match="does not go on"):
        await conversation.generate()
    assert conversation.experience() == first


async def test_a_conversation_ends_where_the_context_does():
    conversation = Templated("smollm2", "a", "b " * 99, context_length=80).client().conversation(CHAT[:1])
    await conversation.generate(max_tokens=5)
    conversation.add(user("Q2"))
    full = await conversation.generate()
    assert (len(full.tokens), full.finish_reason) == (80, "length")
    conversation.add(user("Q3"))
    assert (await conversation.generate()).finish_reason == "overlong"
    assert conversation.experience().tokens == full.tokens


async def test_a_template_that_takes_arguments_as_text_gets_them_so():
    end = "<\uff5cend\u2581of\u2581sentence\uff5c>"
    conversation = Templated("deepseekv3_v4", f"call{end}", "b", eos=[end]).client().conversation(CHAT[:1])
    await conversation.generate()
    conversation.add(RESULT)
    await conversation.generate()
    text = text_of(conversation.experience().reply)
    assert (text.count(end), text.count("42")) == (1, 1)


async def test_a_result_that_the_template_would_drop_is_an_error():
    conversation = Templated("phi4", "a<|im_end|>").client().conversation(CHAT[:1])
    await conversation.generate()
    conversation.add(RESULT, user("Q2"))
    with pytest.raises(errors.TemplateError, match="role is tool"):
        await conversation.generate()


async def test_large_batches_are_encoded_in_parts():
    gateway, prompts = Templated("smollm2"), [*map(str, range(1030)), Chat(messages=CHAT[:1])]
    assert await gateway.client().encode(prompts) == list(map(gateway.encode, prompts))
    assert len(gateway.calls) == 2


async def test_word_lists_go_to_nemos_array_and_back():
    (a,), (b,), (c,), (d,) = map(ids, ("a", " b", "c", "d"))
    fleet = Templated("smollm2").client()
    array = await fleet.word_array(word_lists([["a b,c"], b"d"]))
    assert (array.dtype, array.tolist()) == (np.int32, [[[a, b, c], [2, 3, -1]], [[d, 0, 0], [1, -1, -1]]])
    assert word_lists(array).values == [[[a, b], [c]], [[d]]]
    assert (await fleet.word_array(word_lists(array))).tolist() == array.tolist()
    assert word_lists(await fleet.word_array(PerPrompt([[], ["\nx"]]))).values == [[], [ids("\nx")]]


def test_word_lists_are_read_as_csv():
    rows = ['"a, b", c,,', ["a", "b,c"], b"\xef\xbb\xbfa,b\r\n", '"\n"', ""]
    assert word_lists(rows).values == [["a, b", " c"], ["a", "b", "c"], ["a", "b"], ["\n"], []]
    assert word_lists(["a \n  \nb\n", 'a\n"\n \n"\n" "', " "]).values == [
        ["a ", "b"],
        ["a", "\n \n", " "],
        [" "],
    ]
    for wrong in (
        "a,b",
        ['"a'],
        [b"\xff"],
        np.array([[[1, 2], [2, 1]]]),
        np.array([[[1], [2]]]),
        np.array([[1, 2]]),
    ):
        with pytest.raises(errors.InvalidRequestError, match="word lists"):
            word_lists(wrong)


def test_a_message_that_the_template_moves_before_the_answer_is_an_error():
    messages, eos = [{"role": "system", "content": "S"}, user("U")], [0]
    changed_system, changed_user = [8, 1, 0, 5], [7, 1, 0, 6]
    with pytest.raises(errors.TemplateError, match="role is system"):
        bridge([changed_system, changed_user, [7, 1, 0, 5], [7, 2, 0, 5]], messages, eos, 0)


async def test_a_conversation_refuses_what_it_would_have_to_ignore():
    fleet = Templated("smollm2", "a<|im_end|>").client()
    with pytest.raises(errors.InvalidRequestError, match="neither n"):
        fleet.conversation(CHAT[:1], n=8)
    conversation = fleet.conversation(CHAT[:1])
    await conversation.generate()
    conversation.extend("more")
    with pytest.raises(errors.InvalidRequestError, match="ended its turn"):
        await conversation.generate()


def test_a_callback_that_calls_its_own_fleet_gets_an_error():
    with (
        Fleet(URL, token="t", transport=Templated("smollm2", "a")) as fleet,
        pytest.raises(RuntimeError, match="callback"),
    ):
        fleet.generate([[5]], progress=lambda *_: fleet.encode(["a"]))


class Seeing(Templated):
    """Makes three places of each placeholder, as an engine does."""

    def _answer(self, request):
        (place,) = ids("<|image_pad|>")
        assert request.prompt.count(place) == len(request.images)
        prompt = [token for each in request.prompt for token in [each] * (3 if each == place else 1)]
        return super()._answer(request.replace(prompt=prompt))


async def test_a_conversation_sends_each_image_again_with_one_placeholder():
    gateway = Seeing("smollm2", "a", errors.EngineFailedError("died"), "b", "c " * 99, context_length=90)
    conversation = gateway.client().conversation([user("<|image_pad|>")], images=["data:,1"], max_tokens=60)
    await conversation.generate()
    conversation.add(user("<|image_pad|>"))
    with pytest.raises(errors.EngineFailedError):
        await conversation.generate(images=["data:,2"])
    await conversation.generate(images=["data:,2"])
    last = await conversation.generate()
    assert gateway.bodies[-1]["images"] == ["data:,1", "data:,2"]
    assert text_of(conversation.experience().tokens).count("<|image_pad|>") == 6
    assert (len(last.tokens), last.finish_reason) == (90, "length")
