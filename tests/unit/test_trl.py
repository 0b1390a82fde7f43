"""What a real GRPOTrainer asks of a fleet. tests/slow/test_trl.py has real engines answer."""

import types

import pytest
import torch
from safetensors.torch import load_file

from enginefleet import Experience
from enginefleet.api.errors import InvalidRequestError, UnsupportedError
from tests.support import grpo


class Recorder:
    """Every sample is one digit and the end."""

    def __init__(self):
        self.versions, self.prompts = [], []

    def publish(self, model, *, version, convert, **_):
        self.versions.append(version)
        self.tensors = dict(pair for each in model.state_dict().items() for pair in convert(*each))
        return types.SimpleNamespace(serial=-1)

    def generate(self, prompts, **sampling):
        self.prompts += prompts
        self.sampling = sampling
        return [[Experience.of(prompt, [7, 1], logprobs=[-2, -2])] for prompt in prompts]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return grpo.save_model(tmp_path_factory.mktemp("model"))


def test_a_step_is_published_when_it_is_sampled_from_and_at_the_end(folder, tmp_path):
    fleet = Recorder()
    settings = {"max_steps": 3, "num_iterations": 2, "chat_template_kwargs": {"shout": True}}
    trainer = grpo.make_trainer(folder, tmp_path, fleet, chat=True, **settings)
    trainer.train()
    assert fleet.versions == [0, 2, 3]
    assert trainer.processing_class.decode(fleet.prompts[0]) == "<shout><user>0<end><assistant>"
    assert len(fleet.prompts) == 2 * 32
    assert len(grpo.logged(trainer, "fleet/logprob_gap")) == 2
    assert min(grpo.logged(trainer, grpo.GAP)) > 0


def test_sampling_settings_are_passed_on(folder, tmp_path):
    fleet = Recorder()
    same = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "repetition_penalty": 1.1}
    extra = {"min_new_tokens": 2, "stop_strings": "12", "logit_bias": {"3": -5}}
    settings = {"vllm_importance_sampling_correction": False, "vllm_structured_outputs_regex": "1+"}
    grpo.make_trainer(folder, tmp_path, fleet, generation_kwargs=extra, **same, **settings).evaluate()
    renamed = {"max_tokens": 4, "min_tokens": 2, "stop": ["12"], "regex": "1+", "stop_token_ids": [1]}
    assert (same | renamed | {"logit_bias": {3: -5}}).items() <= fleet.sampling.items()
    assert (fleet.sampling["seed"], fleet.sampling["share_samples"]) == (None, False)


def test_tensors_get_the_names_that_transformers_saves_them_under(tmp_path):
    fleet, folder = Recorder(), grpo.save_model(tmp_path, "Mixtral", num_local_experts=2)
    trainer = grpo.make_trainer(folder, tmp_path, fleet)
    trainer.evaluate()
    assert fleet.tensors.keys() != trainer.model.state_dict().keys()
    torch.testing.assert_close(fleet.tensors, load_file(folder / "model.safetensors"), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"temperature": 0.7}, "temperature=0.7 needs vllm_importance_sampling_correction=False"),
        (
            {
                "temperature": 0.7,
                "vllm_importance_sampling_correction": False,
                "off_policy_mask_threshold": 1,
            },
            "needs off_policy_mask_threshold=None",
        ),
        ({"loss_type": "vespo"}, "token_truncate"),
        ({"generation_kwargs": {"seed": 1}}, "'seed'.*same random numbers"),
        ({"generation_kwargs": {"temperature": 0.5}}, "set GRPOConfig.temperature"),
        ({"generation_kwargs": {"typical_p": 0.5}}, "'typical_p'.*it takes allowed_token_ids"),
        ({"top_p": 1.5}, "top_?[pP]"),
    ],
)
def test_what_a_fleet_cannot_do_is_refused_by_name(folder, tmp_path, settings, complaint):
    with pytest.raises(InvalidRequestError, match=complaint):
        grpo.make_trainer(folder, tmp_path, Recorder(), **settings)


def test_only_a_grpo_trainer_takes_a_fleet_and_only_one(folder, tmp_path):
    from enginefleet.integrations.trl import attach

    with pytest.raises(UnsupportedError, match="not to a SimpleNamespace"):
        attach(types.SimpleNamespace(), Recorder())
    with pytest.raises(InvalidRequestError, match="has a fleet already"):
        attach(grpo.make_trainer(folder, tmp_path, Recorder()), Recorder())
