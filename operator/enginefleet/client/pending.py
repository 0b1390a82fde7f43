"""A publish that goes on while the trainer does."""

import asyncio
from collections.abc import Generator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from enginefleet.api.errors import FleetError, InvalidRequestError
from enginefleet.api.publishing import Published


class PendingPublish:
    """Its weights are captured. Ask for its `result()`, or await it."""

    def __init__(self, version: int, task: asyncio.Task[Published]) -> None:
        self.version = version
        self.told = False
        """Whether a caller has got its outcome."""
        self._loop = task.get_loop()
        self._outcome = Future[Published]()
        self._outcome.set_running_or_notify_cancel()  # A waiter that is cancelled leaves it alone.
        task.add_done_callback(self._ended)

    def done(self) -> bool:
        return self._outcome.done()

    def result(self) -> Published:
        """Blocks until the fleet serves the version, or raises why it does not."""
        with suppress(RuntimeError):  # No loop runs on this thread.
            if not self.done() and asyncio.get_running_loop() is self._loop:
                raise InvalidRequestError(
                    "result() would block the publish that it waits for; await it instead"
                )
        self._outcome.exception()
        self.told = True
        return self._outcome.result()

    def __await__(self) -> Generator[Any, None, Published]:
        with suppress(Exception):  # It is raised below.
            yield from asyncio.wrap_future(self._outcome).__await__()
        return self.result()

    def _ended(self, task: asyncio.Task[Published]) -> None:
        if task.cancelled():
            message = f"the publish of version {self.version} was given up, and may still go live"
            self._outcome.set_exception(FleetError(message))
        elif error := task.exception():
            self._outcome.set_exception(error)
        else:
            self._outcome.set_result(task.result())
