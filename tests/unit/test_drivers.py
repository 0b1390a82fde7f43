from importlib import metadata

import pytest

from enginefleet.api.errors import UnsupportedEngineError
from enginefleet.api.names import POD_IP_ENV
from enginefleet.api.reserved import VARIABLES, owner_of
from enginefleet.local.downloads import engine_recipe
from enginefleet_engine.agent.process import clear_shared_memory
from enginefleet_engine.drivers import DRIVERS
from tests.support.drivers import driver
from tests.support.serving import ENGINES


@pytest.mark.parametrize(
    ("engine", "version", "works"),
    [
        ("vllm", "0.36.2+cu130", True),
        ("vllm", "0.35.0", False),
        ("vllm", "0.360.0", False),
        ("sglang", "1.0.1.post1", True),
        ("sglang", "1.1.0", False),
        ("trtllm", "1.3.0rc29", True),
        ("trtllm", "1.2.1", False),
    ],
)
def test_only_the_supported_release_is_driven(monkeypatch, engine, version, works):
    monkeypatch.setattr(metadata, "version", {DRIVERS[engine].package: version}.get)
    if works:
        DRIVERS[engine].check_installed()
    else:
        with pytest.raises(UnsupportedEngineError, match=f"only {DRIVERS[engine].supported}.x is supported"):
            DRIVERS[engine].check_installed()


@pytest.mark.parametrize("engine", ENGINES)
def test_the_local_cluster_installs_the_supported_release(engine):
    assert f"\n{engine}=={DRIVERS[engine].supported}." in engine_recipe(engine).read_text()


@pytest.mark.parametrize("engine", ENGINES)
def test_nothing_meant_for_a_cpu_reaches_an_engine_on_a_gpu(monkeypatch, engine):
    monkeypatch.setattr("os.environ", {})

    def everything(device):
        own = driver(engine, bundle={"device": device})
        return str([own.command("/model", None), own.environment(own.config)]).lower()

    assert "cpu_shims" in everything("cpu")
    assert "cpu" not in everything("gpu")


@pytest.mark.parametrize("engine", DRIVERS)
def test_a_user_can_neither_undo_nor_lose_a_setting_in_silence(monkeypatch, tmp_path, engine):
    """What a driver sets is reserved, unless it is a default that the user's own value replaces."""
    monkeypatch.setattr("os.environ", {POD_IP_ENV: "127.0.0.2", "GLOO_SOCKET_IFNAME": "mine"})
    bundle = {"tensorParallel": 16, "dataParallel": 16, "expertParallel": True}
    settings = {"maxBatchSize": 1, "maxNumTokens": 1, "chunkedContext": True}
    own = driver(
        engine, node_rank=1, bundle=bundle, max_model_len=9, lora_rank=8, trtllm=settings, args=["--mine"]
    )
    *flags, last = (
        word.partition("=")[0] for word in own.command(tmp_path, tmp_path) if word.startswith("--")
    )
    defaults = {
        "--gpu-memory-utilization",
        "--disable-uvicorn-access-log",
        "--sleep-on-idle",
        "--enable-metrics",
        "--log-level-http",
        "--max-loras",
        "--max-cpu-loras",
        "--lora-target-modules",
    }
    assert ({flag for flag in flags if not owner_of(engine, flag)} - defaults, last) == (set(), "--mine")
    variables = own.environment(own.config) | own.credentials
    harmless = {"PYTHONUNBUFFERED", "TLLM_ALLOW_N_GREEDY_DECODING"}
    assert {name for name in variables if not name.startswith(VARIABLES)} - harmless == {"GLOO_SOCKET_IFNAME"}
    assert variables["GLOO_SOCKET_IFNAME"] == "mine"


def test_what_a_killed_engine_left_in_shared_memory_is_gone_before_the_next_starts(tmp_path):
    for name in ("nccl-AbCdEf", "psm_0123", "a-sidecars-own"):
        (tmp_path / name).touch()
    clear_shared_memory(tmp_path)
    assert [each.name for each in tmp_path.iterdir()] == ["a-sidecars-own"]
