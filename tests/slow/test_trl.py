"""TRL's own GRPOTrainer on real engines."""

import json
import os
import subprocess
import sys
from statistics import mean

import pytest
import torch

from enginefleet.api.errors import TrainerFencedError
from tests.support import grpo
from tests.support.grpo import GAP, logged, make_trainer
from tests.support.models import TOLERANCE, assert_made_by, nudged
from tests.support.serving import ENGINES, Served

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return grpo.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module", params=ENGINES)
def served(request, home, models, folder):
    with Served.start(home, models, request.param, source=f"file://{folder}") as served:
        yield served


@pytest.fixture
def fleet(served):
    with served.connect() as fleet:
        yield fleet


def assert_serves(fleet, model, version):
    ((sample,),) = fleet.generate([[7, 8]], max_tokens=8, ignore_eos=True)
    assert sample.versions == [version] * 8
    assert_made_by(sample, {version: model}, greedy=False)


def assert_matched(trainer, steps, name=GAP):
    gaps = logged(trainer, name)
    assert len(gaps) == steps
    assert max(gaps) < TOLERANCE


def test_conversations_with_tools_and_evaluation(fleet, folder, tmp_path):
    trainer = make_trainer(
        folder,
        tmp_path,
        fleet,
        chat=True,
        options={"tools": [grpo.hint]},
        chat_template_kwargs={"shout": True},
        max_completion_length=16,
        eval_strategy="steps",
        eval_steps=1,
        num_generations_eval=4,
    )
    assert trainer.evaluate()[f"eval_{GAP}"] < TOLERANCE
    trainer.train()
    assert_matched(trainer, 2)
    assert_matched(trainer, 2, f"eval_{GAP}")
    assert min(logged(trainer, "tools/call_frequency")) > 0
    assert max(logged(trainer, "frac_reward_zero_std")) < 1  # A group's samples differ.


def test_the_sampling_settings_reach_the_engines(fleet, folder, tmp_path):
    trainer = make_trainer(folder, tmp_path, fleet, top_k=1)
    trainer.train()
    assert logged(trainer, "frac_reward_zero_std") == [1, 1]
    assert_matched(trainer, 2)


def test_lora_at_another_temperature(fleet, folder, tmp_path):
    import peft

    trainer = make_trainer(
        folder,
        tmp_path,
        fleet,
        options={"peft_config": peft.LoraConfig(target_modules="all-linear")},
        learning_rate=1e-2,
        beta=0.01,
        temperature=0.7,
        vllm_importance_sampling_correction=False,
    )
    trainer.train()
    assert_matched(trainer, 2, "fleet/logprob_gap")
    assert_serves(fleet, trainer.model, 2)
    with trainer.model.disable_adapter(), pytest.raises(AssertionError):
        assert_serves(fleet, trainer.model, 2)


def test_a_resumed_run_rewinds_the_fleet_and_the_first_is_fenced(served, fleet, folder, tmp_path):
    first = make_trainer(folder, tmp_path, fleet, max_steps=4, save_strategy="steps", save_steps=1)
    first.train()
    with served.connect() as other:
        resumed = make_trainer(folder, tmp_path, other, max_steps=3)
        resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
        assert_matched(resumed, 3)
        assert_serves(other, resumed.model, 3)
        with pytest.raises(TrainerFencedError, match="something else has changed"):
            first.evaluate()


def test_the_best_checkpoint_is_served_in_the_end(fleet, folder, tmp_path):
    every_step = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    # The count of tokens only rises, so the first checkpoint is the best.
    best = {"load_best_model_at_end": True, "metric_for_best_model": "num_tokens", "greater_is_better": False}
    trainer = make_trainer(folder, tmp_path, fleet, **every_step, **best)
    trainer.train()
    assert_serves(fleet, trainer.model, 1)


def test_the_logged_gaps_show_weights_that_the_fleet_lacks(fleet, folder, tmp_path):
    trainer = make_trainer(folder, tmp_path, fleet)
    trainer.evaluate()
    torch.manual_seed(0)
    trainer.model.lm_head.load_state_dict(nudged(trainer.model.lm_head, 0.5).state_dict())
    metrics = trainer.evaluate()
    assert min(metrics[f"eval_{GAP}"], metrics["eval_fleet/logprob_gap"]) > 10 * TOLERANCE


def test_two_processes(served, folder, tmp_path):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "tests.support.grpo_ranks"]
    subprocess.run(
        [sys.executable, *launch, folder, tmp_path, served.url, served.cluster.token("admin")],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        check=True,
        timeout=600,
    )
    first, second = (json.loads((tmp_path / f"rank-{rank}-of-2.json").read_text()) for rank in "01")
    assert first == second
    assert [(run["version"], run["sharded"]) for run in first.values()] == [(3, False), (3, True), (3, True)]
    for run in first.values():
        assert len(run["gaps"]) == 6
        assert max(run["gaps"]) < TOLERANCE


def test_the_reward_rises_while_an_engine_is_killed(served, fleet, folder, tmp_path):
    """Last, so that no test waits for the engine to start again."""
    trainer = grpo.train_through_a_kill(folder, tmp_path, served.cluster, fleet)
    rewards = logged(trainer, "reward")
    assert mean(rewards[:5]) < 0.25
    assert mean(rewards[-5:]) > max(0.6, mean(rewards[: grpo.KILLED_AT][-5:]) + 0.2)
    assert_matched(trainer, grpo.STEPS)
    assert_matched(trainer, grpo.STEPS, "fleet/logprob_gap")
    assert_serves(fleet, trainer.model, grpo.STEPS)
