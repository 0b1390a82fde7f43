"""Makes each Service's cluster IP answer, by passing connections on to its ready pods."""

import asyncio
import logging
import random
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from functools import partial
from typing import NoReturn

from enginefleet.api.base import Json
from enginefleet.kube.client import is_ready
from enginefleet.transport.waiting import Changes, race

log = logging.getLogger(__name__)


class Services:
    def __init__(self, pods: Callable[[], Iterable[Json]]) -> None:
        self._pods = pods
        self._routes: dict[tuple[str, int], tuple[Json, int | str]] = {}
        self._chosen: dict[tuple[str, str], tuple[str, int]] = {}
        self._changes = Changes()

    def update(self, services: list[Json]) -> None:
        self._routes = {
            (service["spec"]["clusterIP"], port["port"]): (service, port["targetPort"])
            for service in services
            if service["spec"].get("selector") and service["spec"].get("clusterIP", "None") != "None"
            for port in service["spec"]["ports"]
        }
        self._changes.notify()

    async def run(self) -> NoReturn:
        servers: dict[tuple[str, int], asyncio.Server | None] = {}
        while True:
            await self._changes.until(lambda: servers.keys() != self._routes.keys())
            for address in servers.keys() - self._routes.keys():
                if server := servers.pop(address):
                    server.close()
            for address in self._routes.keys() - servers.keys():
                try:
                    servers[address] = await asyncio.start_server(partial(self._connect, address), *address)
                except OSError as error:
                    log.warning("the Service at %s:%d will not answer: %s", *address, error)
                    servers[address] = None

    async def _connect(
        self, address: tuple[str, int], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with closing(writer), suppress(OSError):
            if endpoints := self._endpoints(*self._routes[address]):
                pod_reader, pod_writer = await asyncio.open_connection(
                    *self._choose(address, writer, endpoints)
                )
                with closing(pod_writer):
                    await race(_copy(reader, pod_writer), _copy(pod_reader, writer))

    def _choose(
        self, address: tuple[str, int], client: asyncio.StreamWriter, endpoints: list[tuple[str, int]]
    ) -> tuple[str, int]:
        if self._routes[address][0]["spec"].get("sessionAffinity") != "ClientIP":
            return random.choice(endpoints)
        key = str(address), client.get_extra_info("peername")[0]
        if self._chosen.get(key) not in endpoints:
            self._chosen[key] = random.choice(endpoints)
        return self._chosen[key]

    def _endpoints(self, service: Json, target: int | str) -> list[tuple[str, int]]:
        endpoints = []
        for pod in self._pods():
            meta = pod["metadata"]
            chosen = service["spec"]["selector"].items() <= meta.get("labels", {}).items()
            if chosen and meta["namespace"] == service["metadata"]["namespace"] and is_ready(pod):
                ports = (
                    port for container in pod["spec"]["containers"] for port in container.get("ports", ())
                )
                named = {port.get("name"): port["containerPort"] for port in ports}
                endpoints.append((pod["status"]["podIP"], named.get(target, target)))
        return endpoints


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while chunk := await reader.read(1 << 16):
        writer.write(chunk)
        await writer.drain()
