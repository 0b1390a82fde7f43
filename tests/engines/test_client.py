"""What the client makes of real engines' replies. Its own logic is in tests/unit/client."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch

from enginefleet import Fleet, PerPrompt, pad, word_lists
from enginefleet.api import errors
from tests.support.cluster import eventually
from tests.support.models import SMOL, TOLERANCE, assert_made_by, nudged

QUESTION = {"role": "user", "content": "What is 6 times 7?"}
RESULT = {"role": "tool", "content": "42"}
GREEDY = {"temperature": 0, "max_tokens": 6}


@cache
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(SMOL)


def rendered(messages, **options):
    return tokenizer().apply_chat_template(messages, return_dict=False, **options)


@torch.no_grad()
def assert_a_trainer_agrees(served, samples):
    """On a padded batch, wherever the mask is 1."""
    batch, model = pad(samples, pad_id=0), served.by_version[served.client.version]
    positions = (batch.attention_mask.cumsum(1) - 1).clamp(min=0)
    logits = model(batch.tokens, attention_mask=batch.attention_mask, position_ids=positions).logits
    own = logits[:, batch.prompt_length - 1 : -1].log_softmax(-1)
    own = own.gather(2, batch.tokens[:, batch.prompt_length :, None]).squeeze(2)
    mask = batch.action_mask.bool()
    assert batch.logprobs[mask].tolist() == pytest.approx(own[mask].tolist(), abs=TOLERANCE)


def test_chats_and_scores_agree_with_a_trainer(served):
    fleet, begun = served.client, [QUESTION, {"role": "assistant", "content": "It is"}]
    opened, continued = fleet.chat([[QUESTION], begun], n=2, max_tokens=5, temperature=0.5, ignore_eos=True)
    assert opened[0].prompt == rendered([QUESTION], add_generation_prompt=True)
    assert continued[0].prompt == rendered(begun, continue_final_message=True)
    scores = fleet.logprobs(opened[0].tokens)
    assert len(scores) == len(opened[0].tokens) - 1
    assert scores[-5:] == pytest.approx(opened[0].logprobs, abs=TOLERANCE)
    with pytest.raises(errors.UnsupportedError, match="temperature"):
        fleet.logprobs(opened[0].tokens, temperature=0.5)

    whole = fleet.to_experience([*begun, RESULT, {"role": "assistant", "content": "42."}])
    said = [token for token, action in zip(whole.reply, whole.action_mask, strict=True) if action]
    assert tokenizer().decode(said) == "It is<|im_end|>42.<|im_end|>"
    assert_a_trainer_agrees(served, [opened, continued, whole])


def test_a_conversation_is_one_sample(served):
    conversation = served.client.conversation([QUESTION], max_tokens=4, ignore_eos=True)
    first = conversation.generate()
    conversation.add(RESULT)
    second = conversation.generate(ignore_eos=False, logit_bias={tokenizer().eos_token_id: 100})
    conversation.add(QUESTION)
    third = conversation.generate()
    sample, opening = conversation.experience(), "<|im_end|>\n<|im_start|>assistant\n"
    assert (
        tokenizer().decode(second.prompt[len(first.tokens) :]) == f"<|im_end|>\n<|im_start|>tool\n42{opening}"
    )
    assert tokenizer().decode(third.prompt[len(second.prompt) :]) == (
        f"<|im_end|>\n<|im_start|>user\n{QUESTION['content']}{opening}"
    )
    assert (sample.prompt, sum(sample.action_mask)) == (first.prompt, 9)
    assert_a_trainer_agrees(served, [sample])


def test_seeded_samples_repeat_and_differ_from_one_another(served):
    once, again = (
        served.client.generate([[5], [5]], n=[17, 3], seed=1, max_tokens=4, temperature=2) for _ in range(2)
    )
    assert len({tuple(sample.tokens) for group in once for sample in group}) == 20
    assert [sample.tokens for sample in once[1]] == [sample.tokens for sample in again[1]]


def test_each_prompt_has_its_own_words(served):
    fleet = served.client
    ((free,),) = fleet.generate([[5]], ignore_eos=True, **GREEDY)
    array = fleet.word_array(PerPrompt([[free.reply[1:3]], []]))
    (stopped,), (other,) = fleet.generate([[5], [5]], stop=word_lists(array), ignore_eos=True, **GREEDY)
    assert (stopped.reply, stopped.finish_reason, other.reply) == (free.reply[:3], "stop", free.reply)
    ((avoiding,),) = fleet.generate([[5]], bad_words=[free.reply[:1]], **GREEDY)
    assert avoiding.reply[0] != free.reply[0]
    assert fleet.word_array(word_lists([" I am"]))[0, 0].tolist() == tokenizer().encode(" I am")


def test_beams_come_whole_for_each_prompt(served):
    groups = served.client.generate([[5], [6, 7]], n=3, beams=3, max_tokens=3)
    assert [len({tuple(beam.reply) for beam in group}) for group in groups] == [3, 3]
    assert_a_trainer_agrees(served, groups)


def test_bad_and_overlong_prompts_cost_only_their_own_samples(served):
    prompts = ["Hi", [10**8], "one two three", [1, 5]]
    groups = served.client.generate(prompts, n=2, add_bos=True, max_prompt_tokens=3, partial=True, **GREEDY)
    good, bad, overlong, with_bos = groups
    assert (good[0].prompt, with_bos[0].prompt, bad) == ([1, *tokenizer().encode("Hi")], [1, 5], [])
    assert [(len(each.tokens), each.finish_reason) for each in overlong] == [(4, "overlong")] * 2
    assert (groups.error.missing, groups.error.status) == ({1: 2}, 400)


def test_a_call_is_counted_under_its_tag_and_can_be_aborted_from_outside(served):
    with Fleet(served.url, token=served.client.token, tag="rank-1") as worker, ThreadPoolExecutor() as pool:
        call = pool.submit(worker.generate, [[5]], n=4, max_tokens=4000, ignore_eos=True, request_id="long")
        eventually(lambda: "rank-1" in served.client.pending().tags)
        served.client.abort("long", "unknown")
        with pytest.raises(errors.GenerationAbortedError):
            call.result()
    eventually(lambda: served.client.pending().active == 0)


def test_training_goes_on_during_a_publish(served):
    fleet = served.client
    version = served.next_version(nudged(served.by_version[fleet.version]))
    model = copy.deepcopy(served.by_version[version])
    pending = fleet.publish(model, version=version, wait=False)
    for parameter in model.parameters():
        parameter.data.zero_()
    ((sample,),) = fleet.generate([[5]], max_staleness=0, **GREEDY)
    assert set(sample.versions) == {pending.result().version} == {version}
    assert_made_by(sample, served.by_version)

    fleet.publish(model, version=version, wait=False)
    with pytest.raises(errors.VersionConflictError):
        served.step()
    with pytest.raises(errors.VersionConflictError):
        fleet.generate([[5]], version=version - 1)
