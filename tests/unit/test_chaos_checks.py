"""The chaos benchmark's checks pass what a real decoding gives, and fail on each way of being wrong."""

from dataclasses import replace

import pytest
import torch

from benchmarks.chaos.endings import wrong_endings
from benchmarks.chaos.figures import figures_of, shortfalls
from benchmarks.chaos.journal import Fault, Journal, Publish, Request, Sample
from benchmarks.chaos.model import MARKER, Steps
from benchmarks.chaos.tokens import wrong_tokens

PROMPT = [MARKER, *range(100, 240)]
PUBLISHES = [
    Publish(began=10, ended=11, seconds=300, step=1, version=1, serial=1),
    Publish(began=20, ended=25, seconds=300, step=2, version=2, serial=2),
    Publish(began=30, ended=31, seconds=300, step=3, version=3, error="Killed"),
    Publish(began=40, ended=41, seconds=300, step=4, version=3, rewind=True, error="Killed"),
]
KILLS = [Fault(began=at, ended=at + 5, kind="kill trainer", target="") for at in (30.5, 40.5)]
ONE, TWO, THREE = (1, 1), (2, 2), (3, 3)


@pytest.fixture(scope="module")
def steps(models):
    return Steps(models)


@torch.no_grad()
def decoded(makers, stamps, *, cached=None, moves_at=None):
    """As an engine does it, with a KV cache that outlasts updates."""
    from transformers import DynamicCache

    sample, cache, done = Sample(PROMPT, stamps=[(stamp,) for stamp in stamps]), DynamicCache(), 0
    if cached:
        cached(torch.tensor([PROMPT[: (done := 128)]]), cache=cache)
    for place, model in enumerate(makers):
        if place == moves_at:
            cache, done = DynamicCache(), 0
        tokens = PROMPT + sample.tokens
        best = model(torch.tensor([tokens[done:]]), cache=cache).logits[0, -1].log_softmax(-1).max(-1)
        sample.tokens.append(best.indices.item())
        sample.logprobs.append(best.values.item())
        done = len(tokens)
    return sample


def request(*samples, began=21, ended=22, **facts):
    given = {"kind": "batch", "seconds": 300, "prompts": [PROMPT] * len(samples), "length": 8, "top_k": 1}
    return Request(began=began, ended=ended, samples=list(samples), **given | facts)


def complaints(steps, *requests, faults=()):
    journal = Journal([*KILLS, *faults], PUBLISHES, list(requests))
    return " ".join(said for _, said in (*wrong_endings(journal), *wrong_tokens(journal, steps)))


def test_updates_and_moves_are_no_faults(steps):
    makers, stamps = [steps.model(1)] * 3 + [steps.model(2)] * 5, [ONE] * 3 + [TWO] * 5
    samples = [decoded(makers, stamps, moves_at=place) for place in (None, 2, 5)]
    vague = replace(samples[0], stamps=[(ONE, TWO)] * 8)
    assert complaints(steps, request(*samples, vague)) == ""


def test_one_token_under_the_wrong_version_is_found(steps):
    sample = decoded([steps.model(1)] * 4 + [steps.model(2)] * 4, [ONE] * 3 + [TWO] * 5)
    assert "tokens [3] are not" in complaints(steps, request(sample))


def test_one_tensor_of_another_version_is_found(steps, models):
    for name in ("self_attn.q_proj", "self_attn.o_proj", "mlp.up_proj", "post_attention_layernorm"):
        mixed, name = Steps(models).model(2), f"model.layers.0.{name}.weight"
        mixed.get_parameter(name).data = steps.model(1).get_parameter(name).data
        assert "are not those" in complaints(steps, request(decoded([mixed] * 8, [TWO] * 8)))


def test_old_weights_and_old_caches_are_stale_only_once_a_publish_has_completed(steps):
    old = decoded([steps.model(1)] * 8, [ONE] * 8)
    cached = decoded([steps.model(2)] * 8, [TWO] * 8, cached=steps.model(1))
    assert complaints(steps, request(old, cached)) == ""
    assert "serial 1 came after 2" in complaints(steps, request(old, began=26, ended=27))
    assert "current cache" in complaints(steps, request(cached, began=26, ended=27))


def test_a_serial_names_one_set_of_weights(steps):
    both = [request(decoded([steps.model(step)] * 8, [THREE] * 8), began=42, ended=43) for step in (3, 4)]
    assert [complaints(steps, each) for each in both] == ["", ""]
    assert "are not those" in complaints(steps, *both)


def test_lost_and_repeated_tokens_and_samples_are_found(steps):
    good = decoded([steps.model(1)] * 9, [ONE] * 9)

    def chosen(*places):
        return Sample(
            PROMPT, *([own[p] for p in places] for own in (good.tokens, good.logprobs, good.stamps))
        )

    assert complaints(steps, request(chosen(*range(8)))) == ""
    assert "are not those of" in complaints(steps, request(chosen(0, 1, 2, 4, 5, 6, 7, 8)))
    assert "are not those of" in complaints(steps, request(chosen(0, 1, 2, 2, 3, 4, 5, 6)))
    assert "asked for" in complaints(steps, request(chosen(*range(7))))
    assert "asked for" in complaints(steps, request(*[chosen(*range(8))] * 2, prompts=[PROMPT]))


def test_an_error_needs_its_excuse_and_no_call_may_hang(steps):
    gateway = Fault(began=21, ended=30, kind="kill gateway", target="")
    for error in ("Disconnected", "EngineFailed", "GenerationAborted", "Unavailable", "Untyped"):
        assert "lost" in complaints(steps, request(error=error))
    assert complaints(steps, request(error="Disconnected"), faults=[gateway]) == ""
    assert complaints(steps, request(error="GenerationAborted", ended=41)) == ""
    late = request(error="Unavailable", ended=321)
    assert complaints(steps, late) == ""
    assert "lost" in complaints(steps, late, request(began=50, ended=51))
    assert "deadline" in complaints(steps, request(ended=400))


@pytest.mark.parametrize(
    ("error", "kind", "is_excused"),
    [
        ("EngineFailed", "kill engine", True),
        ("EngineFailed", "cut operator agent", False),
        ("DeadlineExceeded", "freeze gateway", True),
        ("DeadlineExceeded", "kill store", False),
    ],
)
def test_only_faults_that_can_cause_an_error_excuse_it(steps, error, kind, is_excused):
    faults = [Fault(began=21, ended=30, kind=kind, target="")] * 3
    assert (complaints(steps, request(error=error, ended=31, seconds=10), faults=faults) == "") == is_excused


def test_a_run_in_which_nothing_was_served_fails():
    assert "too few stream replies: 0 of 150" in shortfalls(figures_of(Journal(KILLS, PUBLISHES)), 1200)
