from importlib import metadata

import pytest

from enginefleet.api.agent import EngineConfig
from enginefleet.api.errors import EngineFailedError, UnsupportedEngineError
from enginefleet.local.downloads import engine_recipe
from enginefleet_engine.drivers import DRIVERS
from enginefleet_engine.drivers.base import sample


@pytest.mark.parametrize(
    ("engine", "version", "works"),
    [
        ("vllm", "0.36.2+cu130", True),
        ("vllm", "0.35.0", False),
        ("vllm", "0.360.0", False),
        ("sglang", "1.0.1.post1", True),
        ("sglang", "1.1.0", False),
    ],
)
def test_only_the_supported_release_is_driven(monkeypatch, engine, version, works):
    monkeypatch.setattr(metadata, "version", {engine: version}.get)
    if works:
        DRIVERS[engine].check_installed()
    else:
        with pytest.raises(UnsupportedEngineError, match=f"only {DRIVERS[engine].supported}.x is supported"):
            DRIVERS[engine].check_installed()


@pytest.mark.parametrize("engine", DRIVERS)
def test_the_local_cluster_installs_the_supported_release(engine):
    assert f"\n{engine}=={DRIVERS[engine].supported}." in engine_recipe(engine).read_text()


@pytest.mark.parametrize("engine", DRIVERS)
def test_nothing_meant_for_a_cpu_reaches_an_engine_on_a_gpu(monkeypatch, engine):
    monkeypatch.setattr("os.environ", {})

    def everything(device):
        config = EngineConfig(model_name="m", type=engine, device=device)
        driver = DRIVERS[engine](config, session=None, port=1, vocabulary=1)
        return str([driver.arguments("/model"), driver.environment(config)]).lower()

    assert "cpu_shims" in everything("cpu")
    assert "cpu" not in everything("gpu")


def test_a_sample_that_is_cut_off_or_unlabelled_is_no_sample():
    span = {"version": "3:7", "start": 0, "end": 1}
    assert sample([5], [-1.0], [span], "a", "stop").spans[0].to_json() == {
        "version": 7,
        "serial": 3,
        "length": 1,
    }
    with pytest.raises(EngineFailedError, match="abort"):
        sample([5], [-1.0], [span], "a", "abort")
    with pytest.raises(EngineFailedError, match="differ in number"):
        sample([5, 6], [-1.0, -1.0], [span], "a", "stop")
