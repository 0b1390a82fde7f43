"""The blocking client: the asynchronous one, on a thread of its own."""

import asyncio
import threading
import weakref
from collections.abc import Coroutine, Sequence
from concurrent.futures import CancelledError
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar, Unpack

from enginefleet.api.errors import InvalidRequestError
from enginefleet.api.publishing import Published
from enginefleet.api.scheduling import DEFAULT_TIMEOUT_SECONDS
from enginefleet.client.experience import Experience
from enginefleet.client.fleet import AsyncFleet, Prompt, Publishing, Sampling, Source
from enginefleet.transport.waiting import cancel

if TYPE_CHECKING:
    from enginefleet.weights.naming import Convert, Weights

T = TypeVar("T")


class _Thread:
    """An event loop that keeps running between calls."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="enginefleet-client", daemon=True)
        self._thread.start()

    def run(self, call: Coroutine[object, object, T]) -> T:
        if self._loop.is_closed():
            call.close()
            raise InvalidRequestError("this Fleet has been closed")
        future = asyncio.run_coroutine_threadsafe(call, self._loop)
        try:
            return future.result()
        except CancelledError:
            raise InvalidRequestError("this Fleet was closed during the call") from None
        finally:
            future.cancel()  # After Ctrl-C, the engines should stop working on it.

    def stop(self, fleet: AsyncFleet | None = None) -> None:
        if threading.current_thread() is self._thread:
            # The garbage collector can run anywhere, and a thread cannot wait for itself.
            threading.Thread(target=self.stop, args=(fleet,), daemon=True).start()
            return
        self.run(_finish(fleet))
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


async def _finish(fleet: AsyncFleet | None) -> None:
    await cancel(*asyncio.all_tasks() - {asyncio.current_task()})
    if fleet:
        await fleet.close()


class Fleet:
    """`AsyncFleet` with blocking calls, which any number of threads may make at once."""

    def __init__(
        self,
        url: str,
        *,
        token: str,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        master_address: str | None = None,
    ) -> None:
        self._adopt(AsyncFleet(url, token=token, timeout=timeout, master_address=master_address), _Thread())

    @classmethod
    def from_cluster(
        cls,
        name: str,
        *,
        namespace: str | None = None,
        kubeconfig: str | Path | None = None,
        context: str | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        master_address: str | None = None,
    ) -> Self:
        """See `AsyncFleet.from_cluster`."""
        finding = AsyncFleet.from_cluster(
            name,
            namespace=namespace,
            kubeconfig=kubeconfig,
            context=context,
            timeout=timeout,
            master_address=master_address,
        )
        fleet, thread = cls.__new__(cls), _Thread()
        try:
            fleet._adopt(thread.run(finding), thread)
        except BaseException:
            thread.stop()
            raise
        return fleet

    def _adopt(self, fleet: AsyncFleet, thread: _Thread) -> None:
        self._fleet = fleet
        self._thread = thread
        self._close = weakref.finalize(self, thread.stop, fleet)
        self.url = fleet.url
        self.token = fleet.token

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """See `AsyncFleet.close`."""
        self._close()

    @property
    def version(self) -> int | None:
        """The version that the fleet serves, or None before its first."""
        return self._thread.run(self._fleet.version())

    def generate(
        self, prompts: Sequence[Prompt], *, timeout: float | None = None, **sampling: Unpack[Sampling]
    ) -> list[list[Experience]]:
        """See `AsyncFleet.generate`."""
        return self._thread.run(self._fleet.generate(prompts, timeout=timeout, **sampling))

    def publish(
        self, weights: "Weights | Source", *, version: int, **options: Unpack[Publishing]
    ) -> Published:
        """See `AsyncFleet.publish`."""
        return self._thread.run(self._fleet._prepare_publish(weights, version, options))

    def dry_run(self, weights: "Weights", *, convert: "Convert | None" = None) -> dict[str, str]:
        """See `AsyncFleet.dry_run`."""
        return self._thread.run(self._fleet.dry_run(weights, convert=convert))

    def verify(self) -> list[str]:
        """See `AsyncFleet.verify`."""
        return self._thread.run(self._fleet.verify())
