"""One pod on the local node: its containers, its status, and its deletion."""

import asyncio
import logging
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import aiohttp

from enginefleet.api.base import Json
from enginefleet.kube.client import PODS, Kube, KubeError, now
from enginefleet.local.container import Container, Sandbox
from enginefleet.local.credentials import Credentials
from enginefleet.local.home import Home, LocalError
from enginefleet.local.images import Images
from enginefleet.local.network import Network
from enginefleet.local.processes import Processes
from enginefleet.local.volumes import Volumes
from enginefleet.transport.waiting import Changes, cancel, race

log = logging.getLogger(__name__)

_VOLUME_SYNC_SECONDS = 5


@dataclass(frozen=True)
class Host:
    """What all pods of the node share."""

    home: Home
    kube: Kube
    keys: Credentials
    network: Network
    images: Images
    processes: Processes
    session: aiohttp.ClientSession


class Pod:
    def __init__(self, body: Json, host: Host) -> None:
        self.body = body
        self.address = host.network.new_pod_address()
        self._host = host
        self._gone = False
        self._changes = Changes()
        self._started = now()
        self._conditions: dict[str, Json] = {}
        folder = host.home.state / "pods" / body["metadata"]["uid"]
        folder.mkdir(parents=True)
        self._sandbox = Sandbox(
            spec=body["spec"],
            address=self.address,
            folder=folder,
            temporary=Path(tempfile.mkdtemp(prefix="", dir=host.home.temporary.resolve())),
            volumes=Volumes(host.kube, host.keys, body, folder, self.address),
            images=host.images,
            processes=host.processes,
            session=host.session,
            on_change=self._changes.notify,
        )
        self.containers = {
            spec["name"]: Container(spec, self._sandbox) for spec in body["spec"]["containers"]
        }

    def update(self, body: Json | None) -> None:
        """`body` is None once the pod has left the API server."""
        self.body, self._gone = body or self.body, body is None
        self._changes.notify()

    async def run(self) -> None:
        """Returns when the pod is deleted and nothing is left of it."""
        try:
            await race(self._live(), self._report(), self._refresh_volumes())
        finally:
            for folder in (self._sandbox.folder, self._sandbox.temporary):
                await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
        meta = self.body["metadata"]
        await self._host.kube.delete(
            PODS.path(meta["namespace"], meta["name"]), meta["uid"], gracePeriodSeconds=0
        )

    async def _live(self) -> None:
        running = [asyncio.create_task(container.run()) for container in self.containers.values()]
        try:
            await self._changes.until(lambda: self._gone or "deletionTimestamp" in self.body["metadata"])
            await race(self._stop(), self._changes.until(lambda: self._gone))
        finally:
            await cancel(*running)

    async def _stop(self) -> None:
        grace = self.body["metadata"].get("deletionGracePeriodSeconds", 0)
        await asyncio.gather(*(container.stop(grace) for container in self.containers.values()))

    async def _refresh_volumes(self) -> NoReturn:
        while True:
            await asyncio.sleep(_VOLUME_SYNC_SECONDS)
            with suppress(KubeError, LocalError):  # A running pod keeps its files when their source is gone.
                await self._sandbox.volumes.sync()

    async def _report(self) -> NoReturn:
        meta, reported = self.body["metadata"], None
        path = PODS.path(meta["namespace"], meta["name"], "status")
        while True:
            status = await self._changes.until(lambda: (new := self._status()) != reported and new)  # noqa: B023
            assert isinstance(status, dict)
            try:
                patch = {"metadata": {"uid": meta["uid"]}, "status": status}
                await self._host.kube.request(
                    "PATCH", path, patch, content_type="application/strategic-merge-patch+json"
                )
                reported = status
            except KubeError as error:
                log.warning("reporting pod %s: %s", meta["name"], error)
                await asyncio.sleep(1)

    def _status(self) -> Json:
        statuses = [container.status for container in self.containers.values()]
        codes = [each["state"].get("terminated", {}).get("exitCode") for each in statuses]
        if all(container.finished for container in self.containers.values()):
            phase = "Failed" if any(codes) else "Succeeded"
        else:
            phase = "Running" if all("containerID" in each for each in statuses) else "Pending"
        ready = all(each["ready"] for each in statuses)
        for kind, holds in (("Initialized", True), ("ContainersReady", ready), ("Ready", ready)):
            if self._conditions.get(kind, {}).get("status") != str(holds):
                self._conditions[kind] = {"type": kind, "status": str(holds), "lastTransitionTime": now()}
        return {
            "phase": phase,
            "hostIP": self._host.network.host,
            "podIP": self.address,
            "podIPs": [{"ip": self.address}],
            "startTime": self._started,
            "conditions": list(self._conditions.values()),
            "containerStatuses": statuses,
        }
