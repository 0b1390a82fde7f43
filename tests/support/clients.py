"""Other projects' clients of the engines, unedited. What they import for other ends is left out."""

import importlib.metadata
import importlib.util
import logging
import sys
import types
from contextlib import contextmanager
from unittest.mock import MagicMock

import uv

from enginefleet.local.downloads import _run, installing

_PINS = ("trinity-rft==0.6.0", "httpx==0.29.0", "httpcore==1.0.9")


def install(home):
    folder = home.cache / "clients"
    with installing(folder, " ".join(_PINS)) as needed:
        if needed:
            options = ("--quiet", "--no-config", "--no-deps", "--python", sys.executable, "--target", folder)
            _run(uv.find_uv_bin(), "pip", "install", *options, *_PINS)
    return folder


@contextmanager
def _in_place_of(modules):
    """patch.dict would also unload all that the block imports, torch's own modules included."""
    before = {name: sys.modules[name] for name in modules.keys() & sys.modules.keys()}
    sys.modules.update(modules)
    try:
        yield
    finally:
        for name in modules:
            del sys.modules[name]
        sys.modules.update(before)


def _load(name, path, stand_ins):
    spec = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    with _in_place_of(stand_ins | {name: module}):
        spec.loader.exec_module(module)
    return module


def trinity_client(folder, url, token):
    """`folder` has to be on the path, for httpx."""
    unused = (
        "common.config",
        "common.constants",
        "common.experience",
        "common.models.experience_extraction",
        "common.models.model",
        "manager.synchronizer",
    )
    stand_ins = {f"trinity.{name}": MagicMock(BaseInferenceModel=object) for name in unused}
    module = _load("sglang_model", folder / "trinity/common/models/sglang_model.py", stand_ins)
    return module.SGLangClient(url, token, logging.getLogger("trinity"))


def trl_module(name, release, **vllm):
    """As with that release of vLLM installed, whose functions for NCCL and the address are those given."""

    def is_vllm_available(min_version="0"):
        return tuple(map(int, release.split("."))) >= tuple(map(int, min_version.split(".")))

    parts = ("nccl_common", "packed_tensor", "nccl_engine")
    transfer = ["vllm.utils.network_utils", *(f"vllm.distributed.weight_transfer.{each}" for each in parts)]
    stand_ins = dict.fromkeys(transfer, types.SimpleNamespace(**vllm)) | {
        "trl": MagicMock(),
        "trl.import_utils": MagicMock(is_vllm_available=is_vllm_available),
        "accelerate.logging": MagicMock(get_logger=logging.getLogger),
    }
    path = importlib.metadata.distribution("trl").locate_file(f"trl/generation/{name}.py")
    return _load(f"trl.generation.{name}", path, stand_ins)


def vllm_packing(home):
    """The installed engine's own module for packed streams."""
    (path,) = home.cache.glob(
        "engines/vllm/lib/*/site-packages/vllm/distributed/weight_transfer/packed_tensor.py"
    )
    rounding = types.SimpleNamespace(round_down=lambda x, y: x // y * y, round_up=lambda x, y: x + -x % y)
    return _load("packed_tensor", path, {"vllm.utils.math_utils": rounding})
