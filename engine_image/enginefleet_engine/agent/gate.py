"""Which requests may reach the engine, and which weights each of them has met."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext

from enginefleet.api.channel import Call
from enginefleet.api.errors import EngineFailedError, GenerationAbortedError, UnavailableError
from enginefleet.api.revision import Stamp
from enginefleet.transport.waiting import Changes, Requests
from enginefleet_engine.agent.adapters import Adapters
from enginefleet_engine.drivers.base import Driver


class Gate:
    def __init__(self, adapters: Adapters, on_failure: Callable[[], None]) -> None:
        self.adapters = adapters
        self.answered = self.failed = 0
        """The requests since the last commit."""
        self._on_failure = on_failure
        self.requests = Requests()
        self.live: Stamp | None = None
        self.floor = 0
        self.draining = False
        self._driver: Driver | None = None
        self._held = False
        self._released = Changes()
        self._exact = Requests()
        """Those that demand the live version."""
        self._met: dict[int, list[Stamp]] = {}

    @property
    def is_open(self) -> bool:
        return bool(self._driver and self.live and self.live.serial >= self.floor and not self.draining)

    def open(self, driver: Driver) -> None:
        self._driver = driver

    def close(self) -> None:
        self._driver = None

    @contextmanager
    def held(self) -> Iterator[None]:
        """Make new requests wait, so that none is salted for weights that are being replaced."""
        self._held = True
        try:
            yield
        finally:
            self._held = False
            self._released.notify()

    def announce(self, stamp: Stamp) -> None:
        """Tell the running requests of new weights, before the engine makes a token with them."""
        for stamps in self._met.values():
            stamps.append(stamp)
        self._exact.interrupt(
            GenerationAbortedError(f"version {stamp.version} came before the request had ended")
        )

    @asynccontextmanager
    async def admit(self, call: Call) -> AsyncIterator[tuple[Driver, list[Stamp]]]:
        """Let a request in. The list starts with the live weights and grows with every commit."""
        await self._released.until(lambda: not self._held)
        if not (self._driver and self.live and self.is_open and self.live.serial >= call.min_serial):
            raise UnavailableError("this engine is starting, stopping or behind the fleet's version")
        if self.live.version < call.min_version or call.version not in (None, self.live.version):
            raise UnavailableError(
                f"this engine serves version {self.live.version}, which the request rules out"
            )
        stamps = [self.live]
        self._met[id(stamps)] = stamps
        try:
            async with self.requests.track(), nullcontext() if call.version is None else self._exact.track():
                yield self._driver, stamps
            self.answered += 1
        except EngineFailedError:
            self.failed += 1
            self._on_failure()
            raise
        finally:
            del self._met[id(stamps)]
