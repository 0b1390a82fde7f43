"""vLLM's own sparse update, on a stock vLLM that is started by hand."""

import json
import subprocess
from contextlib import suppress
from functools import partial

import psutil
import torch
from safetensors.torch import save_file

from benchmarks.harness import require, timed
from benchmarks.training import MAIN_SHARE
from enginefleet.api.agent import EngineConfig
from enginefleet.local.downloads import install_engine
from enginefleet.local.processes import Processes
from enginefleet.transport.ports import free_port
from enginefleet_engine.drivers.base import Meeting
from enginefleet_engine.drivers.vllm import VllmDriver
from tests.support.cluster import eventually
from tests.support.stock import Stock, http

# The file format is vLLM's, so vLLM's own function writes it.
_WRITE = """
import sys, json
from safetensors.torch import load_file
from vllm.distributed.weight_transfer.sparse_disk_engine import SparseWeightPatch, save_sparse_patches
folder, shapes = sys.argv[1], json.loads(sys.argv[2])
for version in range(1, int(sys.argv[3]) + 1):
    found = load_file(f"{folder}/{version}")
    patches = [SparseWeightPatch(n, found[f"i{n}"], found[f"v{n}"], tuple(s)) for n, s in shapes.items()]
    save_sparse_patches(patches, folder, version)
"""


def measure(home, trainer, files, repeats):
    """The seconds of each update. `files` holds the trainer's present weights, and ends with its last."""
    config = EngineConfig(
        model_name="stock", type="vllm", bundle={"device": "cpu"}, dtype="bfloat16", max_model_len=2048
    )
    driver, python = (
        VllmDriver(config, None, free_port("127.0.0.1"), None, Meeting(address="", port=0, seed=0)),
        install_engine(home, "vllm") / "python",
    )
    environment = driver.environment(config) | driver.credentials
    environment["PYTHONPATH"] += f":{home.state / 'site'}"
    arguments = [each for each in driver.arguments(files, files) if not each.startswith("--worker-cls")]
    command, processes = (
        [python, *arguments, '--weight-transfer-config={"backend": "sparse_disk"}'],
        Processes(home.state),
    )
    server = processes.start(command, home.log("stock"), environment)

    def is_up():
        require(server.poll() is None, home.log("stock").read_text()[-2000:])
        with suppress(OSError):
            return http("GET", f"http://127.0.0.1:{driver.port}/health")[0] == 200

    try:
        eventually(is_up, 600)
        stock, patches = Stock(psutil.Process()), files / "patches"
        patches.mkdir()
        stock.post("/init_weight_transfer_engine", init_info={"patch_dir": str(patches)})
        for version in range(1, repeats + 2):
            before, _, after = trainer.served(), trainer.step(MAIN_SHARE), trainer.served()
            changed = {
                name: (before[name].view(torch.int16) != after[name].view(torch.int16))
                .view(-1)
                .nonzero()[:, 0]
                for name in after
            }
            indices = {f"i{name}": each.int() for name, each in changed.items()}
            save_file(
                indices | {f"v{name}": after[name].view(-1)[each] for name, each in changed.items()},
                patches / str(version),
            )
        shapes = json.dumps({name: tensor.shape for name, tensor in after.items()})
        subprocess.run(
            [python, "-c", _WRITE, patches, shapes, str(repeats + 1)],
            env=environment,
            check=True,
            capture_output=True,
        )

        def update(version):
            stock.post("/start_weight_update")
            stock.post("/update_weights", update_info={"version": version})
            stock.post("/finish_weight_update")

        seconds = [timed(partial(update, version)) for version in range(1, repeats + 2)]
        patched = stock.checksums()
        save_file(after, files / "model.safetensors")
        stock.load(files)
        require(stock.checksums() == patched, "sparse_disk did not arrive at the trainer's weights")
        return seconds[1:]  # The first one builds its host copy.
    finally:
        processes.end(server.pid)
