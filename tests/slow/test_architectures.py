import pytest
import torch
from safetensors.torch import save_file

from enginefleet.api.errors import WeightsDivergedError
from tests.support.models import MOE, nudged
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


@pytest.mark.parametrize("engine", ENGINES)
def test_an_engine_that_cannot_swap_reloads_each_patch_and_is_still_verified(home, models, engine):
    """FP8 does not start on a CPU. An integer tensor, which the engines skip, takes the same path."""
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
