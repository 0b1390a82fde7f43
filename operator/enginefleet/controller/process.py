"""The operator's process: it examines the cluster, stands by until it holds the Lease, and leads."""

import asyncio
import gc
import logging
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from typing import NoReturn

from aiohttp import web

from enginefleet.controller import watching
from enginefleet.controller.fitness import Fitness, examine
from enginefleet.controller.render.images import ImageSource
from enginefleet.kube.client import Kube, KubeError
from enginefleet.kube.lease import Lease
from enginefleet.transport import serving
from enginefleet.transport.waiting import Changes, race

log = logging.getLogger(__name__)

_UNFIT_SECONDS, _FIT_SECONDS = 3, 120
"""Between examinations, for each namespace."""


@dataclass(frozen=True)
class Options:
    images: ImageSource
    namespaces: tuple[str, ...] = ()
    """None means all."""
    lease: tuple[str, str] | None = None
    """Its namespace and name."""
    listen: tuple[str, int] | None = None


class Process:
    def __init__(self, options: Options, kube: Kube, lease: Lease | None) -> None:
        self._options = options
        self._kube = kube
        self._lease = lease
        self._fitness: Fitness | None = None
        self._changes = Changes()
        self._doubts = Changes()

    def application(self) -> web.Application:
        """A standby is ready too, or a Deployment of two could never be rolled out."""
        return serving.application(
            lambda _: None, ready=lambda: self._fitness is not None and not self._fitness.problem
        )

    async def run(self) -> None:
        await race(self._keep_examining(), self._keep_standing())

    @property
    def _namespaces(self) -> tuple[str, ...]:
        return self._fitness.namespaces if self._fitness else ()

    async def _keep_examining(self) -> NoReturn:
        options = self._options
        while True:
            try:
                fitness = await examine(self._kube, options.namespaces, options.lease)
            except KubeError as error:
                fitness = Fitness(f"cannot examine the cluster: {error}", self._namespaces)
            if fitness != self._fitness:
                if fitness.problem:
                    log.error("%s", fitness.problem)
                else:
                    log.info("the CRDs and permissions are in order")
                self._fitness = fitness
                self._changes.notify()
            pause = (_UNFIT_SECONDS if fitness.problem else _FIT_SECONDS) * (len(options.namespaces) or 1)
            await race(asyncio.sleep(pause), self._doubts.next())

    async def _keep_standing(self) -> NoReturn:
        while True:
            await self._changes.until(lambda: self._namespaces)
            await race(self._stand(), self._changes.until(lambda: not self._namespaces))

    async def _stand(self) -> None:
        if (lease := self._lease) is None:
            await self._lead()
        log.info("standing by as %s", lease.identity)
        await lease.acquire()
        try:
            log.info("leading in term %d", lease.term)
            await race(self._lead(), lease.keep())
        finally:
            log.info("no longer leading")
            await lease.release()

    async def _lead(self) -> NoReturn:
        while True:
            served = self._namespaces
            await race(self._watch(served), self._changes.until(lambda: self._namespaces != served))  # noqa: B023

    async def _watch(self, namespaces: tuple[str, ...]) -> None:
        await watching.watch(self._options.images, namespaces, self._lease)
        self._doubts.notify()
        await asyncio.sleep(_UNFIT_SECONDS)


async def main(options: Options, terminated: Callable[[], Awaitable[object]]) -> None:
    async def until_terminated() -> None:
        await terminated()

    # A pass over 1,000 engines would otherwise set off a collection of all that the process holds.
    gc.freeze()
    gc.set_threshold(20_000)
    # Not the fleets' connections, behind whose requests a renewal could wait.
    async with aclosing(await Kube.connect()) as kube, AsyncExitStack() as stack:
        process = Process(options, kube, Lease(kube, *options.lease) if options.lease else None)
        if options.listen:
            host, port = options.listen
            await stack.enter_async_context(
                serving.listening(process.application(), port, grace_seconds=0.1, host=host)
            )
        await race(process.run(), until_terminated())
