"""A real fleet serves and takes publishes while all its parts fail. Every reply is checked afterwards."""

import argparse
import asyncio
import logging
import signal
import sys
import time
from contextlib import aclosing
from functools import partial
from random import Random

import pytest

from benchmarks.chaos import clients
from benchmarks.chaos.endings import wrong_endings
from benchmarks.chaos.faults import Faults
from benchmarks.chaos.figures import figures_of, shortfalls
from benchmarks.chaos.journal import Journal
from benchmarks.chaos.model import Steps
from benchmarks.chaos.schedule import Schedule
from benchmarks.chaos.targets import Targets
from benchmarks.chaos.tokens import wrong_tokens
from benchmarks.chaos.trainer import Trainer
from benchmarks.fleets import download
from benchmarks.harness import isolate, report
from enginefleet import FleetError
from enginefleet.kube.client import Kube
from enginefleet.transport.waiting import race
from tests.support.cluster import started
from tests.support.models import Models
from tests.support.serving import ENGINES, START_SECONDS, Served

_QUIET_SECONDS = 10


async def torment(served, journal, options):
    """Until the engines are back after the last fault, and one more publish and all requests have ended."""
    cluster, url, random = served.cluster, served.url, Random(options.seed)
    trainer = Trainer(url, cluster.token("admin"), clients.SECONDS, journal.publishes)
    asking = clients.Clients.of(url, cluster.token("inference"), journal.requests, Random(options.seed))
    async with aclosing(await Kube.connect(cluster.home.kubeconfig)) as kube, asking as askers:
        targets = Targets(cluster, kube, trainer, url)

        async def strike_and_recover():
            faults = Faults(targets, journal.faults, random)
            await trainer.next_publish()
            await Schedule(faults, trainer, askers, journal, random).run(options.seconds)
            while len(targets.live("engine")) < options.engines:
                await asyncio.sleep(1)
            last = await trainer.next_publish()
            await trainer.changes.until(lambda: last.serial or last.error)

        async with asyncio.timeout(options.seconds + 2 * START_SECONDS):
            await race(strike_and_recover(), targets.run(), trainer.run(), askers.follow(trainer))
        askers.wave()
        await askers.finish()


def unconverged(served, journal, engines):
    """All that is amiss, now that the last publish has ended."""
    last = journal.publishes[-1]

    def written():
        return [served.cluster.get(kind, "policy")["metadata"] for kind in ("fleet", "rollout")]

    served.wait_until_ready()
    if (live := [state["live"]["serial"] for state in served.agent_states()]) != [last.serial] * engines:
        yield f"the engines end at the serials {live}, and the trainer at {last.serial}"
    if len(checked := served.client.verify()) != engines:
        yield f"only the weights of {checked} could be verified"
    time.sleep(_QUIET_SECONDS)
    if (
        served.cluster.get("fleet", "policy")["status"]["weights"]["active"]["digest"]
        not in served.store_holds()
    ):
        yield "the store lacks the last version"
    before = written()
    time.sleep(_QUIET_SECONDS)
    if written() != before:
        yield "the converged fleet is still being written"


def interrupt_once(*_):
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # Another would cut the cleaning up short.
    raise KeyboardInterrupt


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=1200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--engine", choices=ENGINES, default="vllm")
    parser.add_argument("--engines", type=int, default=2)
    parser.add_argument("--method", choices=("delta", "nccl"), default="delta")
    options = parser.parse_args()
    isolate(partial(download, options.engine))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt_once)
    logging.getLogger("enginefleet").setLevel(logging.ERROR)
    journal, steps = Journal(), Steps(models := Models(None))
    with started() as home:
        steps.save_first(folder := home.state / "model")
        with Served.start(
            home,
            models,
            options.engine,
            replicas=options.engines,
            source=f"file://{folder}",
            sync={"method": options.method},
            spec={"gateway": {"replicas": 2}},
        ) as served:
            began = time.monotonic()
            try:
                asyncio.run(torment(served, journal, options))
                ended = time.monotonic()
                wrong = list(unconverged(served, journal, options.engines))
            except (TimeoutError, FleetError, pytest.fail.Exception) as error:
                ended, wrong = time.monotonic(), [f"the fleet did not converge: {error!r}"]
                print(served.cluster.describe())
    for call, complaint in (*wrong_endings(journal), *wrong_tokens(journal, steps)):
        wrong.append(f"{call.kind} from {call.began - began:.1f} to {call.ended - began:.1f} s: {complaint}")
    figures = figures_of(journal)
    wrong += shortfalls(figures, options.seconds)
    for complaint in wrong:
        print("wrong result:", complaint)
    report("chaos", None, **vars(options) | {"seconds": round(ended - began)}, wrong=len(wrong), **figures)
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
