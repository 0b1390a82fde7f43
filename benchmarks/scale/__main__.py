import argparse
import asyncio
import json
import statistics
import sys
import tempfile
from pathlib import Path

import psutil
import uvloop

from benchmarks.harness import report, require
from benchmarks.scale import creating, running
from benchmarks.scale.publishing import TINY, Trainer
from benchmarks.scale.site import Shape, Site
from tests.support.models import Models

ONE, MANY, SMALL = Shape(1, 1000), Shape(200, 5), Shape(1, 4)
_PEERS = ("statefulSet", "statefulSetLifted")


async def large(shape, model, folder, options):
    figures = Figures(shape)
    for peer in options.peers:
        figures.add({f"{peer}Seconds": await creating.by_peer(shape, peer)})
    rounds = [
        (await creating.by_peer(shape, "bare"), await creating.by_operator(shape))
        for _ in range(options.rounds)
    ]
    bare, ours = map(statistics.median, zip(*rounds, strict=True))
    figures.add({"rounds": rounds, "bareSeconds": bare, "seconds": ours})
    async with Site.running(shape) as site:
        await creating.seconds_until_all_exist(site, shape, shape.manifests())
        with site.kubelets(folder):
            await site.until_ready(shape)
            with Trainer.of(site.cluster, model) as trainer:
                figures.add({"publishMs": trainer.publish(10, pause=2)})
                figures.add({"backToBackMs": trainer.publish(10, pause=0)})
                figures.add({"gatewayMiB": running.peak_mib(trainer.gateway)})
            figures.add(await running.replacing(site))
            await site.until_ready(shape)
            figures.add({"fleetBytes": await running.largest_object(site)})
            figures.add({"operatorMiB": running.peak_mib(site.operator)})
            async with running.successor(site, shape) as operator:
                figures.add(await running.idling(site, operator, shape))
                figures.add({"restartedOperatorMiB": running.peak_mib(operator)})
    return figures


async def small(model, folder, versions):
    figures = Figures(SMALL)
    async with Site.running(SMALL) as site:
        await creating.seconds_until_all_exist(site, SMALL, SMALL.manifests())
        with site.kubelets(folder):
            await site.until_ready(SMALL)
            with Trainer.of(site.cluster, model) as trainer:
                figures.add({"publishMs": trainer.publish(100, pause=0.1)})
                programs = {"operatorKiB": site.operator, "gatewayKiB": trainer.gateway}
                for name, count in (("afterATenth", versions // 10), ("afterAll", versions - versions // 10)):
                    figures.add({"backToBackMs": await asyncio.to_thread(trainer.publish, count, pause=0)})
                    sizes = {key: each.memory_info().rss >> 10 for key, each in programs.items()}
                    objects = site.cluster.list("enginefleets,modelrollouts,events")
                    figures.add({name: sizes | {"objectBytes": len(json.dumps(objects))}})
    for name, size in figures["afterAll"].items():
        require(size <= 1.02 * figures["afterATenth"][name], f"{name} grows with the number of versions")
    return figures


class Figures(dict):
    """They show as they come, since the whole takes an hour."""

    def __init__(self, shape):
        self._shape = shape

    def add(self, figures):
        stolen = psutil.cpu_times_percent().steal  # Since the last figures.
        print(self._shape, figures, f"(the host took {stolen}% of the CPU)", file=sys.stderr, flush=True)
        self.update(figures)


async def main(options):
    with tempfile.TemporaryDirectory(prefix="enginefleet-bench-") as state:
        models, results = Models(Path(state)), {}
        model, folder = models.model(0, **TINY), models.save(0, **TINY)
        for shape in (ONE, MANY):
            if str(shape) in options.shapes:
                results[str(shape)] = await large(shape, model, folder, options)
        if str(SMALL) in options.shapes:
            results[str(SMALL)] = await small(model, folder, options.versions)
    ratios = [each["bareSeconds"] / each["seconds"] for each in results.values() if "bareSeconds" in each]
    report("scale", min(ratios, default=None), **results)


if __name__ == "__main__":
    parser, shapes = argparse.ArgumentParser(), list(map(str, (ONE, MANY, SMALL)))
    parser.add_argument("--shapes", nargs="+", choices=shapes, default=shapes, help="fleets x engines")
    parser.add_argument("--peers", nargs="*", choices=_PEERS, default=_PEERS)
    parser.add_argument("--rounds", type=int, default=5, help="of the bare client and the operator, in turns")
    parser.add_argument("--versions", type=int, default=10_000)
    uvloop.run(main(parser.parse_args()))
