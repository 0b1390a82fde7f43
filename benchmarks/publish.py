"""From `publish` until four real engines serve, over 1 Gbit/s links, beside two ways of doing it by hand."""

import multiprocessing
import shutil
import socket
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import zstandard
from safetensors.torch import save_file

from benchmarks.fleets import download, running_fleet
from benchmarks.harness import isolate, report, require, settle, shape, timed
from enginefleet.client.snapshot import work_alone
from enginefleet.weights.folder import read_file
from enginefleet.weights.tensors import to_values
from tests.support.cluster import process_of
from tests.support.stock import Stock

ENGINES, REPEATS, TRAINER, PORT = 4, 5, "127.0.0.1", 29500
RECEIVERS = [f"127.1.0.{number}" for number in range(1, ENGINES + 1)]


def gloo_group(rank, address):
    store = dist.TCPStore(TRAINER, PORT, ENGINES + 1, rank == 0, timedelta(minutes=5))
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname=address)]
    return dist.ProcessGroupGloo(store, rank, ENGINES + 1, options)


def receive(rank, folder, stock):
    """Beside an engine: patch its checkpoint in tmpfs in place and have it reloaded, or take a broadcast."""
    checkpoint, decompressor = read_file(folder / "model.safetensors"), zstandard.ZstdDecompressor()
    mapped, group = (
        np.memmap(folder / "model.safetensors", np.uint8, "r+"),
        gloo_group(rank, RECEIVERS[rank - 1]),
    )
    dense = torch.zeros(checkpoint.outline.nbytes, dtype=torch.uint8)
    link = socket.create_connection((TRAINER, PORT + 1), source_address=(RECEIVERS[rank - 1], 0))
    incoming = link.makefile("rb")
    while kind := incoming.read(1):
        if kind == b"d":
            for work in [group.broadcast(bucket, 0) for bucket in dense.split(8 << 20)]:
                work.wait()
        else:
            for block in checkpoint.outline.blocks:
                start = checkpoint.places[block.tensor.name][1] + block.first * block.width
                packed = incoming.read(int.from_bytes(incoming.read(4)))
                mapped[start : start + block.nbytes] ^= np.frombuffer(
                    decompressor.decompress(packed), np.uint8
                )
            stock.load(folder)
        link.sendall(b"!")


class ByHand:
    def __init__(self, stack, trainer, folder, stocks):
        self._trainer, self._snapshot = trainer, trainer.served()
        server = stack.enter_context(socket.create_server((TRAINER, PORT + 1)))
        for rank, stock in enumerate(stocks, 1):
            files = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
            shutil.copytree(folder, files, dirs_exist_ok=True)
            save_file(self._snapshot, files / "model.safetensors")
            process = multiprocessing.get_context("spawn").Process(target=receive, args=(rank, files, stock))
            process.start()
            stack.callback(process.kill)
        self._outline, self._group = read_file(files / "model.safetensors").outline, gloo_group(0, TRAINER)
        self._links = [stack.enter_context(server.accept()[0]) for _ in stocks]

    def xor_and_reload(self):
        """Pipelined: two threads encode while the blocks before are on the wire and being decoded."""
        weights = dict(self._trainer.model.named_parameters())

        def encode(block):
            here = slice(block.first, block.first + block.size)
            old = to_values(self._snapshot[block.tensor.name].view(-1)[here])
            difference = old ^ to_values(weights[block.tensor.name].detach().view(-1)[here].bfloat16())
            old ^= difference
            return zstandard.compress(difference, 1)

        self._send(b"x")
        with ThreadPoolExecutor(2, initializer=work_alone) as pool:
            for packed in pool.map(encode, self._outline.blocks):
                self._send(len(packed).to_bytes(4) + packed)
        self._wait()

    def broadcast(self):
        """The transfer alone, with neither the cast nor the engines' load."""
        self._send(b"d")
        for work in [
            self._group.broadcast(bucket, 0)
            for bucket in torch.empty(self._outline.nbytes, dtype=torch.uint8).split(8 << 20)
        ]:
            work.wait()
        self._wait()

    def _send(self, data):
        for link in self._links:
            link.sendall(data)

    def _wait(self):
        require(all(link.recv(1) for link in self._links), "a receiver has died")


def main():
    folder = isolate(partial(download, "vllm"))
    from benchmarks.training import MAIN_SHARE, SHARES, Trainer

    trainer, figures = Trainer(folder), {}
    with running_fleet("vllm", folder, ENGINES) as (cluster, fleet), ExitStack() as stack:
        stocks = [Stock(process_of(pod)) for pod in cluster.engines()]
        version = fleet.publish(trainer.model, version=1).version
        by_hand = ByHand(stack, trainer, folder, stocks)
        shape([*(pod["status"]["podIP"] for pod in cluster.list("pods")), *RECEIVERS], 1000)
        dense = min(timed(by_hand.broadcast) for _ in range(2))
        for share in SHARES:
            ours, xor = [], []
            for _ in range(REPEATS):
                trainer.step(share)
                version += 1
                settle()
                ours.append(timed(partial(fleet.publish, trainer.model, version=version)))
                swapped = [stock.checksums() for stock in stocks]
                settle()
                xor.append(timed(by_hand.xor_and_reload))
                require(
                    [stock.checksums() for stock in stocks] == swapped,
                    "the two ways lead to different weights",
                )
            seconds = {
                "ours": statistics.median(ours),
                "xorAndReload": statistics.median(xor),
                "broadcast": dense,
            }
            figures[share] = {f"{name}Ms": round(1000 * value) for name, value in seconds.items()}
            figures[share]["ratio"] = round(min(seconds["xorAndReload"], dense) / seconds["ours"], 2)
            print(share, figures[share], flush=True)
    report("publish", figures[MAIN_SHARE]["ratio"], shares=figures)


if __name__ == "__main__":
    main()
