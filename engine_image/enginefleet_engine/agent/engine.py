"""One run of an engine, as its leader sees it: the ranks in its own pod, and those of its followers."""

import asyncio
import secrets
import time
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import NoReturn

import aiohttp

from enginefleet.api.agent import EngineConfig
from enginefleet.api.errors import EngineFailedError, FleetError, UnavailableError
from enginefleet.api.names import AGENT_PORT
from enginefleet.transport.calls import TRANSFER, ConnectionLost, Peer, http_url
from enginefleet.transport.holding import until_end
from enginefleet.transport.ports import free_port
from enginefleet.transport.waiting import deadline, race, together
from enginefleet.weights.checkpoint import Checkpoint
from enginefleet_engine.agent import steps
from enginefleet_engine.agent.context import Context
from enginefleet_engine.agent.ranks import Ranks, running_ranks
from enginefleet_engine.drivers.base import Meeting
from enginefleet_engine.plugin.orders import RELOAD_PREFIX, Order, Outcome

_CHECK_SECONDS = 5
_SILENCE_SECONDS = 60


class _Follower:
    def __init__(self, rank: int, peer: Peer) -> None:
        self._rank = rank
        self._peer = peer
        self.started = asyncio.Event()

    async def run(self, run: steps.Run) -> NoReturn:
        """Raises with the cause when its ranks have ended. Cancelling this ends them."""
        body = run.replace(meeting=run.meeting.replace(node_rank=self._rank)).model_dump_json().encode()
        while not self.started.is_set():
            try:
                async with self._peer.open("POST", steps.RUN_PATH, data=body, timeout=TRANSFER) as response:
                    if failure := await until_end(response, steps.STARTED, self.started.set):
                        raise self._blamed(failure)
            except ConnectionLost:
                # Its container may be starting, or waiting to restart.
                await asyncio.sleep(0 if self.started.is_set() else 0.5)
        raise self._blamed(EngineFailedError("its agent has gone"))

    async def take(self, step: steps.Step) -> Sequence[Outcome]:
        try:
            return (
                await self._peer.call("POST", steps.STEP_PATH, steps.StepReply, steps.StepRequest(step=step))
            ).outcomes
        except ConnectionLost as error:
            raise self._blamed(EngineFailedError(str(error))) from error

    def _blamed(self, error: FleetError) -> FleetError:
        return type(error)(f"the pod of node rank {self._rank}: {error}")


class Engine:
    def __init__(self, own: Ranks, followers: Sequence[_Follower]) -> None:
        self.driver = own.driver
        self.incarnation = secrets.token_hex(4)
        self.ranks = own.driver.config.shape.ranks
        self._own = own
        self._followers = followers
        self._loading = False

    async def started(self) -> None:
        await asyncio.wait([self.driver.reading])  # If the files are bad, the engine will say it better.
        while not await self._responds():
            await asyncio.sleep(0.25)
        await self._tidy()

    async def take(self, step: steps.Step) -> list[Outcome]:
        """Have every pod take a step. The first failure ends the wait."""
        results = await together(self._own.take(step), *(each.take(step) for each in self._followers))
        return [outcome for outcomes in results for outcome in outcomes]

    async def order(self, order: Order) -> list[Outcome]:
        return await self.take(steps.Relayed(order=order))

    async def load(self, digest: str) -> None:
        """Replace the weights of a paused engine. After LoadFailedError they may be mixed."""
        name = RELOAD_PREFIX + secrets.token_hex(4)
        self._loading = True  # A load blocks the engine for as long as it takes, and has its own deadline.
        try:
            await self.take(steps.Link(digest=digest, name=name))
            await self.driver.load(self._own.sockets / name)
            # An engine's answer may cover only its first stage, or its first copy of the model.
            await self.order(Order(loaded=name))
        finally:
            self._loading = False

    async def until_silent(self) -> NoReturn:
        heard = time.monotonic()
        while time.monotonic() - heard < _SILENCE_SECONDS:
            await asyncio.sleep(_CHECK_SECONDS)
            if self._loading:  # No tidying, which would forget what the engine has logged about the load.
                heard = time.monotonic()
            elif await self._responds():
                heard = time.monotonic()
                with suppress(EngineFailedError):
                    await self._tidy()
        raise self._failure(f"{self.driver.package} has not answered for {_SILENCE_SECONDS} s")

    async def until_a_rank_ends(self) -> NoReturn:
        """vLLM's server outlives its ranks for as long as a call to it is open, and never answers that."""
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            try:
                await self.order(Order())
            except EngineFailedError as error:
                raise self._failure(str(error)) from error

    def _failure(self, symptom: str) -> EngineFailedError:
        return EngineFailedError("; ".join([symptom, *self._own.process.exceptions()]))

    async def _tidy(self) -> None:
        await self.take(steps.Keep(digests=tuple(self._own.store.checkpoints)))

    async def _responds(self) -> bool:
        if not await self.driver.is_healthy():
            return False
        try:
            await asyncio.wait_for(self.order(Order()), _CHECK_SECONDS)
        except (EngineFailedError, TimeoutError):
            return False
        return True


async def run_engine(
    config: EngineConfig,
    checkpoint: Checkpoint,
    context: Context,
    session: aiohttp.ClientSession,
    operate: Callable[[Engine], Coroutine[object, object, None]],
) -> None:
    """Start the engine in all its pods, and end it in all of them when `operate` or any one of them ends."""
    store, seconds = context.store, context.goal.sync.timeout_seconds
    meeting = Meeting(address=context.address, port=free_port(context.address), seed=secrets.randbits(31))
    run = steps.Run(leader=http_url(context.address, AGENT_PORT), digest=checkpoint.digest, meeting=meeting)
    followers = [_Follower(rank, context.peer(url)) for rank, url in enumerate(context.goal.followers, 1)]

    async def obtain(digest: str) -> Checkpoint:
        if digest not in store.checkpoints:
            raise UnavailableError(f"this agent no longer holds {digest}")
        return store.checkpoints[digest]

    async def lead() -> None:
        # Only once all pods have the files, or the ranks' own rendezvous might time out.
        late = EngineFailedError(f"the engine's other pods did not start in {seconds} s")
        async with deadline(seconds, lambda: late):
            await together(*(follower.started.wait() for follower in followers))
        async with running_ranks(config, meeting, checkpoint, store, obtain, session) as own:
            await race(own.process.until_exit(), operate(Engine(own, followers)))

    await race(lead(), *(follower.run(run) for follower in followers))
