"""The blocking client: the asynchronous one, on a thread of its own."""

import asyncio
import functools
import threading
import weakref
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Any, Concatenate, Literal, Self, Unpack, overload

from enginefleet.api.errors import InvalidRequestError
from enginefleet.api.publishing import Published
from enginefleet.client.conversation import AsyncConversation
from enginefleet.client.fleet import AsyncFleet, Connecting
from enginefleet.client.options import Scoring, Tokens
from enginefleet.client.pending import PendingPublish
from enginefleet.client.publishing import PublishOptions, Source, gpu_of_caller
from enginefleet.transport.waiting import cancel

if TYPE_CHECKING:
    from enginefleet.weights.naming import Weights


class _Thread:
    """An event loop that keeps running between calls."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._lock, self._is_closed = threading.Lock(), False
        self._thread = threading.Thread(target=self._loop.run_forever, name="enginefleet-client", daemon=True)
        self._thread.start()

    def run[T](self, call: Coroutine[object, object, T]) -> T:
        if threading.current_thread() is self._thread:
            call.close()
            raise RuntimeError("a callback cannot call its own Fleet, which waits for it")
        with self._lock:
            if self._is_closed:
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
        with self._lock:
            self._is_closed = True
        asyncio.run_coroutine_threadsafe(_finish(fleet), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


async def _finish(fleet: AsyncFleet | None) -> None:
    await cancel(*asyncio.all_tasks() - {asyncio.current_task()})
    if fleet:
        await fleet.close(wait=False)


class _Twin:
    """Stands for an asynchronous object."""

    _thread: _Thread
    _inner: Any


def _blocking[**P, T](
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[_Twin, P], T]:
    @functools.wraps(method)
    def call(twin: _Twin, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return twin._thread.run(method(twin._inner, *args, **kwargs))

    return call


def _direct[**P, T](method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[_Twin, P], T]:
    @functools.wraps(method)
    def call(twin: _Twin, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return method(twin._inner, *args, **kwargs)

    return call


class Conversation(_Twin):
    """`AsyncConversation` with blocking calls."""

    def __init__(self, fleet: _Twin, inner: AsyncConversation) -> None:
        self._fleet = fleet  # Which closes when nothing refers to it.
        self._thread = fleet._thread
        self._inner = inner

    generate = _blocking(AsyncConversation.generate)
    add = _direct(AsyncConversation.add)
    extend = _direct(AsyncConversation.extend)
    experience = _direct(AsyncConversation.experience)


def _conversing[**P](
    method: Callable[Concatenate[Any, P], AsyncConversation],
) -> Callable[Concatenate[_Twin, P], Conversation]:
    @functools.wraps(method)
    def call(twin: _Twin, /, *args: P.args, **kwargs: P.kwargs) -> Conversation:
        return Conversation(twin, method(twin._inner, *args, **kwargs))

    return call


def _connecting[**P](find: Callable[P, Coroutine[Any, Any, AsyncFleet]]) -> Callable[P, "Fleet"]:
    @functools.wraps(find)
    def call(*args: P.args, **kwargs: P.kwargs) -> "Fleet":
        finding = find(*args, **kwargs)
        fleet, thread = Fleet.__new__(Fleet), _Thread()
        try:
            fleet._adopt(thread.run(finding), thread)
        except BaseException:
            thread.stop()
            raise
        return fleet

    return call


class Fleet(_Twin):
    """`AsyncFleet` with blocking calls, which any number of threads may make at once."""

    _inner: AsyncFleet

    def __init__(self, url: str, *, token: str, **options: Unpack[Connecting]) -> None:
        self._adopt(AsyncFleet(url, token=token, **options), _Thread())

    def _adopt(self, fleet: AsyncFleet, thread: _Thread) -> None:
        self._inner = fleet
        self._thread = thread
        self._stop = weakref.finalize(self, thread.stop, fleet)
        self.url = fleet.url
        self.tag = fleet.tag
        self.counters = fleet.counters

    from_cluster = staticmethod(_connecting(AsyncFleet.from_cluster))
    generate = _blocking(AsyncFleet.generate)
    chat = _blocking(AsyncFleet.chat)
    conversation = _conversing(AsyncFleet.conversation)
    to_experience = _blocking(AsyncFleet.to_experience)
    encode = _blocking(AsyncFleet.encode)
    word_array = _blocking(AsyncFleet.word_array)
    pending = _blocking(AsyncFleet.pending)
    abort = _blocking(AsyncFleet.abort)
    dry_run = _blocking(AsyncFleet.dry_run)
    verify = _blocking(AsyncFleet.verify)

    @property
    def token(self) -> str:
        return self._inner.token

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self.close(wait=error is None)

    def close(self, *, wait: bool = True) -> None:
        """See `AsyncFleet.close`."""
        try:
            if wait and self._stop.alive:
                self._thread.run(self._inner._succession.finish())
        finally:
            self._stop()

    @property
    def version(self) -> int | None:
        """The version that the fleet serves, or None before its first."""
        return self._thread.run(self._inner.version())

    # A type checker cannot follow overloads through `_blocking`.
    @overload
    def logprobs(self, tokens: Sequence[Tokens], **options: Unpack[Scoring]) -> list[list[float]]: ...
    @overload
    def logprobs(self, tokens: Tokens, **options: Unpack[Scoring]) -> list[float]: ...
    def logprobs(self, tokens: Any, **options: Unpack[Scoring]) -> Any:
        """See `AsyncFleet.logprobs`."""
        return self._thread.run(self._inner.logprobs(tokens, **options))

    @overload
    def publish(
        self,
        weights: "Weights | Source",
        *,
        version: int,
        wait: Literal[True] = True,
        **options: Unpack[PublishOptions],
    ) -> Published: ...
    @overload
    def publish(
        self,
        weights: "Weights | Source",
        *,
        version: int,
        wait: Literal[False],
        **options: Unpack[PublishOptions],
    ) -> PendingPublish: ...
    def publish(
        self,
        weights: "Weights | Source",
        *,
        version: int,
        wait: bool = True,
        **options: Unpack[PublishOptions],
    ) -> Published | PendingPublish:
        """See `AsyncFleet.publish`."""
        return self._thread.run(self._inner._publish(weights, version, gpu_of_caller(weights), wait, options))
