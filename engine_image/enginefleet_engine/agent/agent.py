"""The agent's goal and its state: the one comes from the operator, and the other goes to everybody."""

import asyncio
import logging
import secrets
from itertools import chain
from typing import NoReturn

import aiohttp

from enginefleet.api.agent import DRAIN_SECONDS, AgentState, Delivery, EngineConfig, Goal
from enginefleet.api.errors import FleetError, UnavailableError, VersionConflictError
from enginefleet.transport.waiting import race
from enginefleet.weights.checkpoint import FOLD_DEPTH, Checkpoint
from enginefleet_engine.agent.adapters import Adapters
from enginefleet_engine.agent.context import Context
from enginefleet_engine.agent.gate import Gate
from enginefleet_engine.agent.staging import Staging
from enginefleet_engine.agent.supervisor import Supervisor
from enginefleet_engine.agent.transfers import evict

log = logging.getLogger(__name__)


class Agent:
    """With no engine config, this is the fleet's store."""

    def __init__(self, config: EngineConfig | None, context: Context, session: aiohttp.ClientSession) -> None:
        self.context = context
        self.staging = Staging(context)
        self.adapters = Adapters(context, self.staging)
        self.gate = Gate(self.adapters, context.changes.notify)
        self.supervisor = (
            Supervisor(config, self.context, self.staging, self.gate, session) if config else None
        )
        self.staging.consumer = self.supervisor
        self._state = AgentState(run=secrets.token_hex(4))

    @property
    def is_ready(self) -> bool:
        return self.gate.is_open if self.supervisor else not self.gate.draining

    async def run(self) -> None:
        try:
            await race(
                self._keep_up(), self._keep_folding(), *([self.supervisor.run()] if self.supervisor else [])
            )
        finally:
            self.staging.want(None)

    async def drain(self) -> None:
        log.info("stopping after %d running requests", len(self.gate.requests))
        self.gate.draining = True
        self.context.changes.notify()
        await self.gate.requests.drain(DRAIN_SECONDS, UnavailableError("the engine's pod was deleted"))

    def set_goal(self, goal: Goal) -> None:
        if goal.term < self.context.goal.term:
            raise VersionConflictError("this goal is from an operator that no longer leads")
        if goal.serial < self.context.goal.serial or goal.floor < self.context.goal.floor:
            raise VersionConflictError("this goal is older than the one that the agent follows")
        self.context.goal = goal.after(self.context.goal)
        self.gate.floor = goal.floor
        self._retarget()
        self.context.changes.notify()

    def state(self) -> AgentState:
        jobs, supervisor = self.staging.jobs.values(), self.supervisor
        engine = supervisor.engine if supervisor else None
        setbacks = [
            supervisor.setback if supervisor else None,
            *(job.setback for job in jobs),
            *self.adapters.setbacks.values(),
        ]
        state = AgentState(
            run=self._state.run,
            sequence=self._state.sequence,
            goal=self.context.goal.id,
            term=self.context.goal.term,
            wanted=self.context.goal.serve.revision.serial if self.context.goal.serve else 0,
            floor=self.gate.floor,
            incarnation=engine.incarnation if engine else None,
            ranks=engine.ranks if engine else 0,
            live=self.gate.live,
            commit=supervisor.commit if supervisor else None,
            failure=supervisor.failure if supervisor else None,
            serving=self.gate.is_open,
            share=self.context.goal.share,
            adapters=self.adapters.serials,
            draining=self.gate.draining,
            holds=tuple(sorted(self.context.store.checkpoints)),
            fetching=tuple(job.delivery.revision.serial for job in jobs if job.delivery.source),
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
            await self.context.changes.next()
            await asyncio.sleep(0)  # Whoever waited for this change takes hold of its checkpoint first.
            self._retarget()
            self._evict()

    async def _keep_folding(self) -> NoReturn:
        """Between updates, so that it delays none."""
        context = self.context

        def due() -> Checkpoint | None:
            job, goal = self.staging.serve, context.goal
            settled = job and not goal.stage and goal.floor == job.delivery.revision.serial
            checkpoint = job.checkpoint if job else None
            return checkpoint if checkpoint and settled and checkpoint.depth >= FOLD_DEPTH else None

        while True:
            checkpoint = await context.changes.until(due)
            try:
                await asyncio.to_thread(checkpoint.fold)
            except (OSError, FleetError) as error:
                if checkpoint.digest in context.store.checkpoints:  # Otherwise it was evicted meanwhile.
                    log.warning("cannot fold %s: %s", checkpoint.digest, error)
                    await asyncio.sleep(10)

    def _retarget(self) -> None:
        before = self.staging.serve
        self.staging.want(
            self._boot_delivery() or self.context.goal.serve,
            self.context.goal.stage,
            self.context.goal.template,
            *chain.from_iterable(self.context.goal.adapters.values()),
        )
        if self.staging.serve is not before:
            self.context.changes.notify()

    def _boot_delivery(self) -> Delivery | None:
        """An outdated revision that a new pod should go on fetching, to have something to start with.

        Otherwise a trainer that publishes faster than one transfer would keep the pod from ever starting.
        Once the engine is up it joins the group, and it takes no request before it has caught up.
        """
        job, serve = self.staging.serve, self.context.goal.serve
        if not self.supervisor or self.supervisor.loaded or not job or not serve:
            return None
        if job.setback or not job.delivery.peers:
            return None
        old, new = job.delivery.revision, serve.revision
        return job.delivery if old.published and new.published and old.serial != new.serial else None

    def _evict(self) -> None:
        if self.context.goal.id is None:
            return  # After a restart of the container, the store may hold the fleet's only copy.
        jobs = self.staging.jobs.values()
        in_use = [job.checkpoint for job in jobs]
        in_use += [self.supervisor.loaded, self.supervisor.committing] if self.supervisor else []
        keep = [
            self.context.goal.fallback,
            *self.context.pinned,
            *(job.delivery.revision.digest for job in jobs),
        ]
        if evict(self.context.store, keep=keep + [checkpoint.digest for checkpoint in in_use if checkpoint]):
            self.context.changes.notify()
