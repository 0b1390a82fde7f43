"""Waiting for a change, for a deadline, and for requests to end."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress

from enginefleet.api.errors import FleetError


class Changes:
    """Wakes everybody who waits on some shared state."""

    def __init__(self) -> None:
        self._next = asyncio.Event()

    def notify(self) -> None:
        self._next.set()
        self._next = asyncio.Event()

    async def next(self) -> None:
        await self._next.wait()

    async def until[T](self, probe: Callable[[], T | None]) -> T:
        """The first true value of `probe`, which is asked now and after each change."""
        while not (value := probe()):
            await self.next()
        return value

    async def within[T](self, seconds: float, probe: Callable[[], T | None]) -> T | None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                return await self.until(probe)
        return None


class Gathering:
    """Has one action deal with all the news of a moment."""

    def __init__(self, act: Callable[[], None]) -> None:
        self._act = act
        self._timer: asyncio.TimerHandle | None = None

    def soon(self, seconds: float) -> None:
        if seconds < 0.001:  # No timer is finer.
            self.now()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(seconds, self.now)

    def now(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        self._act()


@asynccontextmanager
async def deadline(seconds: float, error: Callable[[], FleetError]) -> AsyncIterator[None]:
    """Cancel the block after `seconds`, and raise an error that can describe that moment."""
    try:
        async with asyncio.timeout(seconds) as scope:
            yield
    except TimeoutError:
        if scope.expired():
            raise error() from None
        raise


async def race(*runners: Coroutine[object, object, object]) -> None:
    """Run until the first one ends; cancel the others, wait for them, and raise what it raised."""
    tasks = [asyncio.create_task(runner) for runner in runners]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel(*tasks)
    for task in done:
        task.result()


async def together[T](*runners: Coroutine[object, object, T]) -> list[T]:
    """All their results. The first failure cancels the others, and is raised as it is."""
    tasks = [asyncio.create_task(runner) for runner in runners]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(*tasks)


async def in_thread[T](work: Callable[[], T], hurry: Callable[[], object] = lambda: None) -> T:
    """Even if cancelled, this ends only after the thread has. Then `hurry` is called first."""
    future = asyncio.ensure_future(asyncio.to_thread(work))
    try:
        await asyncio.wait([future])
        return future.result()
    finally:
        if not future.done():
            hurry()
            await asyncio.gather(future, return_exceptions=True)


async def cancel(*tasks: asyncio.Task[object]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


class Requests:
    """Running requests, which can be counted, waited for, and ended with a cause."""

    def __init__(self) -> None:
        self._causes: dict[asyncio.Timeout, FleetError | None] = {}
        self._ended = Changes()

    def __len__(self) -> int:
        return len(self._causes)

    @asynccontextmanager
    async def track(self) -> AsyncIterator[None]:
        scope = asyncio.timeout(None)
        try:
            async with scope:
                self._causes[scope] = None
                yield
        except TimeoutError:
            if cause := self._causes[scope]:
                raise type(cause)(*cause.args) from None
            raise
        finally:
            del self._causes[scope]
            self._ended.notify()

    def interrupt(self, cause: FleetError) -> None:
        for scope, earlier in self._causes.items():
            if earlier is None:
                self._causes[scope] = cause
                scope.reschedule(0)

    async def drain(self, seconds: float, cause: FleetError) -> None:
        """Wait for all requests to end, and interrupt those that are left after `seconds`."""
        if not await self._ended.within(seconds, lambda: not self._causes):
            self.interrupt(cause)
            await self._ended.until(lambda: not self._causes)
