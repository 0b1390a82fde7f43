"""A checkpoint as one HTTP body: the outline's length, the outline as JSON, and the tensors' bytes."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import aiohttp
from pydantic import ValidationError

from enginefleet.api.base import describe
from enginefleet.api.errors import CorruptCheckpointError
from enginefleet.weights.folder import CHUNK_BYTES
from enginefleet.weights.outline import MAX_OUTLINE_BYTES, Outline
from enginefleet.weights.store import Draft


async def encode(outline: Outline, data: Iterator[bytes | memoryview]) -> AsyncIterator[bytes | memoryview]:
    # The first read opens the file. It comes before any wait, in which the checkpoint could be evicted.
    chunk = next(data, None)
    head = (await asyncio.to_thread(outline.model_dump_json)).encode()
    yield len(head).to_bytes(8, "little") + head
    while chunk is not None:
        yield chunk
        chunk = await asyncio.to_thread(lambda: next(data, None))


async def decode(body: aiohttp.StreamReader, folder: Path) -> Draft:
    """Write a stream into an empty folder. The caller still has to check the draft's digest."""
    try:
        length = int.from_bytes(await body.readexactly(8), "little")
        if length > MAX_OUTLINE_BYTES:
            raise CorruptCheckpointError(
                f"the outline claims {length} bytes; the limit is {MAX_OUTLINE_BYTES}"
            )
        outline = await asyncio.to_thread(Outline.model_validate_json, await body.readexactly(length))
        draft = await asyncio.to_thread(Draft, folder, outline)
        for start in range(0, outline.nbytes, CHUNK_BYTES):
            chunk = await body.readexactly(min(CHUNK_BYTES, outline.nbytes - start))
            await asyncio.to_thread(draft.append, chunk)
    except asyncio.IncompleteReadError:
        raise CorruptCheckpointError("the checkpoint was cut short on its way") from None
    except ValidationError as error:
        raise CorruptCheckpointError(f"the outline is damaged: {describe(error)}") from None
    return draft
