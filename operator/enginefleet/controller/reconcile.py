"""One pass over one fleet."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import aiohttp

from enginefleet.api.agent import LEASE_SECONDS, Goal
from enginefleet.api.base import Json, Status
from enginefleet.api.errors import Failure
from enginefleet.api.fleet import EngineFleet, Images
from enginefleet.api.group import WeightGroup
from enginefleet.api.revision import Weights
from enginefleet.api.rollout import ModelRollout
from enginefleet.controller import events
from enginefleet.controller.children import Children, ensure_children
from enginefleet.controller.metrics import Standing
from enginefleet.controller.observe import by_engine, observe_engine, with_stale_pulls
from enginefleet.controller.plan.engines import Engine
from enginefleet.controller.plan.fleet import Observation, plan_fleet, plan_without_fleet
from enginefleet.controller.plan.placement import plan_company
from enginefleet.controller.plan.pods import PodPlan, plan_engines, plan_store
from enginefleet.controller.plan.restarts import Restarts, plan_restarts
from enginefleet.controller.plan.spreading import Told, progress, with_falls
from enginefleet.controller.pods import change_pods, ensure_pod_groups
from enginefleet.controller.reading import RESYNC_SECONDS, Reading
from enginefleet.controller.render.engine import choose_images
from enginefleet.controller.render.images import ImageSource
from enginefleet.controller.render.store import store_template
from enginefleet.kube.client import Kube, KubeError, now
from enginefleet.kube.lease import Lease
from enginefleet.transport.agents import AgentLinks

_REFUSED_SECONDS = 5.0


class Key(NamedTuple):
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class Reconciler:
    """What it remembers between passes can be lost at any time."""

    def __init__(
        self,
        key: Key,
        kube: Kube,
        session: aiohttp.ClientSession,
        images: ImageSource,
        wake: Callable[[], None],
        lease: Lease | None = None,
    ) -> None:
        self.reading = Reading(kube, *key)
        self.standing = Standing(*key)
        self._key = key
        self._kube = kube
        self._images = images
        self._lease = lease
        self._term = lease.term if lease else 0
        self._children = Children()
        self._children_of: tuple[object, ...] | None = None
        self._children_due = 0.0
        self._agents = AgentLinks(session, lambda: self._children.tokens.internal, lambda _: wake())
        self._told: Told = {}
        self._progress: tuple[object, float] = None, 0
        self._fence: tuple[int, float] | None = None

    def distrust_children(self) -> None:
        self._children_of = None

    async def close(self) -> None:
        await self._agents.close()

    async def run(self) -> float | None:
        """Returns the seconds until the next pass, or None when nothing is left of the fleet."""
        try:
            return await self._pass()
        except BaseException:
            self.reading.discard()
            raise

    async def _pass(self) -> float | None:
        seen = await self.reading.read()
        fleet, rollouts, groups, pods = seen.fleet, seen.rollouts, seen.groups, seen.pods
        if fleet is None or fleet.metadata.deletion_timestamp:
            # Owner references let Kubernetes clean up, even while the operator is down.
            await self._agents.close()
            self.standing = Standing(*self._key)
            dependents: list[ModelRollout | WeightGroup] = [*rollouts, *groups]
            await self._write([(each, plan_without_fleet(each, now())) for each in dependents])
            return RESYNC_SECONDS if dependents else None

        images = choose_images(fleet, self._images)
        children = await self._ensure_children(fleet, images)
        engines = await self._observe([pod for pod in pods if fleet.owns(pod)], images)
        await self._outrank(engines)
        engines, self._told = with_falls(fleet.status.weights, engines, self._told)
        company = plan_company(fleet, seen.others)
        # Another spec deserves a fresh start.
        restarts = Restarts(backoffs=fleet.status.backoffs if images == fleet.status.images else ())
        refused = children.refusal
        if children.pods_may_change and not company.missing:
            own = [engine for engine in engines if not engine.is_store]
            restarts = plan_restarts(
                fleet.spec, images.template, own, restarts.backoffs, company.unplaced, time.time()
            )
            refused = await self._scale(fleet, images, engines, restarts) or refused
            refused = refused or await ensure_pod_groups(self._kube, fleet, seen.others, own)
        plan = plan_fleet(
            Observation(
                fleet,
                rollouts,
                groups,
                engines,
                images,
                now(),
                children.gateway_ready,
                refused,
                self._fenced(),
                restarts,
                self._idle_seconds(progress(fleet.status.weights, engines)),
                company,
            )
        )
        # A serial or an epoch is stored before any agent hears of it, so a crash cannot give one out twice.
        await self._write([(fleet, plan.status)])
        self.standing.note(fleet, plan)
        await self._write(plan.groups)
        await self._send(plan.goals, engines)
        await self._write(plan.rollouts)
        usual = (
            _REFUSED_SECONDS
            if refused or company.missing
            else max(self._children_due - time.monotonic(), 0.01)
        )
        return min(filter(None, [self._time_fence(plan.status.weights), restarts.wake, plan.wake, usual]))

    async def _ensure_children(self, fleet: EngineFleet, images: Images) -> Children:
        subject = (
            fleet.metadata.uid,
            fleet.metadata.generation,
            images,
            fleet.status.rollouts,
            fleet.status.groups,
        )
        if subject != self._children_of or time.monotonic() >= self._children_due:
            # Set first: an event that arrives during the check must make the next pass check again.
            self._children_of, self._children_due = subject, time.monotonic() + RESYNC_SECONDS
            try:
                self._children = await ensure_children(self._kube, fleet, images, self._children.tokens)
            except KubeError:
                self.distrust_children()
                raise
            if self._children.refusal:
                self.distrust_children()
            elif step := self._children.tokens.next_step:
                self._children_due = min(self._children_due, step)
        return self._children

    async def _observe(self, pods: list[Json], images: Images) -> list[Engine]:
        self._agents.follow(pods)
        # Without this wait, a restarted operator would take every engine for dead.
        for link in list(self._agents):
            await link.tried.wait()
        groups = by_engine(pods)
        links = (self._agents.get(group[0]["metadata"]["uid"]) for group in groups)
        return [
            with_stale_pulls(observe_engine(group, link.state if link else None), group, images)
            for group, link in zip(groups, links, strict=True)
        ]

    async def _scale(
        self, fleet: EngineFleet, images: Images, engines: list[Engine], restarts: Restarts
    ) -> Failure | None:
        active = fleet.status.weights.committed
        plan = plan_engines(fleet.spec, images.template, [e for e in engines if not e.is_store], restarts)
        store = plan_store(
            fleet.spec.sync.method == "delta",
            store_template(fleet),
            [each for each in engines if each.is_store],
            active.digest if active else None,
        )
        if plan == store == PodPlan():
            return None
        self.reading.discard()
        return await change_pods(self._kube, fleet, images, plan, store)

    async def _send(self, goals: dict[str, Goal], engines: list[Engine]) -> None:
        await asyncio.gather(
            *(
                link.set_goal(goal.replace(term=self._term))
                for engine in engines
                if (goal := goals.get(engine.uid))
                and (engine.agent.goal, engine.agent.term) != (goal.id, self._term)
                and (link := self._agents.get(engine.uid))
            )
        )

    async def _outrank(self, engines: list[Engine]) -> None:
        """A higher term is a successor's, or else it is from a Lease that is no longer in use."""
        if (highest := max((engine.agent.term for engine in engines), default=0)) > self._term:
            if self._lease and not await self._lease.is_held():
                raise KubeError(409, "another operator leads")
            self._term = highest + (self._lease.term if self._lease else 0)

    async def _write(
        self, statuses: Sequence[tuple[EngineFleet | ModelRollout | WeightGroup, Status]]
    ) -> None:
        for resource, status in statuses:
            if status != resource.status:
                await self.reading.write_status(resource, status)
                await events.record_change(self._kube, resource, resource.status, status)

    def _idle_seconds(self, state: object) -> float:
        """A new operator starts the count again, which only ever makes a deadline later."""
        if state is None or state != self._progress[0]:
            self._progress = state, time.monotonic()
        return time.monotonic() - self._progress[1]

    def _fenced(self) -> int:
        return self._fence[0] if self._fence and time.monotonic() >= self._fence[1] else 0

    def _time_fence(self, weights: Weights) -> float | None:
        """Once the floor is stored and sent, every gateway learns it or stops routing within one lease."""
        if weights.phase != "Fencing":
            self._fence = None
            return None
        if self._fence is None or self._fence[0] != weights.floor:
            self._fence = weights.floor, time.monotonic() + LEASE_SECONDS
        return max(self._fence[1] - time.monotonic(), 0.01)
