"""Choosing how a call of `publish` goes: from a source, from one process, or from several."""

import asyncio
from collections.abc import Coroutine
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from enginefleet.api.errors import InvalidRequestError
from enginefleet.api.publishing import Published
from enginefleet.client.announcing import Announcer
from enginefleet.client.options import check_names, whole_number
from enginefleet.client.pending import PendingPublish
from enginefleet.client.succession import Captured, Succession, Work
from enginefleet.transport.calls import Peer

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from enginefleet.client.publisher import Publisher
    from enginefleet.weights.naming import Convert, Weights

Source = str | Path


class PublishOptions(TypedDict, total=False):
    rewind: bool
    convert: "Convert | None"
    process_group: "ProcessGroup | None"
    timeout: float | None


class Publishing:
    def __init__(
        self, gateway: Peer, succession: Succession, address: str | None, toward: str, timeout: float
    ) -> None:
        self._timeout = timeout
        self._announcer = Announcer(gateway)
        self._succession = succession
        self._address = address
        self._toward = toward
        self._made: Publisher | None = None

    async def close(self) -> None:
        if self._made:
            await self._made.close()

    async def dry_run(self, weights: "Weights", convert: "Convert | None") -> dict[str, str]:
        from enginefleet.client.merging import unwrapped
        from enginefleet.client.ranks import placeholders

        return await self._publisher().dry_run(placeholders(unwrapped(weights)), convert, self._timeout)

    async def publish(
        self, weights: "Weights | Source", version: int, gpu: int | None, wait: bool, options: PublishOptions
    ) -> Published | PendingPublish:
        check_names("publish", options, PublishOptions)
        version = whole_number("version", version, 0)
        work: Work = (
            partial(self._source, str(weights), version, options)
            if isinstance(weights, str | Path)
            else partial(self._tensors, weights, version, options, gpu, wait)
        )
        return await self._succession.publish(version, work, rewind=options.get("rewind", False), wait=wait)

    async def _source(
        self,
        source: str,
        version: int,
        options: PublishOptions,
        earlier: BaseException | None,
        captured: Captured,
    ) -> Published:
        if earlier:
            raise earlier
        if unusable := [name for name in ("convert", "process_group") if options.get(name)]:
            raise InvalidRequestError(f"{unusable[0]} does not apply to a source")
        captured()
        async with self._announcer.turn(
            f"version {version} was not served", options.get("timeout") or self._timeout
        ):
            source = f"file://{source}" if source.startswith("/") else source
            return await self._announcer.announce(version, rewind=options.get("rewind", False), source=source)

    async def _tensors(
        self,
        weights: "Weights",
        version: int,
        options: PublishOptions,
        gpu: int | None,
        wait: bool,
        earlier: BaseException | None,
        captured: Captured,
    ) -> Published:
        from enginefleet.client import merging, ranks
        from enginefleet.weights.naming import Pairs

        seconds = options.get("timeout") or self._timeout

        def publish(pairs: Pairs, captured: Captured) -> Coroutine[object, object, Published]:
            return self._publisher().publish(
                pairs,
                version,
                rewind=options.get("rewind", False),
                convert=options.get("convert"),
                seconds=seconds,
                gpu=gpu,
                captured=captured,
            )

        pairs, group = merging.unwrapped(weights), options.get("process_group")
        if group is not None or ranks.is_sharded(
            pairs.stored if isinstance(pairs, merging.Merged) else pairs
        ):
            together = ranks.Ranks(pairs, group, gpu)
            await asyncio.to_thread(together.agree, earlier)
            return await (together.publish(publish) if wait else together.begin(publish, captured, seconds))
        if earlier:
            raise earlier
        return await publish(pairs, captured)

    def _publisher(self) -> "Publisher":
        from enginefleet.client.publisher import Publisher

        self._made = self._made or Publisher(self._announcer, self._address, self._toward)
        return self._made


def gpu_of_caller(weights: "Weights | Source") -> int | None:
    """A source is published without torch."""
    if isinstance(weights, str | Path):
        return None
    from enginefleet.client.publisher import current_gpu

    return current_gpu()
