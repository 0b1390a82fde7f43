"""The background process of a local cluster. It is the node, and it keeps the other programs running."""

import asyncio
import logging
import os
import sys
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from pathlib import Path
from typing import NoReturn

from enginefleet.api import crd
from enginefleet.api.names import OPERATOR_PORT
from enginefleet.kube.client import Kind, Kube, KubeError
from enginefleet.local import control_plane
from enginefleet.local.credentials import Credentials
from enginefleet.local.home import Home
from enginefleet.local.images import Images
from enginefleet.local.network import Network
from enginefleet.local.node import Node
from enginefleet.local.pod import Host
from enginefleet.local.processes import Processes, exit_code
from enginefleet.transport import serving
from enginefleet.transport.calls import new_session
from enginefleet.transport.ports import free_ports
from enginefleet.transport.waiting import race

log = logging.getLogger("enginefleet.local")


async def _serve(home: Home, *, bare: bool) -> None:
    network, processes = Network(), Processes(home.state)
    api_port, etcd_port, peer_port = free_ports(network.host, 3)
    keys = Credentials(home.state, f"https://{network.host}:{api_port}")
    keys.create(network.host)
    keys.write_kubeconfig(home.kubeconfig)
    etcd_url = f"https://{network.host}:{etcd_port}"
    environment = dict(os.environ) | {"KUBECONFIG": str(home.kubeconfig)}

    async def keep_running(name: str, command: control_plane.Command) -> NoReturn:
        while True:
            process = processes.start(command, home.log(name), environment)
            (home.state / f"{name}.pid").write_text(str(process.pid))
            log.warning("%s ended with status %d; see %s", name, await exit_code(process), home.log(name))
            processes.end(process.pid)
            await asyncio.sleep(1)

    kube = await Kube.connect(home.kubeconfig)
    async with aclosing(kube), new_session() as session, asyncio.TaskGroup() as group:
        group.create_task(
            keep_running(
                "etcd", control_plane.etcd(home, keys, etcd_url, f"https://{network.host}:{peer_port}")
            )
        )
        group.create_task(
            keep_running("kube-apiserver", control_plane.api_server(home, keys, network, api_port, etcd_url))
        )
        await _until_there(kube, Kind("v1", "namespaces").path(name="default"))
        # The garbage collector looks for new kinds only every half minute, so they come before it starts.
        for resource in () if bare else crd.RESOURCES:
            await kube.apply(crd.definition(resource))
            await _until_there(kube, Kind.of(resource).path())
        node = Node(Host(home, kube, keys, network, Images(home), processes, session))
        await node.register()
        group.create_task(node.run())
        group.create_task(keep_running("kube-scheduler", control_plane.scheduler(home)))
        group.create_task(
            keep_running("kube-controller-manager", control_plane.controller_manager(home, keys))
        )
        if not bare:
            operator = ["-m", "enginefleet.cli", "operator", f"--listen={network.host}:{OPERATOR_PORT}"]
            group.create_task(keep_running("operator", [sys.executable, *operator]))
        await _until_there(kube, Kind("v1", "serviceaccounts").path("default", "default"))
        home.ready_file.touch()


async def _until_there(kube: Kube, path: str) -> None:
    while True:
        with suppress(KubeError):
            await kube.request("GET", path)
            return
        await asyncio.sleep(0.1)


async def main(terminated: Callable[[], Awaitable[object]]) -> None:
    async def until_terminated() -> None:
        await terminated()

    await race(_serve(Home(*map(Path, sys.argv[1:3])), bare="--bare" in sys.argv[3:]), until_terminated())


if __name__ == "__main__":
    serving.run(main)
