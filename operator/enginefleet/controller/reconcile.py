"""One pass over one fleet."""

import asyncio
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import aiohttp

from enginefleet.api.agent import LEASE_SECONDS
from enginefleet.api.base import Json, Status
from enginefleet.api.errors import Failure
from enginefleet.api.fleet import EngineFleet, FleetStatus, Images
from enginefleet.api.group import WeightGroup
from enginefleet.api.revision import Weights
from enginefleet.api.rollout import ModelRollout
from enginefleet.controller import events
from enginefleet.controller.children import Children, ensure_basis, ensure_fence, ensure_gateway
from enginefleet.controller.metrics import Standing
from enginefleet.controller.observe import Observer
from enginefleet.controller.pacing import Pace, Rush
from enginefleet.controller.plan.engines import Engine
from enginefleet.controller.plan.fleet import Observation, Plan, plan_fleet, plan_without_fleet
from enginefleet.controller.plan.placement import plan_company
from enginefleet.controller.plan.pods import PodPlan, plan_engines, plan_store
from enginefleet.controller.plan.restarts import Restarts, plan_restarts
from enginefleet.controller.plan.spare import Spare, taken_spare
from enginefleet.controller.plan.spreading import Told, progress, with_falls
from enginefleet.controller.pods import change_pods, ensure_pod_groups, pod_refusal
from enginefleet.controller.reading import Reading, resync_seconds
from enginefleet.controller.render.engine import choose_images
from enginefleet.controller.render.images import ImageSource
from enginefleet.controller.render.store import store_template
from enginefleet.controller.roster import Roster
from enginefleet.kube.client import Kube, KubeError, now
from enginefleet.kube.lease import Lease
from enginefleet.transport.agents import AgentLinks
from enginefleet.transport.waiting import Gathering

_REFUSED_SECONDS = 5.0
_QUICK_SECONDS = 1.0
_GATHERING_SECONDS = 0.1e-3
"""For each agent. A pass takes about a third of that."""
_HEADCOUNT = {"replicas", "ready_replicas", "engines", "conditions"}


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
        roster: Roster,
        rush: Rush,
        session: aiohttp.ClientSession,
        images: ImageSource,
        wake: Callable[[], None],
        lease: Lease | None = None,
    ) -> None:
        self.reading = Reading(kube, *key)
        self.standing = Standing(*key)
        self._key = key
        self._kube = kube
        self._roster = roster
        self._rush = rush
        rush.join(key)
        self._images = images
        self._lease = lease
        self._term = lease.term if lease else 0
        self._children = Children()
        self._children_of: tuple[object, ...] | None = None
        self._children_due = 0.0
        self._waking = Gathering(wake)
        self._agents = AgentLinks(session, lambda: self._children.tokens.internal, lambda _: self.wake_soon())
        self._observer = Observer()
        self._told: Told = {}
        self._progress: tuple[object, float] = None, 0
        self._sent: Weights | None = None
        self._goal_pace, self._status_pace = Pace(), Pace()
        self._publish = 0, 0.0
        self._spare: Spare | None = None
        self._fence: tuple[int, float] | None = None

    def wake_soon(self) -> None:
        """For routine news. If each made a pass over a large fleet, a lost pod would always wait for one."""
        self._waking.soon(len(self._agents) * _GATHERING_SECONDS)

    def distrust_children(self) -> None:
        self._children_of = None

    async def close(self) -> None:
        await self._agents.close()

    async def run(self, resync: float) -> float | None:
        """Returns the seconds until the next pass, or None when nothing is left of the fleet.

        What is read now is read again after `resync` seconds, even if no event says that it has changed.
        """
        try:
            return await self._pass(resync)
        except BaseException:
            self.reading.discard()
            self.distrust_children()
            raise
        finally:
            self._rush.leave(self._key)

    async def _pass(self, resync: float) -> float | None:
        fleet, others = await self.reading.fleets(resync)
        if fleet is None or fleet.metadata.deletion_timestamp:
            # Owner references let Kubernetes clean up, even while the operator is down.
            await self._agents.close()
            self.standing = Standing(*self._key)
            rollouts, groups = await self.reading.dependents()
            dependents: list[ModelRollout | WeightGroup] = [*rollouts, *groups]
            await self._write([(each, plan_without_fleet(each, now())) for each in dependents])
            return resync if dependents else None

        images = choose_images(fleet, self._images)
        if checks_children := self._children_are_due(fleet, images, resync):
            self._children = await ensure_basis(self._kube, fleet, images, self._children.tokens)
        engines = await self._observe(await self._roster.pods_of(fleet, resync), images)
        await self._outrank(engines)
        engines, self._told = with_falls(fleet.status.weights, engines, self._told)
        company = plan_company(fleet, others)
        # Another spec deserves a fresh start.
        restarts = Restarts(backoffs=fleet.status.backoffs if images == fleet.status.images else ())
        refused = None
        if self._children.pods_may_change and not company.missing:
            own = [engine for engine in engines if not engine.is_store]
            restarts = plan_restarts(
                fleet.spec, images.template, own, restarts.backoffs, company.unplaced, time.time()
            )
            refused = await self._scale(fleet, images, engines, restarts)
            refused = refused or await ensure_pod_groups(self._kube, fleet, others, own)
        if checks_children:
            await self._ensure_rest(fleet, images)  # After the pods, since engines take longer to start.
        if fleet.is_new and not (self._children.pods_may_change or any(each.agent.goal for each in engines)):
            # Its NetworkPolicy is refused. This comes before the first status, so no crash leaves a pod.
            for pod in await self._roster.pods_of(fleet, resync):
                await self._roster.delete(pod["metadata"]["name"], pod["metadata"]["uid"])
        refused = refused or self._children.refusal
        rollouts, groups = await self.reading.dependents()
        plan = plan_fleet(
            Observation(
                fleet,
                rollouts,
                groups,
                engines,
                images,
                now(),
                self._children.gateway_ready,
                refused,
                self._fenced(),
                restarts,
                self._idle_seconds(progress(fleet.status.weights, engines)),
                company,
                self._spare,
            )
        )
        # A serial or an epoch is stored before any agent hears of it, so a crash cannot give one out twice.
        patience, gathering = self._patience(plan), 0.0
        self._spare = taken_spare(fleet, plan.status) if patience else None
        if not self._spare:
            gathering = await self._store(fleet, plan.status)
            self._spare = plan.spare
        self.standing.note(fleet, plan)
        await self._write(plan.groups)
        pace = await self._send(plan, engines)
        await self._write([] if patience else plan.rollouts)
        usual = (
            _REFUSED_SECONDS
            if refused or company.missing
            else max(self._children_due - time.monotonic(), 0.01)
        )
        fence = self._time_fence(plan.status.weights)
        return min(filter(None, [fence, gathering, pace, patience, restarts.wake, plan.wake, usual]))

    def _children_are_due(self, fleet: EngineFleet, images: Images, resync: float) -> bool:
        meta, status = fleet.metadata, fleet.status
        subject = meta.uid, meta.generation, images, status.rollouts, status.groups
        if subject == self._children_of and time.monotonic() < self._children_due:
            return False
        # No event tells of a renewed certificate, and clients wait for its copy.
        seconds = resync_seconds(1) if fleet.spec.gateway.tls_secret else resync
        # Set first: an event that arrives during the check must make the next pass check again.
        self._children_of, self._children_due = subject, time.monotonic() + seconds
        return True

    async def _ensure_rest(self, fleet: EngineFleet, images: Images) -> None:
        if self._children.lacks_fence:
            self._children = await ensure_fence(self._kube, fleet, self._children.tokens)
        if self._children.pods_may_change:
            self._children = await ensure_gateway(self._kube, fleet, images, self._children.tokens)
        if self._children.refusal:
            self.distrust_children()
        elif step := self._children.tokens.next_step:
            self._children_due = min(self._children_due, step)

    async def _observe(self, pods: list[Json], images: Images) -> list[Engine]:
        self._agents.follow(pods)
        # Without this wait, a restarted operator would take every engine for dead.
        for link in list(self._agents):
            await link.tried.wait()
        return self._observer.engines(pods, self._agents, images)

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
        made, error = await change_pods(self._kube, self._roster, fleet, images, plan, store)
        # A fleet that is not new may have a trainer waiting, and a gang's pods wait for their PodGroups.
        if fleet.is_new and not (error or fleet.spec.placement.gang):
            await self._rush.give_way(self._key)
        if made:
            await events.record_pods(self._kube, fleet, made)
        return pod_refusal(error) if error else None

    async def _store(self, fleet: EngineFleet, status: FleetStatus) -> float:
        """Returns the seconds for which the status is held back, if it only counts and places engines."""
        if status == fleet.status:
            return 0
        news = {name for name, value in status if value != getattr(fleet.status, name)}
        if news <= _HEADCOUNT and (wait := self._status_pace.left()):
            return wait
        await self._write([(fleet, status)])
        self._status_pace.note(status.replicas)
        return 0

    async def _send(self, plan: Plan, engines: list[Engine]) -> float:
        """Returns the seconds for which goals are held back, if they are.

        Each engine that gets a version changes the routes of all others, so that news is sent at a pace.
        """
        weights = plan.status.weights
        due = [
            (link, goal)
            for engine in engines
            if (goal := plan.goals.get(engine.uid))
            and (engine.agent.goal, engine.agent.term) != (goal.id, self._term)
            and (link := self._agents.get(engine.uid))
        ]
        if not due:
            return 0
        if weights == self._sent and (wait := self._goal_pace.left()):
            return wait
        if any(engine.answers and engine.agent.term != self._term for engine in engines):
            # Such an agent cannot tell a deposed leader, and a successor may not know that its pod runs.
            await self._check_lead()
        await asyncio.gather(*(link.set_goal(goal.replace(term=self._term)) for link, goal in due))
        self._sent = weights
        self._goal_pace.note(len(due))
        return 0

    async def _outrank(self, engines: list[Engine]) -> None:
        """A higher term is a successor's, or else it is from a Lease that is no longer in use."""
        if (highest := max((engine.agent.term for engine in engines), default=0)) > self._term:
            await self._check_lead()
            self._term = highest + (self._lease.term if self._lease else 0)

    async def _check_lead(self) -> None:
        if self._lease and not await self._lease.is_held():
            raise KubeError(409, "another operator leads")

    async def _write(
        self, statuses: Sequence[tuple[EngineFleet | ModelRollout | WeightGroup, Status]]
    ) -> None:
        for resource, status in statuses:
            if status != resource.status:
                await self.reading.write_status(resource, status)
                await events.record_change(self._kube, resource, resource.status, status)

    def _patience(self, plan: Plan) -> float:
        """How long a publish's statuses may wait yet. Most publishes end sooner, and so need fewer writes."""
        weights = plan.status.weights
        is_recorded = all(weights.active in each.status.history[:1] for each, _ in plan.rollouts)
        if not (weights.target and weights.target.published and is_recorded):
            return 0
        if self._publish[0] != weights.target.serial:
            self._publish = weights.target.serial, time.monotonic() + _QUICK_SECONDS
        return max(self._publish[1] - time.monotonic(), 0)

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
