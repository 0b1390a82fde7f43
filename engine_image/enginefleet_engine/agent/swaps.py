"""Swapping on one run of an engine: proving that it may, staging for it, and verifying its live weights."""

import asyncio
import bisect
import logging
import math
import secrets
from contextlib import suppress

from enginefleet.api.errors import (
    CannotSwapError,
    DiskFullError,
    LoadFailedError,
    UnavailableError,
    WeightsDivergedError,
)
from enginefleet.api.generation import GenerateRequest, Sample
from enginefleet.api.revision import Stamp
from enginefleet.weights.checkpoint import Checkpoint
from enginefleet_engine.agent import sampling, steps
from enginefleet_engine.agent.engine import Engine
from enginefleet_engine.agent.probe import PROBE_BITS
from enginefleet_engine.drivers.base import label_of
from enginefleet_engine.plugin.orders import Order

log = logging.getLogger(__name__)

_PROBE = Stamp(version=0, serial=-1)
_PROBE_REQUEST = GenerateRequest(prompt=list(range(10, 18)), max_tokens=2, temperature=0, ignore_eos=True)
_RELOAD_REFUSED = DiskFullError, LoadFailedError, UnavailableError
_VERIFIED_AT_ONCE = 64 << 20


class Swaps:
    def __init__(self, engine: Engine) -> None:
        self.obstacle: str | None = "swapping is off"
        """Why this engine reloads every version, if it does."""
        self.turn = asyncio.Lock()
        """Held while the live weights are read or changed."""
        self._engine = engine
        self._prepared: tuple[str, Stamp, str | None] | None = None
        self._fingerprints: list[dict[str, str]] = []

    async def prove(self, checkpoint: Checkpoint) -> None:
        """Before the engine serves: swap a probe in, and compare the result with the engine's own reload.

        Back ends reorder or derive tensors after loading, which a check through our own map would not notice.
        """
        outline, reloaded = checkpoint.outline, False
        try:
            if outline.config.get("quantization_config") or any(
                t.dtype not in PROBE_BITS for t in outline.tensors
            ):
                raise CannotSwapError("the checkpoint is quantised, or has integer tensors")
            reloaded = True  # Even tracing runs the engine's loader, so the weights are restored in any case.
            await self._engine.take(steps.Trace(digest=checkpoint.digest))
            await self._probe(checkpoint)
        except (CannotSwapError, WeightsDivergedError, *_RELOAD_REFUSED) as error:
            self.obstacle = str(error)
        else:
            self.obstacle = None
        if reloaded:
            await self._reload(checkpoint.digest)
        if self.obstacle:
            log.warning("this engine will reload each version: %s", self.obstacle)
        await self.note_reload()

    async def prepare(self, live: Checkpoint, checkpoint: Checkpoint, stamp: Stamp) -> str | None:
        """Stage a swap on every rank, holding `turn`. Returns why that cannot be, if it cannot."""
        if self._prepared is None or self._prepared[:2] != (live.digest, stamp):
            self._prepared = None
            try:
                await self._stage(live, checkpoint, stamp)
                self._prepared = live.digest, stamp, None
            except CannotSwapError as error:
                # A reload needs the new files whole, and the old ones too in case it fails.
                await self._engine.take(steps.Fold(digests=(live.digest, checkpoint.digest)))
                self._prepared = live.digest, stamp, str(error)
        return self._prepared[2]

    async def confirm(self, stamp: Stamp) -> float:
        """The seconds for which a swap blocked the slowest rank."""
        return max(outcome.seconds for outcome in await self._engine.order(Order(confirm=label_of(stamp))))

    async def note_reload(self) -> None:
        """Without a map, the live weights can only be compared with what they were right after loading."""
        self._prepared, self._fingerprints = None, []
        if self.obstacle:
            with suppress(UnavailableError):
                self._fingerprints = await self._fingerprint(buffers=False)

    async def verify(self, live: Checkpoint, first: int) -> int | None:
        """Check some of the live weights from block `first` on, holding `turn`. Returns where to go on."""
        if self.obstacle:
            present = await self._fingerprint(buffers=False)
            self._fingerprints = self._fingerprints or present
            _same(self._fingerprints, present, "it was after loading")
            return None
        blocks = live.outline.blocks
        end = bisect.bisect(blocks, blocks[first].start + _VERIFIED_AT_ONCE, key=lambda block: block.start)
        try:
            await self._engine.take(steps.Compare(digest=live.digest, first=first, end=end))
        except CannotSwapError as error:
            self.obstacle = str(error)
            await self.note_reload()
        return end if end < len(blocks) else None

    async def _stage(self, live: Checkpoint, checkpoint: Checkpoint, stamp: Stamp) -> None:
        if self.obstacle:
            raise CannotSwapError(self.obstacle)
        if live.outline.tensors != checkpoint.outline.tensors:
            raise CannotSwapError("its tensors have other types than the served version's")
        await self._engine.take(
            steps.StageSwap(base=live.digest, digest=checkpoint.digest, label=label_of(stamp))
        )

    async def _probe(self, checkpoint: Checkpoint) -> None:
        engine, probe = self._engine, steps.probe_of(checkpoint.digest)
        await engine.take(steps.StageSwap(base=checkpoint.digest, digest=probe, label=label_of(_PROBE)))
        await engine.driver.label(_PROBE)
        await self.confirm(_PROBE)
        swapped, swapped_sample = await self._fingerprint(buffers=True), await self._sample()
        await self._reload(probe)
        _same(await self._fingerprint(buffers=True), swapped, "the engine's own reload makes it")
        sample = await self._sample()
        await engine.take(steps.Compare(digest=probe))  # The map has to hold after a reload too.
        close = all(
            math.isclose(a, b, abs_tol=1e-5)
            for a, b in zip(sample.logprobs, swapped_sample.logprobs, strict=True)
        )
        if sample.tokens != swapped_sample.tokens or not close:
            raise CannotSwapError("after a swap the engine computes other logits than after its own reload")

    async def _reload(self, digest: str) -> None:
        driver = self._engine.driver
        await driver.pause()
        try:
            await self._engine.load(digest)
        except _RELOAD_REFUSED:
            await driver.resume()  # Not when it has failed or is late, since it may then never answer.
            raise
        await driver.resume()

    async def _sample(self) -> Sample:
        prompt = _PROBE_REQUEST.prompt
        assert isinstance(prompt, list)
        return await sampling.sample(self._engine.driver, _PROBE_REQUEST, prompt, secrets.token_hex(8))

    async def _fingerprint(self, *, buffers: bool) -> list[dict[str, str]]:
        order = Order(hash="all" if buffers else "parameters")
        return [outcome.hashes for outcome in await self._engine.order(order)]


def _same(expected: list[dict[str, str]], found: list[dict[str, str]], reference: str) -> None:
    for rank, (wanted, hashes) in enumerate(zip(expected, found, strict=True)):
        for name in sorted(wanted.keys() | hashes.keys()):
            if wanted.get(name) != hashes.get(name):
                raise WeightsDivergedError(f"on rank {rank}, {name} is not what {reference}")
