"""A client's publishes follow one another, and tell how stale a version is."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import NamedTuple

from enginefleet.api.publishing import Published
from enginefleet.client.pending import PendingPublish
from enginefleet.transport.waiting import cancel

log = logging.getLogger(__name__)

Captured = Callable[[], object]
"""To be called when a publish has no more use for the trainer's tensors."""
Work = Callable[[BaseException | None, Captured], Coroutine[object, object, Published]]
"""A publish. It is given the error of the one before it, if nobody has been told, and has to raise that."""


class _Last(NamedTuple):
    pending: PendingPublish
    task: asyncio.Task[Published]
    rewind: bool


class Succession:
    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._last: _Last | None = None
        self._served = 0
        """A version that the fleet is known to have reached since the last rewind."""
        self._floor = 0
        """The version of the last rewind."""

    async def publish(
        self, version: int, work: Work, *, rewind: bool, wait: bool
    ) -> Published | PendingPublish:
        async with self._turn:
            earlier, captured = await self._settle(), asyncio.get_running_loop().create_future()
            task = asyncio.create_task(work(earlier, lambda: captured.set_result(None)))
            pending = PendingPublish(version, task)
            pending.told = wait
            try:
                await asyncio.wait([captured, task], return_when=asyncio.FIRST_COMPLETED)
            except asyncio.CancelledError:
                await cancel(task)
                raise
            if not captured.done():
                task.result()
            if rewind:
                self._served, self._floor = 0, version
            self._last = _Last(pending, task, rewind)
        if wait:
            return await task
        task.add_done_callback(lambda _: _log_failure(version, task))
        return pending

    async def least_version(self, max_staleness: int | None, demanded: int) -> int:
        """That a request may get. This waits for a publish that it depends on, so as to raise its error."""
        if self._last is None:
            return demanded
        pending, _, rewind = self._last
        fresh = 0 if max_staleness is None else max(pending.version - max_staleness, self._floor)
        # Until a rewind has completed, the fleet serves a higher number that is no newer.
        awaited = (rewind and (demanded or not pending.done())) or self._served < demanded <= pending.version
        if awaited or (max_staleness is not None and (rewind or fresh > self._served)):
            await pending
        return max(fresh, demanded)

    async def finish(self) -> None:
        """Wait for the last publish, and raise its error if nobody has been told."""
        if self._last and not self._last.pending.told and (error := await self._settle()):
            raise error

    async def abandon(self) -> None:
        if last := self._last:
            await cancel(last.task)
            if last.task.cancelled() and not last.pending.told:
                log.warning("closing before version %d is served", last.pending.version)
                last.pending.told = True

    async def _settle(self) -> BaseException | None:
        if self._last is None:
            return None
        pending, task, _ = self._last
        await asyncio.wait([task])
        error = asyncio.CancelledError() if task.cancelled() else task.exception()
        if error is None:
            self._served = pending.version
        told, pending.told = pending.told, True
        if error is None or told:
            return None
        error.add_note(f"This is of the publish of version {pending.version}, which ran in the background.")
        return error


def _log_failure(version: int, task: asyncio.Task[Published]) -> None:
    """At once, since the trainer may not ask for a long time."""
    if not task.cancelled() and (error := task.exception()):
        log.error("the publish of version %d failed: %s", version, error)
