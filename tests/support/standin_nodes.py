"""The kubelet of every node that has none: its pods are ready at once, with a stand-in for their agent.

As a program: KUBECONFIG CHECKPOINT_FOLDER
"""

import asyncio
import gc
import sys
from contextlib import aclosing, suppress
from ipaddress import IPv4Network
from pathlib import Path

from aiohttp import web

from enginefleet.api import names
from enginefleet.kube.client import PODS, Kube, KubeError, now
from enginefleet.kube.mirror import changes_since
from enginefleet.local import node
from enginefleet.transport import serving
from enginefleet.transport.calls import http_url
from enginefleet.transport.waiting import race
from enginefleet.weights.folder import read_folder
from tests.support.gateways import new_subnet
from tests.support.standins import StandIns


class Kubelet:
    def __init__(self, kube, agents, runner):
        self._kube, self._agents, self._runner = kube, agents, runner
        self._addresses = IPv4Network(f"{new_subnet()}.0/16", strict=False).hosts()
        self._sites = {}

    async def run(self):
        path, query = PODS.path(), {"fieldSelector": f"spec.nodeName!=,spec.nodeName!={node.NAME}"}
        listing = await self._kube.request("GET", path, query=query)
        async with asyncio.TaskGroup() as group:

            def hear(pod, kind=None):
                meta = pod["metadata"]
                if kind == "DELETED" or "deletionTimestamp" in meta:
                    group.create_task(self._stop(meta, is_gone=kind == "DELETED"))
                elif meta["uid"] not in self._sites:
                    address = str(next(self._addresses))
                    self._sites[meta["uid"]] = web.TCPSite(self._runner, address, names.AGENT_PORT)
                    group.create_task(self._start(pod, address))

            for pod in listing.pop("items"):
                hear(pod)
            async for pod, kind in changes_since(
                self._kube, path, listing["metadata"]["resourceVersion"], **query
            ):
                hear(pod, kind)

    async def _start(self, pod, address):
        meta, container = pod["metadata"], pod["spec"]["containers"][0]
        if names.AGENT_LABEL in meta["labels"]:
            self._agents.add(http_url(address, names.AGENT_PORT), ranks=int(container["name"] == "engine"))
            await self._sites[meta["uid"]].start()
        running = {
            "ready": True,
            "restartCount": 0,
            "imageID": "",
            "state": {"running": {"startedAt": now()}},
        }
        status = {
            "phase": "Running",
            "podIP": address,
            "containerStatuses": [{"name": container["name"], "image": container["image"], **running}],
            "conditions": [
                {"type": kind, "status": "True", "lastTransitionTime": now()}
                for kind in ("PodReadyToStartContainers", "Initialized", "ContainersReady", "Ready")
            ],
        }
        with suppress(KubeError):
            path = PODS.path(meta["namespace"], meta["name"], "status")
            kind = "application/strategic-merge-patch+json"
            await self._kube.request("PATCH", path, {"status": status}, content_type=kind)

    async def _stop(self, meta, *, is_gone):
        if (site := self._sites.pop(meta["uid"], None)) in self._runner.sites:
            await site.stop()
        if not is_gone:
            path = PODS.path(meta["namespace"], meta["name"])
            await self._kube.delete(path, meta["uid"], gracePeriodSeconds=0)


async def main(terminated):
    gc.set_threshold(20_000, 50)  # A collection stops all agents at once, as nothing does to real ones.
    agents = StandIns(lambda _: "0" * 32)
    app = agents.application(read_folder(Path(sys.argv[2])).outline)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    async with aclosing(await Kube.connect(sys.argv[1])) as kube:
        await race(Kubelet(kube, agents, runner).run(), terminated())


if __name__ == "__main__":
    serving.run(main)
