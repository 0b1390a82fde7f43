"""Passing weights on to other agents: from the store, or byte by byte while they are still arriving."""

import asyncio
import os
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from enginefleet.transport.waiting import Changes
from enginefleet.weights import stream
from enginefleet.weights.store import Store
from enginefleet.weights.stream import Parcel

CHUNK_BYTES = 4 << 20

Body = AsyncIterator[bytes | memoryview]


class Segment(NamedTuple):
    file: Path
    start: int
    length: int


@dataclass
class Arrival:
    """A parcel on its way in. Its bytes fill the segments in order."""

    base: str | None
    head: bytes
    segments: list[Segment]
    received: int = 0
    latest: bytes = b""
    ended: bool = False
    changes: Changes = field(default_factory=Changes)

    def note(self, chunk: bytes) -> None:
        """These bytes are in their file now."""
        self.received, self.latest = self.received + len(chunk), chunk
        self.changes.notify()

    async def follow(self) -> Body:
        """The same body again. If the arrival breaks off, so does this, which the receiver notices."""
        with ExitStack() as stack:
            files = [stack.enter_context(segment.file.open("rb", buffering=0)) for segment in self.segments]
            yield self.head
            sent = 0
            for file, segment in zip(files, self.segments, strict=True):
                shift, end = segment.start - sent, sent + segment.length
                while sent < end:
                    await self.changes.until(lambda: self.received > sent or self.ended)  # noqa: B023
                    if self.received == sent:
                        return
                    length = min(self.received, end, sent + CHUNK_BYTES) - sent
                    if sent + len(self.latest) == self.received == sent + length:
                        yield self.latest  # A follower that keeps up needs no read.
                    else:
                        yield await asyncio.to_thread(os.pread, file.fileno(), length, sent + shift)
                    sent += length


class Relay:
    def __init__(self, store: Store, changes: Changes) -> None:
        self.store = store
        self._changes = changes
        self._arrivals: dict[str, Arrival] = {}

    @contextmanager
    def announcing(self, digest: str, arrival: Arrival) -> Iterator[None]:
        self._arrivals[digest] = arrival
        self._changes.notify()
        try:
            yield
        finally:
            if self._arrivals.get(digest) is arrival:
                del self._arrivals[digest]
            arrival.ended = True
            arrival.changes.notify()

    def offer(self, digest: str, held: Collection[str]) -> Body | None:
        """The smallest body that takes a peer with these checkpoints to the digest, if there is one yet."""
        if checkpoint := self.store.checkpoints.get(digest):
            if route := self.store.route(held, digest):
                base, patches = route
                parcel = Parcel(base=base, patch_sizes=tuple(path.stat().st_size for path in patches))
                return stream.encode(parcel, _concatenated(patches))
            return stream.encode(Parcel(outline=checkpoint.outline), checkpoint.data())
        arrival = self._arrivals.get(digest)
        return arrival.follow() if arrival and arrival.base in (None, *held) else None


def _concatenated(paths: list[Path]) -> Iterator[bytes]:
    with ExitStack() as stack:
        files = [stack.enter_context(path.open("rb")) for path in paths]
        yield from chain.from_iterable(iter(partial(file.read, CHUNK_BYTES), b"") for file in files)
