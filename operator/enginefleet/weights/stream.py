"""A checkpoint as one HTTP body: a parcel's length, the parcel, packed, and the bytes that it announces."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Self

import aiohttp
from pydantic import Field, model_validator

from enginefleet.api.base import Model
from enginefleet.api.errors import CorruptCheckpointError
from enginefleet.api.revision import Digest
from enginefleet.weights.outline import Outline
from enginefleet.weights.packing import MAX_HEADER_BYTES, pack, unpack

MAX_PATCHES = 32


class Parcel(Model):
    """Either all tensors' bytes, or patches that lead on from a base which the receiver holds."""

    outline: Outline | None = None
    base: Digest | None = None
    patch_sizes: tuple[Annotated[int, Field(gt=0)], ...] = Field((), max_length=MAX_PATCHES)

    @model_validator(mode="after")
    def _is_one_kind(self) -> Self:
        if bool(self.outline) == bool(self.base) or bool(self.base) != bool(self.patch_sizes):
            raise ValueError("it must have either an outline, or a base and patches")
        return self


async def encode(parcel: Parcel, data: Iterator[bytes | memoryview]) -> AsyncIterator[bytes | memoryview]:
    # The first read opens the files. It comes before any wait, in which they could be evicted.
    chunk = next(data, None)
    head = await asyncio.to_thread(pack, parcel)
    yield len(head).to_bytes(8, "little") + head
    while chunk is not None:
        yield chunk
        chunk = await asyncio.to_thread(_gather, data)


def _gather(data: Iterator[bytes | memoryview]) -> bytes | memoryview | None:
    """Small pieces are joined, since each costs a change of threads."""
    pieces, size = [], 0
    while size < 1 << 18 and (piece := next(data, None)) is not None:
        pieces.append(piece)
        size += len(piece)
    return pieces[0] if len(pieces) == 1 else b"".join(pieces) or None


async def read_parcel(body: aiohttp.StreamReader) -> tuple[Parcel, bytes]:
    """The parcel, and the bytes that it was read from."""
    prefix = await read(body, 8)
    if (length := int.from_bytes(prefix, "little")) > MAX_HEADER_BYTES:
        raise CorruptCheckpointError(f"the outline claims {length} bytes; the limit is {MAX_HEADER_BYTES}")
    head = await read(body, length)
    try:
        return await asyncio.to_thread(unpack, head, Parcel), prefix + head
    except ValueError as error:
        raise CorruptCheckpointError(f"the outline is damaged: {error}") from None


async def read(body: aiohttp.StreamReader, length: int) -> bytes:
    try:
        return await body.readexactly(length)
    except asyncio.IncompleteReadError:
        raise CorruptCheckpointError("the weights were cut short on their way") from None
