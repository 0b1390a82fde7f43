"""The parts that faults can hit, as they are now. This is known while the API server is down too."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import psutil
from yarl import URL

from enginefleet.api import names
from enginefleet.kube.client import PODS, KubeError, is_ready
from enginefleet.kube.mirror import mirror
from tests.support.cluster import process_of

_PODS = {
    "engine": (names.FLEET_LABEL, names.AGENT_PORT),
    "agent": (names.FLEET_LABEL, names.AGENT_PORT),
    "store": (names.STORE_LABEL, names.AGENT_PORT),
    "gateway": (names.GATEWAY_LABEL, names.GATEWAY_PORT),
}


class Address(NamedTuple):
    ip: str
    port: int

    @classmethod
    def of(cls, url):
        return cls(URL(url).host, URL(url).port)


@dataclass
class Target:
    name: str
    processes: list[psutil.Process]
    address: Address | None = None
    pod: dict | None = None

    @property
    def life(self):
        """Is another once the part has been restarted and is ready again."""
        if not self.pod:
            return self.processes[0].pid
        status = self.pod["status"]
        ready = next(each for each in status["conditions"] if each["type"] == "Ready")
        return status["containerStatuses"][0]["containerID"], ready["lastTransitionTime"]


class Targets:
    def __init__(self, cluster, kube, trainer, url):
        self._cluster, self._kube, self._trainer, self._url = cluster, kube, trainer, url
        self._pods = []

    async def run(self):
        await mirror(
            self._kube, PODS.path(self._cluster.namespace), lambda pods: setattr(self, "_pods", pods)
        )

    def live(self, role, *, starting=False):
        """Those that run, are not frozen and, unless `starting` ones count, are ready."""
        found = []
        for pod in self._pods if role in _PODS else [None]:
            with suppress(psutil.NoSuchProcess, KeyError):
                target = self._in_pod(role, pod, starting) if pod else self._outside(role)
                states = {each.status() for each in target.processes} if target else None
                if states and not states & {psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE}:
                    found.append(target)
        return found

    def pod_names(self):
        return {pod["metadata"]["name"] for pod in self._pods}

    async def remove(self, pod):
        """As Kubernetes does with the pods of a node that has gone."""
        meta = pod["metadata"]
        while True:
            with suppress(KubeError):
                path = PODS.path(meta["namespace"], meta["name"])
                return await self._kube.delete(path, meta["uid"], gracePeriodSeconds=0)
            await asyncio.sleep(1)

    def _in_pod(self, role, pod, starting):
        label, port = _PODS[role]
        if label not in pod["metadata"]["labels"] or not (starting or is_ready(pod)):
            return None
        process = process_of(pod)
        processes = process.children(recursive=True) if role == "engine" else [process]
        return Target(pod["metadata"]["name"], processes, Address(pod["status"]["podIP"], port), pod)

    def _outside(self, role):
        match role:
            case "trainer":
                return self._trainer.pid and Target(role, [psutil.Process(self._trainer.pid)])
            case "clients":
                return Target(role, [psutil.Process()])
            case "service":
                return Target(role, [self._cluster.program("node")], Address.of(self._url))
        process = self._cluster.program("kube-apiserver" if role == "apiserver" else role)
        listens = any(each.status == psutil.CONN_LISTEN for each in process.net_connections("tcp"))
        return listens and Target(
            role, [process], Address.of(self._kube.server) if role == "apiserver" else None
        )
