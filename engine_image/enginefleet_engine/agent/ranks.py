"""The ranks of an engine that run in this pod, and the steps that they take with this pod's files."""

import asyncio
import os
import secrets
import shutil
import socket
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp

from enginefleet.api.agent import EngineConfig
from enginefleet.api.errors import CannotSwapError, EngineFailedError
from enginefleet.api.names import POD_IP_ENV
from enginefleet.transport.ports import free_port
from enginefleet.transport.waiting import together
from enginefleet.weights.checkpoint import Checkpoint
from enginefleet.weights.folder import WEIGHTS_FILE
from enginefleet.weights.outline import Outline
from enginefleet.weights.reserves import SWAP_SHARE
from enginefleet.weights.store import Store, reporting_full_disk
from enginefleet_engine.agent import steps
from enginefleet_engine.agent.drafting import Drafting
from enginefleet_engine.agent.probe import excerpt, make_probe
from enginefleet_engine.agent.process import Process, spawned
from enginefleet_engine.agent.transfers import from_broadcast, scratch
from enginefleet_engine.drivers import DRIVERS
from enginefleet_engine.drivers.base import HOST, Driver, Meeting
from enginefleet_engine.plugin import orders
from enginefleet_engine.plugin.orders import Order, Outcome, Receive, Stage

Obtain = Callable[[str], Awaitable[Checkpoint]]


@dataclass
class Ranks:
    driver: Driver
    process: Process
    model: Path
    sockets: Path
    store: Store
    obtain: Obtain
    probes: AsyncExitStack
    probe: Checkpoint | None = None
    has_swapped: bool = False
    """Whether the last version was staged for a swap, so that the next one's edits are likely to be used."""
    drafting: Drafting = field(init=False)

    def __post_init__(self) -> None:
        self.drafting = Drafting(self.store, self._publishable, self._order)

    async def take(self, step: steps.Step) -> list[Outcome]:
        with reporting_full_disk():
            match step:
                case steps.Relayed():
                    return await self._order(step.order)
                case steps.Keep():
                    # The engine is up. The side files stay, since it may read them again.
                    (self.model / WEIGHTS_FILE).unlink(missing_ok=True)
                    self.process.note_healthy()
                case steps.Trace():
                    await self._order(Order(trace=(await self.obtain(step.digest)).outline.tensors))
                case steps.StageSwap():
                    await self._stage(step)
                case steps.Compare():
                    await self._compare(step)
                case steps.Fold():
                    for digest in step.digests:
                        await asyncio.to_thread((await self.obtain(digest)).fold)
                case steps.Link():
                    await self._link(step)
                case steps.JoinBroadcast():
                    await self._receive(step)
                case steps.JoinStock() | steps.TakeBatch() | steps.AdoptDraft() | steps.LeaveStock():
                    return await self.drafting.take(step)
        return []

    async def _publishable(self, base: str) -> Outline:
        return (await self.obtain(base)).outline.for_publishing(self.driver.config.dtype)

    async def _checkpoint(self, name: str) -> Checkpoint:
        if (digest := steps.probed(name)) is None:
            return await self.obtain(name)
        if self.probe is None:
            folder = await self.probes.enter_async_context(scratch(self.store))
            self.probe = await asyncio.to_thread(make_probe, await self.obtain(digest), folder)
        return self.probe

    async def _stage(self, step: steps.StageSwap) -> None:
        base, checkpoint = await self.obtain(step.base), await self._checkpoint(step.digest)
        self.has_swapped = False
        if (edits := await asyncio.to_thread(checkpoint.edits_from, base)) is None:
            raise CannotSwapError(f"more than {SWAP_SHARE:.0%} of the elements changed")
        await self._order(Order(stage=Stage(label=step.label, edits=edits)))
        self.has_swapped = checkpoint is not self.probe

    async def _compare(self, step: steps.Compare) -> None:
        checkpoint = await self._checkpoint(step.digest)
        async with scratch(self.store) as folder:
            if digest := steps.probed(step.digest):
                expected = checkpoint.edits_from(await self.obtain(digest))
            else:
                expected = await asyncio.to_thread(
                    excerpt, checkpoint, step.first, step.end, folder / "expected"
                )
            await self._order(Order(compare=expected))

    async def _link(self, step: steps.Link) -> None:
        checkpoint = await self._checkpoint(step.digest)
        if checkpoint is not self.probe:
            self.probe = None
            await self.probes.aclose()
        await asyncio.to_thread(checkpoint.fold)
        for earlier in self.sockets.glob(f"{orders.RELOAD_PREFIX}*"):
            earlier.unlink()
        (self.sockets / step.name).symlink_to(checkpoint.path)

    async def _receive(self, step: steps.JoinBroadcast) -> None:
        outline = await self._publishable(step.base)
        base = self.store.checkpoints.get(step.base) if self.has_swapped else None
        receive = Receive(
            epoch=step.epoch,
            rank_offset=step.rank_offset,
            address=os.environ[POD_IP_ENV],
            agent=self.sockets / f"agent-{secrets.token_hex(4)}",
            nbytes=outline.nbytes,
        )
        with socket.create_server(str(receive.agent), family=socket.AF_UNIX) as listener:
            listener.setblocking(False)
            try:
                await together(
                    self._order(Order(receive=receive)),
                    from_broadcast(self.store, listener, outline, step.digest, base),
                )
            except BaseException:
                with suppress(EngineFailedError, TimeoutError):
                    await asyncio.wait_for(self._order(Order(leave=step.epoch.key)), 5)
                raise
            finally:
                receive.agent.unlink(missing_ok=True)

    async def _order(self, order: Order) -> list[Outcome]:
        line = order.to_bytes() + b"\n"
        count = self.driver.config.shape.ranks_per_pod if self.driver.has_plugin else 0
        return await together(*(self._ask(rank, line) for rank in range(count)))

    async def _ask(self, rank: int, line: bytes) -> Outcome:
        try:
            reader, writer = await asyncio.open_unix_connection(
                orders.socket_path(self.sockets, rank), limit=1 << 26
            )
            with closing(writer):
                writer.write(line)
                outcome = Outcome.model_validate_json(await reader.readuntil(b"\n"))
        except (OSError, asyncio.IncompleteReadError) as error:
            raise EngineFailedError(f"the engine's worker {rank} does not answer: {error}") from error
        if outcome.failure:
            raise outcome.failure.to_error()
        return outcome


@asynccontextmanager
async def running_ranks(
    config: EngineConfig,
    meeting: Meeting,
    checkpoint: Checkpoint,
    store: Store,
    obtain: Obtain,
    session: aiohttp.ClientSession,
) -> AsyncIterator[Ranks]:
    """Ranks that are starting with the checkpoint's weights, and are gone when the block ends."""
    kind = DRIVERS[config.type]
    kind.check_installed()
    driver = kind(config, session, free_port(HOST), checkpoint.outline, meeting)
    async with AsyncExitStack() as stack:
        model = store.scratch()
        stack.push_async_callback(lambda: asyncio.to_thread(shutil.rmtree, model))
        with reporting_full_disk():
            await asyncio.to_thread(checkpoint.link_into, model)
        sockets = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="workers-")))
        variables = {orders.SOCKETS_ENV: str(sockets), orders.RANKS_ENV: str(config.shape.ranks_per_pod)}
        variables |= driver.credentials | ({orders.SWAP_ENV: "1"} if config.swaps else {})
        process = await stack.enter_async_context(
            spawned(driver.package, driver.command(model, sockets), driver.environment(config) | variables)
        )
        probes = await stack.enter_async_context(AsyncExitStack())
        ranks = Ranks(driver, process, model, sockets, store, obtain, probes)
        stack.callback(ranks.drafting.drop)
        yield ranks
