"""The local node: it registers itself, and runs whatever the scheduler binds to it."""

import asyncio
import logging
import os
import shutil

import psutil
from aiohttp import web

from enginefleet.api.base import Json
from enginefleet.kube.client import PODS, SERVICES
from enginefleet.kube.mirror import mirror
from enginefleet.local import kubelet_api
from enginefleet.local.network import KUBELET_PORT
from enginefleet.local.pod import Host, Pod
from enginefleet.local.services import Services
from enginefleet.transport.waiting import cancel, race

log = logging.getLogger(__name__)

NAME = "local"


class Node:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._pods: dict[str, Pod] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def register(self) -> None:
        capacity = {
            "cpu": str(len(os.sched_getaffinity(0))),
            "memory": str(psutil.virtual_memory().total),
            "ephemeral-storage": str(shutil.disk_usage(self._host.home.state).free),
            "pods": "250",
        }
        status = {
            "capacity": capacity,
            "allocatable": capacity,
            "conditions": [{"type": "Ready", "status": "True", "reason": "KubeletReady"}],
            "addresses": [{"type": "InternalIP", "address": self._host.network.host}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": KUBELET_PORT}},
        }
        metadata = {"name": NAME, "labels": {"kubernetes.io/hostname": NAME, "kubernetes.io/os": "linux"}}
        await self._host.kube.create(
            {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status}
        )

    async def run(self) -> None:
        host, services = self._host, Services(lambda: (pod.body for pod in self._pods.values()))
        app = kubelet_api.application(self._find)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await runner.setup()
        try:
            await web.SockSite(
                runner, host.network.kubelet_socket, ssl_context=host.keys.server_context()
            ).start()
            await race(
                mirror(host.kube, PODS.path(), self._on_pods, fieldSelector=f"spec.nodeName={NAME}"),
                mirror(host.kube, SERVICES.path(), services.update),
                services.run(),
            )
        finally:
            await cancel(*self._tasks)
            await runner.cleanup()

    def _find(self, namespace: str, name: str) -> Pod | None:
        metas = ((pod, pod.body["metadata"]) for pod in self._pods.values())
        return next(
            (pod for pod, meta in metas if (meta["namespace"], meta["name"]) == (namespace, name)), None
        )

    def _on_pods(self, bodies: list[Json]) -> None:
        present = {body["metadata"]["uid"]: body for body in bodies}
        for uid in self._pods.keys() - present.keys():
            self._pods.pop(uid).update(None)
        for uid, body in present.items():
            if uid not in self._pods:
                self._pods[uid] = Pod(body, self._host)
                task = asyncio.create_task(self._pods[uid].run())
                self._tasks.add(task)
                task.add_done_callback(self._forget)
            self._pods[uid].update(body)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            log.error("a pod failed", exc_info=task.exception())
