"""Reading requests and writing whole replies, within one bound on the memory that they take together."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from aiohttp import StreamReader, web

from enginefleet.api import errors
from enginefleet.gateway import readers
from enginefleet.transport.serving import MAX_BODY_BYTES
from enginefleet.transport.waiting import deadline

HELD_BYTES = 256 << 20
"""Besides one largest body for each engine."""
_BODY_SECONDS = 60
_SLICE_BYTES = 1 << 16


class Bodies:
    def __init__(self, engines: Callable[[], int]) -> None:
        self.held = 0
        self._engines = engines
        self._arriving: set[StreamReader] = set()

    async def read(self, request: web.Request) -> bytes:
        content, stated = request.content, request.content_length or 0
        self._check_room(stated, stated)
        first = content.read_nowait()
        self._check_room(len(first), len(first))
        if content.at_eof():
            return first
        chunks, size = [first], len(first)
        self.held += size
        self._arriving.add(content)
        try:
            async with deadline(_BODY_SECONDS, _late):
                async for chunk in content.iter_any():
                    self._check_room(size + len(chunk), len(chunk))
                    chunks.append(chunk)
                    size += len(chunk)
                    self.held += len(chunk)
            return b"".join(chunks)
        finally:
            chunks.clear()  # An error's traceback would keep them.
            self.held -= size
            self._arriving.remove(content)

    @contextmanager
    def holding(self, body: bytes) -> Iterator[None]:
        self.held += len(body)
        try:
            yield
        finally:
            self.held -= len(body)

    async def stop_reading(self, _: web.Application) -> None:
        """A server that shuts down drops all further input."""
        for content in self._arriving:
            content.set_exception(errors.UnavailableError("this gateway is stopping; send the request again"))

    async def reply(self, request: web.Request, body: bytes, headers: dict[str, str]) -> web.StreamResponse:
        if len(body) <= _SLICE_BYTES:
            return web.Response(body=body, headers=headers, content_type="application/json")
        response = web.StreamResponse(headers=headers | {"Content-Type": "application/json"})
        response.content_length = len(body)
        try:
            with self.holding(body), suppress(ConnectionError):
                if request.transport:
                    request.transport.set_write_buffer_limits(_SLICE_BYTES)  # A stream may have lifted it.
                await response.prepare(request)
                for start in range(0, len(body), _SLICE_BYTES):
                    async with asyncio.timeout(readers.STALL_SECONDS):
                        await response.write(memoryview(body)[start : start + _SLICE_BYTES])
        except TimeoutError:
            if request.transport:
                request.transport.abort()
        return response

    def _check_room(self, size: int, more: int) -> None:
        if size > MAX_BODY_BYTES:
            raise errors.TooLargeError(f"the body is over {MAX_BODY_BYTES} bytes")
        if self.held + more > HELD_BYTES + MAX_BODY_BYTES * self._engines():
            raise errors.OverloadedError(f"pending requests and unread replies take {self.held >> 20} MiB")


def _late() -> errors.FleetError:
    return errors.InvalidRequestError(f"the body did not arrive within {_BODY_SECONDS} s")
