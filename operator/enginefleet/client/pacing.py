"""When to ask again."""

import asyncio
import logging
import random
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

from enginefleet.api.errors import FleetError, InvalidRequestError, OverloadedError
from enginefleet.transport.waiting import cancel

log = logging.getLogger(__name__)

_WAVE_SECONDS = 0.25
_WAVE_GROWTH = 4


class Clock:
    """The event loop's. A test can put any object with these methods in its place."""

    def now(self) -> float:
        return asyncio.get_running_loop().time()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


@dataclass(frozen=True, kw_only=True)
class Retry:
    attempts: int = 3
    """For a request that meets a server's fault, or gets no samples."""
    patience: float | None = None
    """The seconds to wait for a gateway that is down or full. By default, the whole timeout."""
    delay: float = 0.25
    """The first pause. Each further one is twice as long."""
    max_delay: float = 5.0
    foreign: bool = False
    """Whether a reply that is meant for another client counts as a server's fault, or ends the call."""

    def __post_init__(self) -> None:
        if not (self.attempts >= 1 and 0 < self.delay <= self.max_delay and (self.patience or 0) >= 0):
            raise InvalidRequestError("Retry needs attempts >= 1, 0 < delay <= max_delay and patience >= 0")

    def pause(self, earlier: int, retry_after: float | None = None) -> float:
        """After that many earlier pauses. Jitter keeps a job's ranks from coming back all at once."""
        seconds = min(self.delay * 2.0 ** min(earlier, 64), self.max_delay)
        return max(seconds, retry_after or 0) * random.uniform(1, 1.5)


class Gate:
    """Holds all of a client's requests while the gateway is down or full.

    After each pause one goes ahead. Its reply may take minutes, so silence counts as success, and ever larger
    waves follow until one is refused. An outage thus costs a call per pause, however many requests wait.
    """

    def __init__(self, retry: Retry, clock: Clock) -> None:
        self.cause: FleetError | None = None
        """The last refusal, until a request succeeds."""
        self.since = 0.0
        """When the first of those came."""
        self._retry = retry
        self._clock = clock
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._opening: asyncio.Task[None] | None = None
        self._refused = False
        self._pauses = 0

    def refused(self, cause: FleetError) -> None:
        if self.cause is None:
            self.since = self._clock.now()
            level = logging.DEBUG if isinstance(cause, OverloadedError) else logging.WARNING
            log.log(level, "%s; trying again", cause)
        self.cause, self._refused = cause, True
        self._opening = self._opening or asyncio.create_task(self._open())

    def succeeded(self) -> None:
        self.cause, self._pauses = None, 0
        self._release(1)  # Into the place that has come free.

    async def enter(self) -> None:
        if self._opening:
            self._waiting.append(turn := asyncio.get_running_loop().create_future())
            await turn

    async def close(self) -> None:
        if self._opening:
            await cancel(self._opening)
        self._opening = None

    async def _open(self) -> None:
        wave = 1
        while True:
            if self._refused:
                self._pauses += 1
                retry_after = self.cause.retry_after if self.cause else None
                await self._clock.sleep(self._retry.pause(self._pauses - 1, retry_after))
                wave, self._refused = 1, False  # Those that came meanwhile belong to the last wave.
            self._release(wave)
            if not self._waiting:
                break
            await self._clock.sleep(_WAVE_SECONDS)
            wave *= _WAVE_GROWTH
        self._opening = None

    def _release(self, count: int) -> None:
        while count and self._waiting:
            with suppress(asyncio.InvalidStateError):  # It has given up.
                self._waiting.popleft().set_result(None)
                count -= 1
