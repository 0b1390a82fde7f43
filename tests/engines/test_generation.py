"""Each option means the same on both engines, as transformers says, or is refused by name."""

import json
import re
from contextlib import suppress

import openai
import pytest
import torch

from enginefleet.api import errors
from enginefleet.api.generation import ENCODE_PATH, GENERATE_PATH, SCORE_PATH
from tests.support.calls import Agent
from tests.support.models import PROMPT, TOLERANCE, assert_made_by, logprobs_of
from tests.support.stock import http

GREEDY = {"temperature": 0, "max_tokens": 12}
PIXEL = "data:image/png;base64,AAAA"


@pytest.fixture
def agent(plain):
    before = plain.processes()
    yield Agent(plain)
    assert plain.processes() == before


@pytest.fixture
def model(plain):
    return plain.by_version[plain.client.version]


def by_transformers(model, prompt, max_tokens=12, **options):
    made = model.generate(torch.tensor([prompt]), max_new_tokens=max_tokens, do_sample=False, **options)
    return [row[len(prompt) :] for row in made.tolist()]


def test_logprobs_are_the_models_own_whatever_shapes_the_choice(plain, agent, model):
    shapes = {"temperature": 0.6, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "min_tokens": 4, "max_tokens": 6}
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 1, "frequency_penalty": 0.5}
    for options in (shapes, shapes | penalties, {"logit_bias": {7: 100}, "max_tokens": 3}):
        for sample in agent.generate([5, 6], n=2, top_logprobs=3, **options):
            assert_made_by(sample, plain.by_version, greedy=False)
            best = logprobs_of(model, sample.tokens)[1:-1].topk(3)
            for top, values, ids in zip(sample.top_logprobs, best.values, best.indices, strict=True):
                assert top == pytest.approx(
                    dict(zip(ids.tolist(), values.tolist(), strict=True)), abs=TOLERANCE
                )
    assert sample.reply == [7] * 3


def test_top_p_counts_what_top_k_leaves(agent, model):
    best = logprobs_of(model, [5])[0].topk(2).indices.tolist()

    def seen(**options):
        return {sample.reply[0] for sample in agent.generate([5], n=12, max_tokens=1, seed=0, **options)}

    assert (seen(top_k=2), seen(top_k=2, top_p=0.5), seen(min_p=1)) == ({*best}, {best[0]}, {best[0]})


def test_the_repetition_penalty_counts_the_prompt(agent, model):
    prompt = [*logprobs_of(model, [5] * 30)[-1].topk(3).indices.tolist(), *[5] * 30]
    (expected,) = by_transformers(model, prompt, repetition_penalty=0.3)
    assert expected[0] in prompt
    assert agent.generate(prompt, repetition_penalty=0.3, **GREEDY)[0].reply == expected


def test_a_seed_repeats_and_its_samples_differ(plain, agent):
    def replies(agent, **options):
        return [sample.reply for sample in agent.generate([5], max_tokens=5, **options)]

    three = replies(agent, n=3, seed=40)
    assert len(set(map(tuple, three))) == 3
    assert replies(Agent(plain, 1), n=2, seed=41) == three[1:]
    first, second = replies(agent, n=2, temperature=0)
    assert first == second


def test_what_ends_a_sample_is_in_its_tokens_and_not_in_its_text(agent, tokenizer):
    (free,) = agent.generate([5], temperature=0, max_tokens=40)
    reply, text = free.reply, tokenizer.decode(free.reply[:19])
    word = text[-1] + tokenizer.decode(reply[19:21])[:-1]  # Across tokens, and across chunks.

    def ended(**options):
        (sample,) = agent.generate([5], temperature=0, max_tokens=40, **options)
        assert sample.reply == reply[: len(sample.logprobs)]
        return len(sample.reply), sample.text, sample.finish_reason

    assert ended(stop=[word, *(f"never {n}" for n in range(40))]) == (21, text[:-1], "stop")
    assert ended(stop=[reply[16:19]]) == (19, tokenizer.decode(reply[:16]), "stop")
    assert ended(stop_token_ids=[reply[2]], ignore_eos=True) == (3, tokenizer.decode(reply[:2]), "stop")
    assert ended(stop=[word], min_tokens=21) == (40, free.text, "length")


def test_the_models_own_end_waits_for_min_tokens(agent):
    def ended(**options):
        (sample,) = agent.generate([5], logit_bias={2: 100}, **GREEDY | options)
        return len(sample.reply), sample.reply[-1], sample.finish_reason

    assert [ended(), ended(min_tokens=3), ended(ignore_eos=True)] == [
        (1, 2, "stop"),
        (4, 2, "stop"),
        (12, 2, "length"),
    ]


def test_bad_words_and_allowed_tokens(agent, model, tokenizer):
    (free,) = by_transformers(model, [5])
    runs = [free[1:4], [free[8]]]
    (expected,) = by_transformers(model, [5], bad_words_ids=runs)
    assert (expected[:3], expected == free) == (free[:3], False)
    assert agent.generate([5], bad_words=runs, **GREEDY)[0].reply == expected
    (cat,) = tokenizer.encode(" cat")
    assert agent.generate([5], allowed_token_ids=[cat, 9], bad_words=["cat"], **GREEDY)[0].reply == [9] * 12


def test_guided_replies_match(plain, agent):
    (sample,) = agent.generate([5], regex=r"[0-9]{3}-[ab]")
    assert (bool(re.fullmatch(r"[0-9]{3}-[ab]", sample.text)), sample.finish_reason) == (True, "stop")
    assert_made_by(sample, plain.by_version, greedy=False)
    assert json.loads(agent.generate([5], json_schema={"enum": ["yes", "no"]})[0].text) in ("yes", "no")
    with pytest.raises(errors.InvalidRequestError):
        agent.generate([5], regex="(")


def test_beams_are_transformers_own_and_each_is_whole(plain, agent, model):
    beams = agent.generate([5, 6], beams=3, n=2, max_tokens=4)
    assert [each.reply for each in beams] == by_transformers(
        model, [5, 6], 4, num_beams=3, num_return_sequences=2
    )
    first = logprobs_of(model, [5, 6])[-1].argmax().item()
    uneven = agent.generate([5, 6], beams=3, n=3, max_tokens=2, stop_token_ids=[first])
    assert sorted((len(each.reply), each.finish_reason) for each in uneven) == [
        (1, "stop"),
        *[(2, "length")] * 2,
    ]
    for each in (*beams, *uneven):
        assert_made_by(each, plain.by_version, greedy=False)


def test_a_prompt_has_the_bos_that_is_asked_for(agent):
    def prompt(given, **options):
        return agent.generate(given, max_tokens=1, **options)[0].prompt

    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    assert [prompt([1, 1, 5]), prompt([1, 1, 5], add_bos=True), prompt([5], add_bos=True)] == [
        [1, 1, 5],
        [1, 5],
        [1, 5],
    ]
    assert prompt([1, 5], add_bos=False) == [5]
    assert prompt(chat, add_bos=True) == prompt(chat)


def test_lengths_reach_the_limit_and_no_further(agent):
    assert agent.ask(GENERATE_PATH, prompt=[5] * 12, n=2, max_prompt_tokens=8) == {
        "prompt": [5] * 12,
        "samples": [],
    }
    (sample,) = agent.generate([5] * 4088, max_tokens=None, ignore_eos=True)
    assert (len(sample.tokens), sample.finish_reason) == (4096, "length")


def test_scores_are_one_fewer_than_tokens_whatever_is_cached(plain, agent, model):
    agent.generate(PROMPT, max_tokens=1)
    for tokens in (PROMPT, PROMPT, [5, 6]):
        reply = agent.ask(SCORE_PATH, tokens=tokens)
        expected = logprobs_of(model, tokens)[range(len(tokens) - 1), tokens[1:]].tolist()
        assert reply["logprobs"] == pytest.approx(expected, abs=TOLERANCE)
        assert reply["version"] == plain.client.version
    with pytest.raises(errors.UnsupportedError, match="temperature"):
        agent.ask(SCORE_PATH, tokens=[5, 6], temperature=0.5)
    with pytest.raises(errors.InvalidRequestError, match="from 0 to 49151"):
        agent.ask(SCORE_PATH, tokens=[5, 49152])


def test_encoding_gives_transformers_ids(agent, tokenizer):
    messages = [{"role": "user", "content": "Grüß dich"}, {"role": "assistant", "content": "Hal"}]
    endings = {
        "prompt": {"add_generation_prompt": True},
        "continue": {"continue_final_message": True},
        "closed": {},
    }
    reply = agent.ask(
        ENCODE_PATH, prompts=["a b", *({"messages": messages, "ending": end} for end in endings)]
    )
    chats = [tokenizer.apply_chat_template(messages, return_dict=False, **each) for each in endings.values()]
    assert reply == {"tokens": [tokenizer.encode("a b"), *chats], "bos": 1, "eos": [2], "contextLength": 4096}


def test_what_cannot_be_done_is_refused_by_name(agent):
    for kind, cause, options in [
        (errors.UnsupportedError, "logits", {"logits": "reply"}),
        (errors.UnsupportedError, "routed_experts", {"routed_experts": True}),
        (errors.UnsupportedError, "encoder_prompt", {"encoder_prompt": "a"}),
        (errors.UnsupportedError, "images", {"images": [PIXEL]}),
        (errors.UnsupportedError, "top_k with beams", {"beams": 2, "top_k": 3}),
        (errors.UnsupportedError, "min_tokens with regex", {"regex": "a", "min_tokens": 3}),
        (errors.InvalidRequestError, "data:", {"images": ["file:///a.png"]}),
        (errors.InvalidRequestError, "leave none", {"allowed_token_ids": [2], "min_tokens": 1}),
        (errors.InvalidRequestError, "min_tokens 9", {"min_tokens": 9, "max_tokens": 8}),
        (errors.TooLargeError, "8388608", {"n": 1024, "max_tokens": 4000, "top_logprobs": 2}),
        (errors.TooLargeError, "bad_words", {"bad_words": [[n] * 1000 for n in range(5)]}),
        (errors.NotFoundError, "no adapter 'x'", {"adapter": "x"}),
        *(
            (errors.InvalidRequestError, "from 0 to 49151", {name: ids})
            for name, ids in {
                "logit_bias": {49152: 1},
                "allowed_token_ids": [49152],
                "stop_token_ids": [49152],
                "stop": [[49152]],
                "bad_words": [[5, 49152]],
            }.items()
        ),
    ]:
        with pytest.raises(kind, match=cause):
            agent.generate([5], **options)


def test_extreme_options_harm_no_engine(plain, agent):
    many = list(range(1025))
    for options in [
        {"top_k": 2**40, "top_p": 1e-30},
        {"temperature": 1e-5, "seed": 2**62 - 1, "n": 2},
        {"temperature": 100, "min_tokens": 2},
        {"temperature": 1e-5, "repetition_penalty": 0.01},
        {"logit_bias": dict.fromkeys(many, 1)},
        {"allowed_token_ids": many, "top_logprobs": 128},
        {"stop_token_ids": many, "min_tokens": 1},
        {"json_schema": {}},
        {"json_schema": {"not": {}}},
    ]:
        with suppress(errors.UnsupportedError, errors.InvalidRequestError):
            assert agent.generate([5, 5], max_tokens=2, **options)
    for extra in [
        {"logit_bias": dict.fromkeys(many, 1)},
        {"stop_token_ids": many, "min_tokens": 1},
        {"allowed_token_ids": [2], "min_tokens": 2},
        {"regex": "a", "structured_outputs": None, "min_tokens": 3},
        {"structured_outputs": {"regex": "a"}, "min_tokens": 3},
        {"repetition_penalty": 1e-300},
        {"repetition_penalty": "1e-300"},
        {"bad_words": ["a b"], "top_k": 3, "min_p": 0.1},
    ]:
        with suppress(openai.BadRequestError):
            assert plain.openai().completions.create(
                model="policy", prompt="a", max_tokens=4, extra_body=extra
            )
    native = {"token_ids": [5], "sampling_params": {"allowed_token_ids": many, "max_tokens": 1}}
    assert http("POST", f"{plain.url}/inference/v1/generate", plain.client.token, native)[0] in (400, 404)
    assert agent.generate([5], max_tokens=1)
