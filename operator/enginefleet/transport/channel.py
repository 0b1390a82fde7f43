"""Messages over a WebSocket. Those of one turn of the event loop travel in one frame."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NoReturn, TypedDict

import msgspec
from aiohttp import ClientWebSocketResponse, WSMsgType, web

from enginefleet.transport.waiting import race


class _Options(TypedDict):
    heartbeat: float
    max_msg_size: int


SOCKET_OPTIONS = _Options(heartbeat=30, max_msg_size=0)
"""The heartbeat ends a connection whose other side reads nothing, and so bounds what piles up for it."""


class Channel[In, Out]:
    def __init__(
        self, socket: web.WebSocketResponse | ClientWebSocketResponse, decode: Callable[[bytes], list[In]]
    ) -> None:
        self._socket = socket
        self._decode = decode
        self._outbox: list[Out] = []
        self._filled = asyncio.Event()

    def send(self, message: Out) -> None:
        if not self._outbox:
            self._filled.set()
        self._outbox.append(message)

    async def run(self, receive: Callable[[list[In]], Awaitable[None]]) -> None:
        """Until the connection ends."""
        try:
            await race(self._read(receive), self._write())
        except ConnectionError:
            return

    async def _read(self, receive: Callable[[list[In]], Awaitable[None]]) -> None:
        while (frame := await self._socket.receive()).type is WSMsgType.BINARY:
            await receive(self._decode(frame.data))

    async def _write(self) -> NoReturn:
        while True:
            await self._filled.wait()
            self._filled.clear()
            messages, self._outbox = self._outbox, []
            await self._socket.send_bytes(msgspec.msgpack.encode(messages))
