"""The agent's goal and its state: the one comes from the operator, and the other goes to everybody."""

import asyncio
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import aiohttp

from enginefleet.api.agent import AgentState, Delivery, EngineConfig, Goal
from enginefleet.api.errors import VersionConflictError
from enginefleet.transport.calls import Peer
from enginefleet.transport.waiting import Changes, race
from enginefleet.weights.store import Checkpoint, Store
from enginefleet_engine.agent.engine import Engine
from enginefleet_engine.agent.gate import Gate
from enginefleet_engine.agent.settings import Settings
from enginefleet_engine.agent.staging import Staging
from enginefleet_engine.agent.supervisor import Supervisor
from enginefleet_engine.agent.transfers import remove_later


class Agent:
    def __init__(
        self,
        config: EngineConfig,
        address: str,
        staging_folder: Path,
        session: aiohttp.ClientSession,
        token: Callable[[], str],
    ) -> None:
        self.config = config
        self.address = address
        self.store = Store(staging_folder)
        self.settings = Settings(config)
        self.changes = Changes()
        self.peer: Callable[[str], Peer] = lambda url: Peer(session, url, token)
        self.goal = Goal()
        self.gate = Gate()
        self.staging = Staging(self)
        self._supervisor = Supervisor(self, self.staging, self.gate, session)
        self._state = AgentState(run=secrets.token_hex(4))

    @property
    def engine(self) -> Engine | None:
        return self._supervisor.engine

    @property
    def loaded(self) -> Checkpoint | None:
        return self._supervisor.loaded

    async def run(self) -> None:
        try:
            await race(self._supervisor.run(), self._keep_up())
        finally:
            self.staging.want(None)

    def set_goal(self, goal: Goal) -> None:
        if goal.serial < self.goal.serial or goal.floor < self.goal.floor:
            raise VersionConflictError("this goal is older than the one that the agent follows")
        self.goal = goal
        self.gate.floor = goal.floor
        self._retarget()
        self.changes.notify()

    def state(self) -> AgentState:
        jobs, supervisor, engine = self.staging.jobs.values(), self._supervisor, self.engine
        setbacks = [supervisor.setback, *(job.setback for job in jobs)]
        state = AgentState(
            run=self._state.run,
            sequence=self._state.sequence,
            goal=self.goal.id,
            wanted=self.goal.serve.revision.serial if self.goal.serve else 0,
            floor=self.gate.floor,
            incarnation=engine.incarnation if engine else None,
            ranks=engine.ranks if engine else 0,
            live=self.gate.live,
            stall_milliseconds=supervisor.stall_milliseconds,
            serving=self.gate.is_open,
            draining=self.gate.draining,
            holds=tuple(sorted(self.store.checkpoints)),
            staged=tuple(job.staged for job in jobs if job.staged),
            setbacks=tuple(filter(None, setbacks)),
            needs=tuple(job.need for job in jobs if job.need),
            broken=self.staging.broken,
        )
        if state != self._state:
            self._state = state.replace(sequence=state.sequence + 1)
        return self._state

    async def _keep_up(self) -> NoReturn:
        while True:
            await self.changes.next()
            await asyncio.sleep(0)  # Whoever waited for this change takes hold of its checkpoint first.
            self._retarget()
            self._evict()

    def _retarget(self) -> None:
        before = self.staging.serve
        self.staging.want(self._boot_delivery() or self.goal.serve, self.goal.stage, self.goal.template)
        if self.staging.serve is not before:
            self.changes.notify()

    def _boot_delivery(self) -> Delivery | None:
        """An outdated revision that a new pod should go on fetching, to have something to start with.

        Otherwise a trainer that publishes faster than one transfer would keep the pod from ever starting.
        Once the engine is up it joins the group, and it takes no request before it has caught up.
        """
        job, serve = self.staging.serve, self.goal.serve
        if self.loaded or not job or not serve or job.setback or not job.delivery.peers:
            return None
        old, new = job.delivery.revision, serve.revision
        return job.delivery if old.published and new.published and old.serial != new.serial else None

    def _evict(self) -> None:
        if self.goal.id is None:
            return  # After a restart of the container, the store may hold the fleet's only copy.
        jobs = self.staging.jobs.values()
        in_use = [self.loaded, self._supervisor.committing, *(job.checkpoint for job in jobs)]
        keep = [self.goal.fallback, *(job.delivery.revision.digest for job in jobs)]
        if evicted := self.store.evict(
            keep=keep + [checkpoint.digest for checkpoint in in_use if checkpoint]
        ):
            for folder in evicted:
                remove_later(folder)
            self.changes.notify()
