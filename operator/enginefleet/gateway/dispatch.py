"""Carrying the scheduler's decisions out: a channel to each agent, and moving requests between them."""

import asyncio
import itertools
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NoReturn

import msgspec

from enginefleet.api import channel as wire
from enginefleet.api import errors
from enginefleet.gateway.pacing import Paces
from enginefleet.gateway.scheduler import Engine, Scheduler, Ticket, is_uneven
from enginefleet.gateway.view import View
from enginefleet.transport.agents import AgentLink
from enginefleet.transport.calls import ConnectionLost
from enginefleet.transport.channel import SOCKET_OPTIONS, Channel
from enginefleet.transport.logs import about
from enginefleet.transport.waiting import cancel, race

log = logging.getLogger(__name__)

_ATTEMPTS = 3
"""How often engines may fail or die under one request. It might be the request that kills them."""
_TICK_SECONDS = 0.25
_SETTLED_TICKS = 8
"""A request that has run this long is likely to run long enough for a move to pay."""
_DECODE = msgspec.msgpack.Decoder(list[wire.ToGateway]).decode
_ANOTHER_MAY_DO = (errors.UnavailableError, errors.EngineFailedError, errors.LoadFailedError)


@dataclass(eq=False, slots=True, kw_only=True)
class Job(Ticket):
    path: str
    body: bytes
    has_adapter: bool
    write: Callable[[bytes], Awaitable[None]]
    """Takes events, and never waits for the client."""
    result: asyncio.Future[bytes | errors.FleetError]
    number: int = 0
    since: int = 0
    """The tick at which it came to its engine."""
    asked: int = 0
    """Its samples at the start."""
    progress: bytearray = field(default_factory=bytearray)
    has_streamed: bool = False
    is_tied: bool = False
    """The client has had events that no other engine could go on from."""
    failures: int = 0
    lost_runs: tuple[str, ...] = ()
    """Of the agents that fell silent under it. One that does so again was not killed by it before."""


@dataclass(eq=False, slots=True, kw_only=True)
class _Connection(Engine):
    link: AgentLink
    channel: Channel[wire.ToGateway, wire.ToAgent] | None = None
    jobs: dict[int, Job] = field(default_factory=dict)
    told: int = 0
    token: str = field(default="", repr=False)
    sheds: bool = False
    """It drains, is slow, or is busier than another."""

    @property
    def drains(self) -> bool:
        return bool(self.link.state and self.link.state.draining)

    def send(self, message: wire.ToAgent) -> None:
        if self.channel:
            self.channel.send(message)


class Dispatch:
    def __init__(self, view: View) -> None:
        self.scheduler: Scheduler[Job] = Scheduler(self._start, self.end, view.has_lease)
        self.moves = 0
        self._view = view
        self._connections: dict[_Connection, asyncio.Task[NoReturn]] = {}
        self._numbers = itertools.count(1)
        self._paces = Paces()
        self._ticks = 0

    async def run(self) -> None:
        try:
            await race(self._follow(), self._tick())
        finally:
            await cancel(*self._connections.values())

    def end(self, job: Job, result: bytes | errors.FleetError) -> None:
        """Free its place and stop its engine's work. Only the first result counts."""
        if isinstance(engine := job.engine, _Connection) and job.number in engine.jobs:
            del engine.jobs[job.number]
            engine.send(wire.Cancel(job.number))
        self.scheduler.remove(job)
        if not job.result.done():
            job.result.set_result(result)

    def abort(self, ids: list[str], *, elsewhere: bool) -> None:
        """An id also names the requests ID/0, ID/1 and so on, into which the client splits a call."""
        names, tickets = set(ids) - {""}, self.scheduler.tickets.values()
        jobs = [job for job in tickets if job.id in names or job.id.rpartition("/")[0] in names]
        # The waiting ones first, or they would start in the places of the others.
        for job in sorted(jobs, key=lambda job: job.engine is not None):
            self.end(job, errors.GenerationAbortedError(f"request {job.id} was aborted"))
        if elsewhere and self.scheduler.limits.replicas > 1:
            # Any agent will do, and a second one covers for a first that is dying.
            for connection in [each for each in self._connections if each.channel][:2]:
                connection.send(wire.Abort(ids))

    async def _follow(self) -> NoReturn:
        while True:
            known = {each.link for each in self._connections}
            if gone := known.difference(self._view.agents):
                for connection in [each for each in self._connections if each.link in gone]:
                    self._connections.pop(connection).cancel()
            for link in self._view.agents:
                if link not in known:
                    connection = _Connection(name=link.name, link=link)
                    self._connections[connection] = asyncio.create_task(self._stay_connected(connection))
            self._offer()
            await self._view.changes.next()

    def _offer(self) -> None:
        view, offered = self._view, list[Engine]()
        serving = set(view.serving())
        for each in self._connections:
            if each.channel and each.link in serving and (state := each.link.state) and state.live:
                each.version, each.share = state.live.version, state.share
                offered.append(each)
        if view.fleet:
            self.scheduler.limits = view.fleet.spec.gateway
        self.scheduler.offer(offered)

    async def _stay_connected(self, connection: _Connection) -> NoReturn:
        link = connection.link
        while True:
            run = link.name + (await self._view.changes.until(lambda: link.state)).run
            lost: errors.FleetError = ConnectionLost(f"engine {link.name} stopped answering")
            try:
                async with (
                    link.requests.track(),
                    link.peer.connect(wire.CHANNEL_PATH, **SOCKET_OPTIONS) as socket,
                ):
                    connection.channel = Channel(socket, _DECODE)
                    self._offer()
                    try:
                        await connection.channel.run(partial(self._receive, connection))
                    finally:
                        self._lose(connection, run, lost)  # Closing the socket may take a while.
            except errors.FleetError as error:
                log.info("engine %s: %s", link.name, error)
            except Exception:
                log.exception("engine %s broke the protocol", link.name)
            await asyncio.sleep(_TICK_SECONDS)

    def _lose(self, connection: _Connection, run: str, error: errors.FleetError) -> None:
        connection.load -= connection.others
        connection.channel, connection.others, connection.told, connection.token = None, 0, 0, ""
        self._offer()
        jobs, connection.jobs = connection.jobs, {}
        for job in reversed(jobs.values()):
            # Of engines that die together, it may visit several before their deaths are known.
            if not connection.drains and self._ticks - job.since > 1 and run not in job.lost_runs:
                job.failures, job.lost_runs = job.failures + 1, (*job.lost_runs, run)
            self._fail(job, error)

    def _start(self, job: Job, engine: Engine) -> None:
        assert isinstance(engine, _Connection)
        job.number, job.since = next(self._numbers), self._ticks
        engine.jobs[job.number] = job
        demands = self._view.floor, job.min_version, job.version
        so_far = bytes(job.progress), job.has_streamed
        engine.send(wire.Call(job.number, job.path, job.body, *demands, *so_far, job.id))

    async def _receive(self, connection: _Connection, messages: list[wire.ToGateway]) -> None:
        jobs = connection.jobs
        for message in messages:
            if type(message) is wire.Part:
                if job := jobs.get(message.number):
                    job.progress += message.progress
                    if message.finished:
                        self.scheduler.finish(job, message.finished)
                    if message.events:
                        job.has_streamed, job.is_tied = True, job.is_tied or not message.progress
                        await job.write(message.events)
                    # Right after a part, the engine has made no token that moving would throw away.
                    if connection.sheds and message.progress and not (message.finished or message.stays):
                        self._move_if_better(connection, job)
            elif type(message) is wire.Done:
                if job := jobs.pop(message.number, None):
                    self.end(job, message.body)
            elif type(message) is wire.Failed:
                if job := jobs.pop(message.number, None):
                    self._fail(job, errors.Failure(reason=message.reason, message=message.message).to_error())
            elif type(message) is wire.Load:
                connection.load += message.others - connection.others
                connection.others = message.others
                if message.pace:
                    self._paces.hear(connection, message.pace, time.monotonic())
                self.scheduler.fill()
            elif type(message) is wire.Abort:
                self.abort(message.ids, elsewhere=False)

    def _fail(self, job: Job, error: errors.FleetError) -> None:
        scheduler, engine = self.scheduler, job.engine
        assert isinstance(engine, _Connection)
        if not isinstance(error, _ANOTHER_MAY_DO):
            return self.end(job, error)
        if isinstance(error, errors.EngineFailedError):
            job.failures += 1
            live = engine.link.state.live if engine.link.state else None
            fields = {"request_id": job.id, "code": error.code(), **about(live)}
            log.warning("engine %s failed a request: %s", engine.name, error, extra=fields)
        if job.is_tied or job.failures >= _ATTEMPTS:
            return self.end(job, errors.EngineFailedError(f"engine {engine.name}: {error}"))
        self._take_back(job)
        if isinstance(error, errors.LoadFailedError) and job.tried.issuperset(scheduler.fitting(job)):
            return self.end(job, error)  # No engine has the adapter.
        if (other := scheduler.choose(job)) and other not in job.tried:
            return scheduler.again(job)
        asyncio.get_running_loop().call_later(_TICK_SECONDS, scheduler.again, job)
        return scheduler.fill()

    def _take_back(self, job: Job) -> None:
        self.scheduler.take_back(job)
        self.moves += bool(job.progress)
        if not job.progress:
            job.samples = job.asked

    async def _tick(self) -> NoReturn:
        scheduler = self.scheduler
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            slow = self._paces.slow(scheduler.engines, time.monotonic())
            if changed := [each for each in scheduler.engines if each.is_slow != (each in slow)]:
                for engine in changed:
                    engine.is_slow = engine in slow
                    log.info("engine %s is %s", engine.name, "slow" if engine.is_slow else "no longer slow")
                self._offer()
            self._ticks += 1
            least = min((each.load for each in scheduler.engines if not each.is_slow), default=None)
            token = self._view.token()
            for connection in self._connections:
                if connection.channel and connection.token != token:
                    connection.token = token
                    connection.send(wire.Renew(token))
                connection.sheds = least is not None and (
                    connection.drains or connection.is_slow or is_uneven(connection.load, least)
                )
                if (
                    scheduler.limits.replicas > 1
                    and (own := connection.load - connection.others) != connection.told
                ):
                    connection.told = own
                    connection.send(wire.Running(own))

    def _move_if_better(self, connection: _Connection, job: Job) -> None:
        scheduler, fleet = self.scheduler, self._view.fleet
        if job.is_tied or job.engine is not connection or not fleet or not self._view.has_lease():
            return
        # A stream cannot begin again, as it would have to if it met weights that it may not go on with.
        if job.has_streamed and (job.has_adapter or fleet.spec.sync.in_flight != "keep"):
            return
        if connection.drains:
            goes = bool(scheduler.fitting(job))
        else:
            # A reader would notice the pause, so a stream does not move for the sake of balance.
            may = connection.is_slow or (not job.has_streamed and self._ticks - job.since >= _SETTLED_TICKS)
            goes = may and scheduler.is_better_elsewhere(job)
        if goes:
            del connection.jobs[job.number]
            connection.send(wire.Cancel(job.number))
            self._take_back(job)
            scheduler.again(job)
