"""A keyed work queue: passes for one key never overlap, wake-ups coalesce, and no key waits for another."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable, Hashable, Mapping
from contextlib import suppress

from enginefleet.kube.client import KubeError
from enginefleet.transport.waiting import cancel

log = logging.getLogger(__name__)

_MAX_RETRY_SECONDS = 30.0


class Queue[K: Hashable]:
    def __init__(
        self, work: Callable[[K], Awaitable[float | None]], about: Callable[[K], Mapping[str, object]]
    ) -> None:
        """`work` returns the seconds until it wants to run again unasked, or None if the key is gone.

        `about` gives the fields of a key's log lines.
        """
        self._work = work
        self._about = about
        self._woken: dict[K, asyncio.Event] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = False

    def wake(self, key: K) -> None:
        if self._closed:
            return
        if key not in self._woken:
            self._woken[key] = asyncio.Event()
            task = asyncio.create_task(self._run(key))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        self._woken[key].set()

    async def close(self) -> None:
        self._closed = True
        await cancel(*self._tasks)

    async def _run(self, key: K) -> None:
        woken, retry = self._woken[key], 0.05
        while True:
            woken.clear()
            try:
                pause, retry = await self._work(key), 0.05
            except Exception as error:
                pause = retry = min(2 * retry, _MAX_RETRY_SECONDS)
                if not isinstance(error, KubeError):
                    log.exception("%s: the pass failed", key, extra=self._about(key))
                elif error.status != 409:  # A conflict only means that the pass read something outdated.
                    log.warning("%s: %s", key, error, extra=self._about(key))
            if pause is None and not woken.is_set():
                del self._woken[key]
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(woken.wait(), (pause or 0) * random.uniform(1, 1.1))
