import copy

import pytest
import torch
from safetensors.torch import save_file

from enginefleet.api.errors import InvalidWeightsError, WeightsDivergedError
from tests.support.models import MOE, PROMPT, edit_json, nudged
from tests.support.serving import ENGINES, Served

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    "settings", [{"architecture": "Qwen2", "tie_word_embeddings": True}, MOE], ids=["qwen2", "moe"]
)
def test_other_architectures_swap(home, models, engine, settings, tmp_path):
    with Served.start(home, models, engine, replicas=1, **settings) as served:
        served.assert_serves(0)
        assert served.step_from_two_processes(tmp_path)[2] == "Swap"
        served.assert_swaps_equal_a_load(tmp_path, count=5)


def test_routed_experts_are_those_that_transformers_chooses(home, models):
    """On SGLang only: vLLM records none on a CPU."""
    with Served.start(
        home, models, "sglang", replicas=1, args=["--enable-return-routed-experts"], **MOE
    ) as served:
        options = {"routed_experts": True, "temperature": 0, "max_tokens": 20}
        ((first,),) = served.client.generate([PROMPT], **options)
        (cached,) = served.client.generate([PROMPT], n=2, **options)
        ((stopped,),) = served.client.generate([PROMPT], stop=[first.reply[3:5]], **options)
        assert len(stopped.reply) == 5
        for sample in (first, *cached, stopped):
            routers = served.by_version[0](torch.tensor([sample.tokens[:-1]]), output_router_logits=True)
            expected = torch.stack(routers.router_logits, 1).topk(MOE["num_experts_per_tok"]).indices
            assert (
                torch.tensor(sample.routed_experts).sort().values.tolist() == expected.sort().values.tolist()
            )


@pytest.mark.parametrize("engine", ENGINES)
def test_an_engine_that_cannot_swap_reloads_each_patch_and_is_still_verified(home, models, engine):
    """An integer tensor, which the engines skip, takes the path of a quantised checkpoint."""
    extra = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.arange(32)}
    folder = models.save(0)
    save_file(models.model(0).state_dict() | extra, folder / "model.safetensors")
    with Served.start(home, models, engine, replicas=1, source=f"file://{folder}") as served:
        for _ in range(3):
            version = served.next_version(nudged(served.by_version[served.client.version]))
            commit = served.client.publish(
                served.by_version[version].state_dict() | extra, version=version
            ).commit
            assert (commit.method, "quantised" in commit.cause) == ("Reload", True)
            served.assert_serves(version)
        assert len(served.client.verify()) == 1
        served.behind_the_agent()[0].load(folder)
        with pytest.raises(WeightsDivergedError, match="not what it was after loading"):
            served.client.verify()


def quantised(model):
    """FP8 tensors with a scale for each row, and the model that they stand for."""
    model, tensors = copy.deepcopy(model), {}
    for name, tensor in model.state_dict().items():
        tensors[name] = tensor
        if name.endswith("_proj.weight"):
            scale = tensors[f"{name}_scale"] = tensor.abs().amax(1, keepdim=True) / 448
            tensors[name] = (tensor / scale).to(torch.float8_e4m3fn)
            tensor.copy_(tensors[name].float() * scale)
    return tensors, model


def test_a_quantised_checkpoint_takes_patches_by_reload(home, models):
    """On vLLM only: SGLang's FP8 and INT8 kernels for CPUs need AMX."""
    weights = {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True, "dynamic": False}
    scheme = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "ignore": ["lm_head"],
        "config_groups": {"all": {"targets": ["Linear"], "weights": weights, "input_activations": None}},
    }
    folder, (tensors, model) = models.save(0), quantised(models.model(0))
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=scheme)
    with Served.start(home, models, "vllm", replicas=1, source=f"file://{folder}") as served:
        served.by_version[0] = model
        served.assert_serves(0)
        for _ in range(3):
            tensors, model = quantised(nudged(model))
            version = served.next_version(model)
            commit = served.client.publish(tensors, version=version).commit
            assert (commit.method, "quantised" in commit.cause) == ("Reload", True)
            served.assert_serves(version)
        with pytest.raises(InvalidWeightsError, match="quantised"):
            served.client.publish(model, version=version + 1)
        assert len(served.client.verify()) == 1
