"""How long an update blocks a real engine, beside that engine's own fastest dense update from tmpfs."""

import os
import shutil
import statistics
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import openai
import psutil
from safetensors.torch import save_file

from benchmarks import sparse_disk
from benchmarks.harness import report, require, running_fleet, timed
from benchmarks.training import MAIN_SHARE, SHARES, Trainer, model_folder
from tests.support.cluster import process_of
from tests.support.stock import Stock, http

REPEATS = 5


def milliseconds(seconds):
    return round(1000 * statistics.median(seconds), 1)


@contextmanager
def streaming(fleet):
    """Yields a function that runs some work and returns the longest gap between tokens meanwhile."""
    client, arrivals, done = (
        openai.OpenAI(base_url=f"{fleet.url}/v1", api_key=fleet.token),
        [],
        threading.Event(),
    )

    def read():
        request = {
            "model": "policy",
            "messages": [{"role": "user", "content": "Tell a long story."}],
            "max_tokens": 1900,
            "extra_body": {"ignore_eos": True},
        }
        with client.chat.completions.create(**request, stream=True) as stream:
            for _ in stream:
                arrivals.append(time.perf_counter())
                if done.is_set():
                    return

    def longest_gap(work):
        while len(arrivals) < 3:
            time.sleep(0.01)
        first = len(arrivals) - 1
        work()
        last = len(arrivals) + 2
        while len(arrivals) < last:
            time.sleep(0.01)
        return max(later - earlier for earlier, later in pairwise(arrivals[first:]))

    reader = threading.Thread(target=read)
    reader.start()
    try:
        yield longest_gap
    finally:
        done.set()
        reader.join()


def measure(engine, folder, trainer, files):
    with running_fleet(engine, folder, replicas=1) as (cluster, fleet):
        agent = process_of(cluster.engines()[0])
        stock, figures = Stock(agent), {}

        def step(share):
            trainer.step(share)
            save_file(trainer.served(), files / "model.safetensors")

        def publish():
            commit = fleet.publish(trainer.model, version=fleet.version + 1).commit
            require(commit.method == "Swap", f"{engine} did not swap: {commit.cause}")
            return commit.stall_microseconds / 1e6

        fleet.publish(trainer.model, version=1)
        for share in SHARES:
            swaps, reloads = [], []
            for _ in range(REPEATS):
                step(share)
                swaps.append(publish())
                swapped = stock.checksums()
                # The round trip of the call is not time in which the engine is blocked.
                reloads.append(
                    timed(lambda: stock.load(files)) - timed(lambda: http("GET", f"{stock.url}/health"))
                )
                require(
                    stock.checksums() == swapped, f"{engine}'s checksums differ between a swap and a reload"
                )
            figures[share] = {"swapMs": milliseconds(swaps), "stockMs": milliseconds(reloads)}
            figures[share]["ratio"] = round(statistics.median(reloads) / statistics.median(swaps), 2)
            print(engine, share, figures[share], flush=True)

        # The engine gets a core to itself, as it would get a GPU, or the trainer's work would count as a gap.
        cores = sorted(os.sched_getaffinity(0))
        own = set(agent.children(recursive=True))
        for process in {*cluster.program("node").children(recursive=True), psutil.Process()}:
            for thread in process.threads():
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, cores[-1:] if process in own else cores[:-1])
        gaps = {"quiet": [], "swap": [], "stock": []}
        for _ in range(3):
            step(MAIN_SHARE)
            with streaming(fleet) as longest_gap:
                gaps["quiet"].append(longest_gap(lambda: time.sleep(0.7)))
                gaps["swap"].append(longest_gap(publish))
                gaps["stock"].append(longest_gap(lambda: stock.load(files)))
        for thread in psutil.Process().threads():
            os.sched_setaffinity(thread.id, cores)
        figures["longestGapMs"] = {name: milliseconds(each) for name, each in gaps.items()}
        if engine == "vllm":
            figures["sparseDiskMs"] = milliseconds(sparse_disk.measure(cluster.home, trainer, files, REPEATS))
        print(engine, figures, flush=True)
        return figures


def main():
    folder = model_folder()
    trainer = Trainer(folder)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as files:
        shutil.copytree(folder, files, dirs_exist_ok=True)
        figures = {engine: measure(engine, folder, trainer, Path(files)) for engine in ("vllm", "sglang")}
    report("stall", min(each[MAIN_SHARE]["ratio"] for each in figures.values()), **figures)


if __name__ == "__main__":
    main()
