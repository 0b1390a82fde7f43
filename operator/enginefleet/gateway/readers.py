"""Cutting off clients that do not read their streams. Nothing else ever waits for one."""

import asyncio
import time
from typing import NoReturn

STALL_SECONDS = 30.0
BACKLOG_BYTES = 256 << 20
"""For all readers together."""


class Readers:
    def __init__(self) -> None:
        self._behind: dict[asyncio.Transport, tuple[int, float]] = {}
        """The bytes that each has left to take, and when it last took some."""

    def wrote(self, transport: asyncio.Transport, size: int) -> None:
        left, since = self._behind.get(transport) or (0, time.monotonic())
        self._behind[transport] = left + size, since

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(0.25)
            self._sweep()

    def _sweep(self) -> None:
        now, behind = time.monotonic(), {}
        for transport, (before, since) in self._behind.items():
            if left := _left(transport):
                behind[transport] = left, now if left < before else since
        backlog = sum(left for left, _ in behind.values())
        for transport, (left, since) in sorted(behind.items(), key=lambda item: item[1][1]):
            if now - since < STALL_SECONDS and backlog <= BACKLOG_BYTES:
                break
            transport.abort()
            del behind[transport]
            backlog -= left
        self._behind = behind


def _left(transport: asyncio.Transport) -> int:
    try:
        return transport.get_write_buffer_size()
    except AttributeError:  # A TLS transport that has closed.
        return 0
