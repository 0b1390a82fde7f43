"""Publishing a version: capture it, have the gateway record it, and wait until the fleet serves it."""

import asyncio
import socket
from collections.abc import Callable, Iterable
from functools import partial

import torch
from yarl import URL

from enginefleet.api import errors, publishing
from enginefleet.api.publishing import Published, Terms
from enginefleet.client.announcing import PATIENCE, Announcer
from enginefleet.client.snapshot import Snapshot
from enginefleet.client.supplier import Supplier
from enginefleet.transport.calls import TRANSFER
from enginefleet.transport.waiting import in_thread
from enginefleet.weights.naming import Convert, Match, Pairs, match
from enginefleet.weights.outline import Outline
from enginefleet.weights.store import reporting_full_disk

_HOLDERS: tuple[type, ...] = list, tuple, type({}.items())
"""Any other kind of pairs may make its tensors one at a time, or reuse them."""


def current_gpu() -> int | None:
    """The calling thread's GPU. Other threads start on GPU 0, whatever this one has chosen."""
    return torch.cuda.current_device() if torch.cuda.is_available() else None


class Publisher:
    def __init__(self, announcer: Announcer, address: str | None, toward: str) -> None:
        self._announcer = announcer
        self._gateway = announcer.gateway
        self._address = address
        self._toward = toward
        self._supplier = Supplier(announcer.gateway, announcer.trainer)
        self._spare: Snapshot | None = None
        """With `nccl`, the one before the last. A copy into new pages would take several times as long."""

    async def close(self) -> None:
        self._spare = None
        await self._supplier.close()

    async def dry_run(self, pairs: Pairs, convert: Convert | None, seconds: float) -> dict[str, str]:
        async with self._announcer.turn("the model was not described", seconds):
            _, outline = await self._announcer.patiently(self._prepare)
            return await _in_thread(
                lambda: {each.spec.name: each.given for each in match(pairs, outline, convert)}, None
            )

    async def publish(
        self,
        pairs: Pairs,
        version: int,
        *,
        rewind: bool,
        convert: Convert | None,
        seconds: float,
        gpu: int | None,
        captured: Callable[[], object],
    ) -> Published:
        async with self._announcer.turn(f"version {version} was not served", seconds):
            terms, outline = await self._announcer.patiently(self._prepare)
            rendezvous = None
            if terms.method == "nccl":
                address = self._address or await asyncio.to_thread(_own_address, self._toward)
                rendezvous = self._supplier.listen(address, terms.device, gpu, terms.rendezvous)
            self._announcer.waiting_for = "the weights to be copied"
            matches: Iterable[Match] = match(pairs, outline, convert)
            if isinstance(pairs, _HOLDERS) and not convert:
                matches = await _in_thread(partial(list, matches), gpu)
            snapshot = await self._capture(terms, outline, matches, gpu)
            captured()
            try:
                served = await self._announcer.announce(
                    version, rewind=rewind, digest=snapshot.digest, rendezvous=rendezvous
                )
            except errors.FleetError:
                await self._undo(snapshot)  # The fleet stays where it was, and may ask for that version.
                raise
            if terms.method == "nccl":
                self._spare = next((each for each in self._supplier.snapshots if each is not snapshot), None)
            self._supplier.offer(snapshot)
            return served

    async def _capture(
        self, terms: Terms, outline: Outline, matches: Iterable[Match], gpu: int | None
    ) -> Snapshot:
        supplier, spare, self._spare = self._supplier, self._spare, None
        for each in supplier.snapshots:
            if each.digest != terms.base and each.patch and each.patch[0].base == terms.base:
                await self._undo(each)  # The last publish timed out, and this one takes its place.
        if terms.method == "delta" and (snapshot := supplier.find(terms.base)):
            async with supplier.steady:
                await _in_thread(partial(snapshot.advance, matches), gpu)
            supplier.offer(snapshot)
            return snapshot
        # If this publish is refused, the fleet may still ask for the version that it serves or has pending.
        kept = [snapshot for snapshot in supplier.snapshots if snapshot.digest in terms.digests]
        supplier.offer(*kept)
        may_be_on_its_way = supplier.steady.locked()
        if spare and spare.outline is outline and terms.method == "nccl" and not may_be_on_its_way:
            fresh = spare
            await _in_thread(partial(fresh.retake, matches), gpu)
        else:
            spare, pinned = None, gpu is not None and terms.method == "delta"
            fresh = await _in_thread(partial(Snapshot, outline, matches, pinned=pinned), gpu)
        supplier.offer(fresh, *kept)
        return fresh

    async def _undo(self, snapshot: Snapshot) -> None:
        async with self._supplier.steady:
            await _in_thread(snapshot.undo, None)
        self._supplier.offer(*self._supplier.snapshots)

    async def _prepare(self) -> tuple[Terms, Outline]:
        terms = await self._gateway.call("GET", publishing.TERMS_PATH, Terms, timeout=PATIENCE)
        for each in self._supplier.snapshots:
            if terms.base in (each.digest, each.patch[0].base if each.patch else each.digest):
                return terms, each.outline
        query = {"base": terms.base or ""}
        return terms, await self._gateway.call(
            "GET", publishing.TEMPLATE_PATH, Outline, params=query, timeout=TRANSFER
        )


async def _in_thread[T](work: Callable[[], T], gpu: int | None) -> T:
    """Even if cancelled, this returns only when the thread is done with the trainer's tensors."""

    def run() -> T:
        if gpu is not None:
            torch.cuda.set_device(gpu)
            torch.cuda.synchronize()  # The optimizer may have run on another stream than this thread's.
        with reporting_full_disk("the trainer's temporary folder has no room for the patch; set TMPDIR"):
            return work()

    return await in_thread(run)


def _own_address(toward: str) -> str:
    """The address that this host has on its way to a URL. Connecting a UDP socket sends nothing."""
    url = URL(toward)
    try:
        family, kind, _, _, destination = socket.getaddrinfo(url.host, url.port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(destination)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise errors.GroupFailedError(
            f"cannot tell this trainer's address ({error}); pass master_address"
        ) from error
