"""How long an update blocks a real engine, beside that engine's own fastest dense update from tmpfs."""

import os
import shutil
import statistics
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from itertools import pairwise
from operator import sub, truediv
from pathlib import Path

import openai
import psutil
from safetensors.torch import save_file

from benchmarks import sparse_disk
from benchmarks.fleets import running_fleet
from benchmarks.harness import report, require, timed
from benchmarks.training import MAIN_SHARE, SHARES, Trainer, model_folder
from tests.support.cluster import process_of
from tests.support.stock import LOOPS, Stock, http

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


def asleep(loop, work):
    """The seconds for which a thread neither ran nor waited for a core, and how long the work took."""

    def awake():
        return sum(map(int, Path(f"/proc/{loop}/schedstat").read_text().split()[:2])) / 1e9

    def clocks():
        """The kernel books a running thread's time only at each tick, so this waits for one."""
        stale = awake()
        while (fresh := awake()) == stale:
            pass
        return time.perf_counter(), fresh

    before = clocks()
    work()
    seconds, busy = map(sub, clocks(), before)
    return seconds - busy, seconds


@contextmanager
def alone_on_a_core(loop, cluster):
    """As it would be on a GPU node, or the trainer's and the agents' work would count as the engine's."""
    cores = sorted(os.sched_getaffinity(0))

    def pin(own, others):
        for process in {*cluster.program("node").children(recursive=True), psutil.Process()}:
            for thread in process.threads():
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(thread.id, own if thread.id == loop else others)

    # The worker's other threads share a core with the rest. Nothing may stop them while they hold the lock.
    for process in cluster.program("node").children(recursive=True):
        for thread in process.threads() if process.pid != loop else ():
            with suppress(ProcessLookupError):
                os.sched_setscheduler(thread.id, os.SCHED_IDLE, os.sched_param(0))
    pin(cores[-1:], cores[:-1])
    yield
    pin(cores, cores)


def measure(engine, folder, trainer, files):
    with running_fleet(engine, folder, replicas=1) as (cluster, fleet):
        agent = process_of(cluster.engines()[0])
        stock, figures = Stock(agent), {}
        (loop,) = (each.pid for each in agent.children(recursive=True) if each.name().startswith(LOOPS))

        def swap(times, longest_gap):
            """What a decoding loop sleeps beyond the usual, it is taken to wait for the staging thread."""
            published = []

            def publish():
                published.append(fleet.publish(trainer.model, version=fleet.version + 1))

            def watched():
                slept, seconds = asleep(loop, publish)
                times["staging"].append(max(0, slept - usual * seconds))

            times["quietGap"].append(longest_gap(lambda: time.sleep(0.5)))
            usual = truediv(*asleep(loop, lambda: time.sleep(1)))
            times["swapGap"].append(longest_gap(watched))
            commit = published[0].commit
            require(commit.method == "Swap", f"{engine} did not swap: {commit.cause}")
            times["commit"].append(commit.stall_microseconds / 1e6)
            times["blocked"].append(times["staging"][-1] + times["commit"][-1])
            time.sleep(1)  # Agents fold their patches in the background.

        fleet.publish(trainer.model, version=1)
        for share in SHARES:
            times = defaultdict(list)
            for _ in range(REPEATS):
                trainer.step(share)
                save_file(trainer.served(), files / "model.safetensors")
                with alone_on_a_core(loop, cluster), streaming(fleet) as longest_gap:
                    swap(times, longest_gap)
                    swapped = stock.checksums()
                    longest_gap(lambda: None)  # That call has held the stream up.
                    times["stockGap"].append(longest_gap(lambda: stock.load(files)))
                time.sleep(0.3)
                # On an idle engine, where no step is waited for, and less the round trip of the call.
                times["stock"].append(
                    timed(lambda: stock.load(files)) - timed(lambda: http("GET", f"{stock.url}/health"))
                )
                require(
                    stock.checksums() == swapped, f"{engine}'s checksums differ between a swap and a reload"
                )
            row = figures[share] = {f"{name}Ms": milliseconds(each) for name, each in times.items()}
            row["ratio"] = round(row["stockMs"] / row["blockedMs"], 2)
            row["commitRatio"] = round(row["stockMs"] / row["commitMs"], 2)
            print(engine, share, row, flush=True)
        if engine == "vllm":
            figures["sparseDiskMs"] = milliseconds(sparse_disk.measure(cluster.home, trainer, files, REPEATS))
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
