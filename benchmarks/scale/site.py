"""A local cluster with room for all engines, and the fleets to put on it."""

import asyncio
import subprocess
import sys
import time
from contextlib import aclosing, asynccontextmanager, contextmanager
from typing import NamedTuple

import psutil

from benchmarks.harness import require
from enginefleet.api import names
from enginefleet.api.fleet import EngineFleet
from enginefleet.kube.client import PODS, Kind, Kube
from enginefleet.local import node
from tests.support.cluster import Cluster, gpu_fleet, started

FLEETS, NODES = Kind.of(EngineFleet).path("default"), Kind("v1", "nodes")
_ROOM = {"cpu": "128", "memory": "2Ti", "pods": "110", "nvidia.com/gpu": "8"}


class Shape(NamedTuple):
    fleets: int
    engines: int

    def __str__(self):
        return f"{self.fleets}x{self.engines}"

    @property
    def pods(self):
        """With each fleet's store."""
        return self.fleets * (self.engines + 1)

    def manifests(self):
        """Only the gateway of the fleet `policy` is a real process, on the local node."""
        real = {"gateway": {"podTemplate": {"spec": {"nodeName": node.NAME}}}}
        fleets = [gpu_fleet(replicas=self.engines, **real)]
        fleets += [gpu_fleet(f"other-{number}", replicas=self.engines) for number in range(1, self.fleets)]
        return [fleet | {"metadata": fleet["metadata"] | {"namespace": "default"}} for fleet in fleets]


class Site:
    def __init__(self, cluster, kube):
        self.cluster, self.kube = cluster, kube

    @classmethod
    @asynccontextmanager
    async def running(cls, shape):
        starting = started()
        home = await asyncio.to_thread(starting.__enter__)
        try:
            async with aclosing(await Kube.connect(home.kubeconfig)) as kube:
                site = cls(Cluster(home, "default"), kube)
                site.cluster.kubectl("cordon", node.NAME)
                await at_once(kube.create, map(_node, range(shape.fleets * shape.engines // 8 + 4)))
                await site.until_quiet()
                yield site
        finally:
            starting.__exit__(None, None, None)

    @property
    def operator(self):
        return self.cluster.program("operator")

    @contextmanager
    def kubelets(self, checkpoint):
        module = "tests.support.standin_nodes"
        with child(sys.executable, "-m", module, self.cluster.home.kubeconfig, checkpoint) as process:
            yield psutil.Process(process.pid)

    async def until_ready(self, shape):
        async with asyncio.timeout(900):
            while True:
                fleets = map(EngineFleet.model_validate, await self.kube.items(FLEETS))
                ready = [
                    each for each in fleets if (c := each.status.condition("Ready")) and c.status == "True"
                ]
                if sum(each.status.ready_replicas for each in ready) == shape.fleets * shape.engines:
                    break
                await asyncio.sleep(2)
        pods = await self.kube.items(PODS.path("default"), labelSelector=names.AGENT_LABEL)
        require(len(pods) == shape.pods, f"{len(pods)} pods, where {shape.pods} are wanted")
        await self.until_quiet()

    async def until_quiet(self, operator=None):
        """Until the operator and the API server have next to nothing to do."""
        programs = [operator or self.operator, self.cluster.program("kube-apiserver")]
        async with asyncio.timeout(300):
            while True:
                before = sum(map(cpu_seconds, programs))
                await asyncio.sleep(2)
                if sum(map(cpu_seconds, programs)) - before < 0.2:
                    return

    @asynccontextmanager
    async def arrivals(self):
        """A queue of the time and the labels of each agent's pod that is created from now on."""
        path, queue = PODS.path("default"), asyncio.Queue()

        async def watch(version):
            while True:  # A busy API server ends a watch that falls behind, at times before its first event.
                async for event in self.kube.watch(
                    path, resourceVersion=version, labelSelector=names.AGENT_LABEL
                ):
                    meta = event["object"]["metadata"]
                    version = meta["resourceVersion"]
                    if event["type"] == "ADDED":
                        queue.put_nowait((time.perf_counter(), meta["labels"]))

        async with asyncio.TaskGroup() as group:
            watching = group.create_task(watch(await self.kube.version_of(path)))
            yield queue
            watching.cancel()


@contextmanager
def child(*command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.kill()


async def at_once(call, items, width=32):
    async def work(shared):
        for item in shared:
            await call(item)

    await asyncio.gather(*map(work, [iter(items)] * width))


def cpu_seconds(process):
    return sum(process.cpu_times()[:2])


def _node(number):
    name, status = f"gpu-node-{number}", {"capacity": _ROOM, "allocatable": _ROOM}
    metadata = {"name": name, "labels": {"kubernetes.io/hostname": name}}
    return {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status}
