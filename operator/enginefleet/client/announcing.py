"""Having the gateway record a publication, and waiting until the fleet serves it."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

from enginefleet.api import errors
from enginefleet.api.agent import HEARTBEAT_SECONDS
from enginefleet.api.group import Rendezvous
from enginefleet.api.publishing import PUBLISH_PATH, Published, PublishReply, PublishRequest
from enginefleet.api.revision import Publication
from enginefleet.transport.calls import Peer, limit
from enginefleet.transport.waiting import deadline

PATIENCE = limit(6 * HEARTBEAT_SECONDS)
_RETRY_SECONDS = 0.25


class Announcer:
    """One trainer, in the fleet's eyes."""

    def __init__(self, gateway: Peer) -> None:
        self.gateway = gateway
        self.trainer = secrets.token_hex(8)
        self.waiting_for = ""
        self._turn = asyncio.Lock()
        self._accepted = False

    @asynccontextmanager
    async def turn(self, what: str, seconds: float) -> AsyncIterator[None]:
        def late() -> errors.FleetError:
            return errors.DeadlineExceededError(
                f"{what} within {seconds:g} s; waiting for {self.waiting_for}"
            )

        async with self._turn, deadline(seconds, late):
            self.waiting_for = "the gateway"
            yield

    async def announce(
        self,
        version: int,
        *,
        rewind: bool,
        digest: str | None = None,
        source: str | None = None,
        rendezvous: Rendezvous | None = None,
    ) -> Published:
        publication = Publication(
            id=secrets.token_hex(8), trainer=self.trainer, digest=digest, source=source, rewind=rewind
        )
        request = PublishRequest(
            version=version, publication=publication, rendezvous=rendezvous, continues=self._accepted
        )
        while not (served := await self.patiently(partial(self._ask, request))):
            request = request.replace(continues=True)
        return served

    async def patiently[T](self, call: Callable[[], Awaitable[T]]) -> T:
        """Every call is safe to repeat, so a lost gateway costs only time."""
        while True:
            try:
                return await call()
            except errors.UnavailableError as error:
                self.waiting_for = str(error)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _ask(self, request: PublishRequest) -> Published | None:
        reply = await self.gateway.call("POST", PUBLISH_PATH, PublishReply, request, timeout=PATIENCE)
        self._accepted = self._accepted or reply.served is None
        self.waiting_for = reply.waiting_for or self.waiting_for
        return reply.served
