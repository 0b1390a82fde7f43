"""A whole version, from one agent to 16 and to one, over 200 Mbit/s links. Real agents, real planner."""

import asyncio
import tempfile
import time
from pathlib import Path

from benchmarks.harness import isolate, report, require, shape
from benchmarks.training import model_folder
from tests.support.stores import Stores


async def seconds_to_reach(count, folder):
    with tempfile.TemporaryDirectory(prefix="enginefleet-bench-") as state:
        async with Stores.running(Path(state), count, folder) as stores:
            began = time.perf_counter()
            await stores.spread()
            seconds = time.perf_counter() - began
            require(len(stores.holding()) == count + 1, "an agent lacks the checkpoint")
            return seconds


def main():
    folder = isolate(model_folder)
    shape([f"127.2.0.{number}" for number in range(1, 18)], 200)
    one, sixteen = (asyncio.run(seconds_to_reach(count, folder)) for count in (1, 16))
    report("fanout", one / sixteen, oneSeconds=round(one, 2), sixteenSeconds=round(sixteen, 2))


if __name__ == "__main__":
    main()
