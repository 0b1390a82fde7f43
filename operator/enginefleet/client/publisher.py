"""Publishing a version: capture it, have the gateway record it, and wait until the fleet serves it."""

import asyncio
import secrets
import socket
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

import torch
from yarl import URL

from enginefleet.api import errors, publishing
from enginefleet.api.agent import HEARTBEAT_SECONDS
from enginefleet.api.publishing import Published, PublishReply, PublishRequest, Terms
from enginefleet.api.revision import Publication
from enginefleet.client.snapshot import Weights, capture
from enginefleet.client.supplier import Supplier
from enginefleet.transport.calls import TRANSFER, Peer, limit
from enginefleet.transport.waiting import deadline
from enginefleet.weights.outline import Outline

T = TypeVar("T")

_RETRY_SECONDS = 0.25
_PATIENCE = limit(6 * HEARTBEAT_SECONDS)


def current_gpu() -> int | None:
    """The calling thread's GPU. Other threads start on GPU 0, whatever this one has chosen."""
    return torch.cuda.current_device() if torch.cuda.is_available() else None


class Publisher:
    def __init__(self, gateway: Peer, address: str | None, toward: str) -> None:
        self._gateway = gateway
        self._address = address
        self._toward = toward
        self._trainer = secrets.token_hex(8)
        self._supplier = Supplier(gateway, self._trainer)
        self._turn = asyncio.Lock()
        self._accepted = False
        self._waiting_for = ""

    async def close(self) -> None:
        await self._supplier.close()

    async def publish(
        self, weights: Weights, version: int, *, rewind: bool, seconds: float, gpu: int | None
    ) -> Published:
        def late() -> errors.FleetError:
            return errors.DeadlineExceededError(
                f"version {version} was not served within {seconds:g} s; waiting for {self._waiting_for}"
            )

        async with self._turn, deadline(seconds, late):
            self._waiting_for = "the gateway"
            terms, outline = await self._patiently(self._prepare)
            self._waiting_for = "the weights to be copied"
            snapshot = await asyncio.to_thread(capture, weights, outline, gpu)
            address = self._address or await asyncio.to_thread(_own_address, self._toward)
            request = PublishRequest(
                version=version,
                publication=Publication(
                    id=secrets.token_hex(8), trainer=self._trainer, digest=snapshot.digest, rewind=rewind
                ),
                rendezvous=self._supplier.listen(address, terms.device, gpu, terms.rendezvous),
                continues=self._accepted,
            )
            # If this publish is refused, the fleet may still ask for the one it serves or has pending.
            self._supplier.offer(snapshot, besides=terms.digests)
            while not (served := await self._patiently(partial(self._ask, request))):
                request = request.replace(continues=True)
            self._supplier.offer(snapshot)
            return served

    async def _ask(self, request: PublishRequest) -> Published | None:
        reply = await self._gateway.call(
            "POST", publishing.PUBLISH_PATH, PublishReply, request, timeout=_PATIENCE
        )
        self._accepted = self._accepted or reply.served is None
        self._waiting_for = reply.waiting_for or self._waiting_for
        return reply.served

    async def _prepare(self) -> tuple[Terms, Outline]:
        terms = await self._gateway.call("GET", publishing.TERMS_PATH, Terms, timeout=_PATIENCE)
        if terms.base in self._supplier.snapshots:
            return terms, self._supplier.snapshots[terms.base].outline
        query = {"base": terms.base or ""}
        return terms, await self._gateway.call(
            "GET", publishing.TEMPLATE_PATH, Outline, params=query, timeout=TRANSFER
        )

    async def _patiently(self, call: Callable[[], Awaitable[T]]) -> T:
        """Every call is safe to repeat, so a lost gateway costs only time."""
        while True:
            try:
                return await call()
            except errors.UnavailableError as error:
                self._waiting_for = str(error)
                await asyncio.sleep(_RETRY_SECONDS)


def _own_address(toward: str) -> str:
    """The address that this host has on its way to a URL. Connecting a UDP socket sends nothing."""
    url = URL(toward)
    try:
        family, kind, _, _, destination = socket.getaddrinfo(url.host, url.port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(destination)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise errors.GroupFailedError(
            f"cannot tell this trainer's address ({error}); pass master_address"
        ) from error
