"""The ways in which a checkpoint reaches this pod. Each ends in the store, checked against its digest."""

import asyncio
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp

from enginefleet.api.agent import CHECKPOINT_PATH, Epoch
from enginefleet.api.errors import CorruptCheckpointError, EngineFailedError
from enginefleet.transport.calls import TRANSFER, Peer
from enginefleet.weights import stream
from enginefleet.weights.folder import read_folder
from enginefleet.weights.outline import Outline
from enginefleet.weights.store import Checkpoint, Draft, Store, reporting_full_disk
from enginefleet_engine.agent import child
from enginefleet_engine.agent.engine import Engine
from enginefleet_engine.plugin.orders import Order, Receive


async def from_source(store: Store, source: str, digest: str | None) -> tuple[Checkpoint, str]:
    """Also returns the source as it was resolved."""
    async with _scratch(store) as downloads, _scratch(store) as folder:
        fetched = await child.ask("enginefleet_engine.agent.fetching", source, str(downloads), str(folder))
        if digest not in (None, fetched["digest"]):
            raise CorruptCheckpointError(
                f"{source} no longer holds what this version was bound to; roll out a new version number"
            )
        outline = (await asyncio.to_thread(read_folder, folder)).outline
        return store.adopt(folder, outline, fetched["digest"]), fetched["pinned"]


async def from_peer(store: Store, peer: Peer, digest: str) -> Checkpoint:
    async with peer.open("GET", CHECKPOINT_PATH.format(digest=digest), timeout=TRANSFER) as response:
        return await from_stream(store, response.content, digest)


async def from_stream(store: Store, body: aiohttp.StreamReader, digest: str) -> Checkpoint:
    async with _scratch(store) as folder:
        return await _seal(store, await stream.decode(body, folder), digest)


async def from_group(
    store: Store,
    engine: Engine,
    outline: Outline,
    digest: str,
    *,
    epoch: Epoch,
    rank_offset: int,
    address: str,
) -> Checkpoint:
    async with _scratch(store) as folder:
        draft = await asyncio.to_thread(Draft, folder, outline)
        receive = Receive(
            epoch=epoch,
            rank_offset=rank_offset,
            address=address,
            file=draft.file,
            start=draft.start,
            nbytes=outline.nbytes,
        )
        try:
            await engine.order(Order(receive=receive))
        except BaseException:
            with suppress(EngineFailedError, TimeoutError):
                await asyncio.wait_for(engine.order(Order(leave=epoch.key)), 5)
            raise
        return await _seal(store, draft, digest)


async def _seal(store: Store, draft: Draft, digest: str) -> Checkpoint:
    if (found := await asyncio.to_thread(draft.digest)) != digest:
        raise CorruptCheckpointError(f"the weights that arrived have digest {found}, not {digest}")
    return store.adopt(draft.folder, draft.outline, digest)


@asynccontextmanager
async def _scratch(store: Store) -> AsyncIterator[Path]:
    with reporting_full_disk():
        folder = store.scratch()
        try:
            yield folder
        finally:
            remove_later(folder)


def remove_later(folder: Path) -> None:
    asyncio.get_running_loop().run_in_executor(None, shutil.rmtree, folder, True)
