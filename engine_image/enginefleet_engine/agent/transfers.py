"""The ways in which a checkpoint reaches this pod. Each ends in the store, checked against its digest."""

import asyncio
import shutil
import socket
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

import aiohttp

from enginefleet.api.agent import CHECKPOINT_PATH
from enginefleet.api.errors import (
    CorruptCheckpointError,
    CorruptPatchError,
    WrongBaseError,
)
from enginefleet.transport.calls import TRANSFER, Peer
from enginefleet.transport.waiting import in_thread
from enginefleet.weights import intake, stream
from enginefleet.weights.checkpoint import FOLD_DEPTH, Checkpoint
from enginefleet.weights.folder import read_folder
from enginefleet.weights.outline import Outline
from enginefleet.weights.store import Draft, Store, append, check_room, reporting_full_disk
from enginefleet_engine.agent import child
from enginefleet_engine.agent.leftovers import Leftovers
from enginefleet_engine.agent.relay import CHUNK_BYTES, Arrival, Relay, Segment
from enginefleet_engine.plugin import handover

_HOP_BYTES = 256 << 10
_MAX_DEPTH = 8
"""Patches are folded between updates. If a trainer leaves no time for that, an update waits for it here."""
_leftovers: WeakKeyDictionary[Store, dict[str, Leftovers]] = WeakKeyDictionary()
"""Models' and adapters' apart, since a new adapter does not replace a model."""


async def from_source(
    store: Store, source: str, digest: str | None, *, adapter: bool = False
) -> tuple[Checkpoint, str]:
    """Also returns the source as it was resolved. With `adapter`, it is a PEFT LoRA folder."""
    kind = "adapter" if adapter else "model"
    leftovers = _leftovers.setdefault(store, {}).setdefault(kind, Leftovers(remove_later))
    async with scratch(store) as folder:
        with leftovers.folder(source, store.scratch) as downloads:
            arguments = source, str(downloads), str(folder), kind
            fetched = await child.ask("enginefleet_engine.agent.fetching", *arguments)
        if digest not in (None, fetched["digest"]):
            raise CorruptCheckpointError(
                f"{source} no longer holds what this version was bound to; roll out a new version number"
            )
        outline = (await asyncio.to_thread(read_folder, folder)).outline
        return store.adopt(Checkpoint(folder, outline, fetched["digest"])), fetched["pinned"]


async def from_peer(relay: Relay, peer: Peer, digest: str, *, edits: bool) -> Checkpoint:
    async def fetch(held: list[str]) -> Checkpoint:
        path, query = CHECKPOINT_PATH.format(digest=digest), [("held", each) for each in held]
        async with peer.open("GET", path, params=query, timeout=TRANSFER) as response:
            return await from_stream(relay, response.content, digest, edits=edits)

    try:
        return await fetch(list(relay.store.checkpoints))
    except CorruptPatchError:
        return await fetch([])  # It may be our own base that is damaged.


async def from_stream(relay: Relay, body: aiohttp.StreamReader, digest: str, *, edits: bool) -> Checkpoint:
    """With `edits`, applying a patch also spells it out for a swap, which saves a pass over the weights."""
    store, (parcel, head) = relay.store, await stream.read_parcel(body)
    async with scratch(store) as folder:
        if parcel.outline:
            draft = await asyncio.to_thread(Draft, folder, parcel.outline)
            arrival = Arrival(None, head, [Segment(draft.file, draft.start, parcel.outline.nbytes)])
            with relay.announcing(digest, arrival):
                await _fill(arrival, body, [draft.append])
                return _adopt(store, await asyncio.to_thread(draft.finish), digest)

        if (base := store.checkpoints.get(parcel.base or "")) is None:
            raise WrongBaseError(
                f"the patch starts from digest {parcel.base}, which this agent does not hold"
            )
        if sum(parcel.patch_sizes) > 2 * base.outline.nbytes + (1 << 20):
            raise CorruptPatchError(
                f"the patch claims {sum(parcel.patch_sizes)} bytes, far more than the weights have"
            )
        check_room(folder, sum(parcel.patch_sizes))
        async with scratch(store) as incoming:
            patches = [incoming / str(number) for number in range(len(parcel.patch_sizes))]
            for path in patches:
                path.touch()
            segments = [
                Segment(path, 0, size) for path, size in zip(patches, parcel.patch_sizes, strict=True)
            ]
            arrival = Arrival(base.digest, head, segments)
            with relay.announcing(digest, arrival):
                await _fill(arrival, body, [partial(append, path) for path in patches])
                if base.depth >= _MAX_DEPTH:
                    await asyncio.to_thread(base.fold)
                checkpoint = await asyncio.to_thread(base.derive, patches, folder, digest, edits=edits)
                store.remember(patches, base.outline)
                return store.adopt(checkpoint)


async def _fill(
    arrival: Arrival, body: aiohttp.StreamReader, sinks: Sequence[Callable[[bytes], None]]
) -> None:
    for segment, sink in zip(arrival.segments, sinks, strict=True):
        left = segment.length
        while left:
            # Little enough that a chain of agents adds little delay; more if more is already here.
            chunk = await stream.read(body, min(left, _HOP_BYTES))
            chunk += body.read_nowait(min(left, CHUNK_BYTES) - len(chunk)) if left > len(chunk) else b""
            await asyncio.to_thread(sink, chunk)
            left -= len(chunk)
            arrival.note(chunk)


async def from_broadcast(
    store: Store, listener: socket.socket, outline: Outline, digest: str, base: Checkpoint | None
) -> None:
    """Take what a worker hands over. If it breaks off, this just returns: the worker knows the cause."""
    worker, _ = await asyncio.get_running_loop().sock_accept(listener)
    with worker, suppress(ConnectionError):
        worker.setblocking(True)
        blocks = handover.arriving(worker, outline)
        async with scratch(store) as folder:
            # Edits are too large to pile up, and writing the version whole does what a late fold would.
            if base and base.outline == outline and base.depth <= FOLD_DEPTH:
                keep = partial(intake.store_against, blocks, base, folder)
            else:
                keep = partial(intake.store_whole, blocks, outline, folder)
            # Closing the socket would not wake the thread.
            _adopt(store, await in_thread(keep, partial(worker.shutdown, socket.SHUT_RDWR)), digest)


def _adopt(store: Store, checkpoint: Checkpoint, digest: str) -> Checkpoint:
    if checkpoint.digest != digest:
        raise CorruptCheckpointError(
            f"the weights that arrived have digest {checkpoint.digest}, not {digest}"
        )
    return store.adopt(checkpoint)


@asynccontextmanager
async def scratch(store: Store) -> AsyncIterator[Path]:
    with reporting_full_disk():
        folder = store.scratch()
        try:
            yield folder
        finally:
            remove_later(folder)


def remove_later(folder: Path) -> None:
    asyncio.get_running_loop().run_in_executor(None, shutil.rmtree, folder, True)


def evict(store: Store, *, keep: Collection[str | None]) -> bool:
    """Returns whether there was anything else."""
    folders = store.evict(keep=keep)
    for folder in folders:
        remove_later(folder)
    return bool(folders)
