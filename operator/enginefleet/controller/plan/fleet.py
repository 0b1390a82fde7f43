"""One whole pass over a fleet, from what was observed to what should be written and sent."""

from collections.abc import Sequence
from dataclasses import dataclass

from enginefleet.api.agent import Goal
from enginefleet.api.base import Status, seconds_of
from enginefleet.api.errors import Failure
from enginefleet.api.fleet import EngineFleet, FleetStatus, Images
from enginefleet.api.group import WeightGroup
from enginefleet.api.names import Names
from enginefleet.api.pairing import objection_to
from enginefleet.api.revision import Weights
from enginefleet.api.rollout import ModelRollout
from enginefleet.api.strategy import ABORT_ANNOTATION, PROMOTE_ANNOTATION
from enginefleet.controller.plan import status as report
from enginefleet.controller.plan.adapters import plan_adapters
from enginefleet.controller.plan.engines import Engine
from enginefleet.controller.plan.goals import plan_goals
from enginefleet.controller.plan.group import group_obstacle, plan_group
from enginefleet.controller.plan.placement import Company, engine_statuses
from enginefleet.controller.plan.restarts import Restarts
from enginefleet.controller.plan.spare import Spare, next_spare, with_spare
from enginefleet.controller.plan.spreading import Course
from enginefleet.controller.plan.status import Verdict
from enginefleet.controller.plan.versions import plan_weights

Dependent = ModelRollout | WeightGroup

_MAX_NAMES = 8


@dataclass(frozen=True)
class Observation:
    fleet: EngineFleet
    rollouts: Sequence[ModelRollout]
    groups: Sequence[WeightGroup]
    engines: Sequence[Engine]
    images: Images
    now: str
    gateway_ready: bool = True
    refusal: Failure | None = None
    """Why one of the fleet's objects could not be made."""
    fenced: int = 0
    restarts: Restarts = Restarts()  # noqa: RUF009 (immutable)
    idle_seconds: float = 0
    """How long no engine has got any further with a version."""
    company: Company = Company()  # noqa: RUF009
    spare: Spare | None = None


@dataclass(frozen=True)
class Plan:
    status: FleetStatus
    groups: Sequence[tuple[WeightGroup, Status]]
    rollouts: Sequence[tuple[ModelRollout, Status]]
    goals: dict[str, Goal]
    """To be sent only after the statuses that hold their serials and epochs are stored."""
    wake: float | None = None
    """The seconds until a pause or a deadline ends."""
    spare: Spare | None = None
    """What is set aside once the status is stored."""


def plan_fleet(seen: Observation) -> Plan:
    fleet, engines, spec = seen.fleet, seen.engines, seen.fleet.spec
    rollout, rollouts = _in_force(seen, seen.rollouts)
    group, groups = _in_force(seen, seen.groups)
    before = fleet.status.weights
    course = _course(rollout, seen)
    intent = rollout.spec.intent if rollout else None
    basis = with_spare(fleet, seen.spare)
    weights = plan_weights(spec, basis, intent, engines, fenced=seen.fenced, course=course)
    adapters, serial = plan_adapters(spec, fleet.status.adapters, weights.serial, engines)
    spare = next_spare(fleet, seen.spare, weights.replace(serial=serial))
    weights = weights.replace(serial=spare.serial if spare else serial)

    if group:
        ranked = plan_group(group, before, weights, engines)
        weights = weights.replace(failure=weights.failure or group_obstacle(ranked))
        groups.append((group, _say(group, ranked, report.group_verdict(ranked, weights), seen.now)))
        group = group.replace(status=ranked)
    if rollout:
        verdict = report.rollout_verdict(rollout.spec.intent, weights, engines)
        rollouts.append((rollout, _say(rollout, report.rollout_status(rollout, weights), verdict, seen.now)))

    names, current = Names(fleet.metadata.name), [e for e in engines if not e.terminating and not e.is_store]
    status = fleet.status.replace(
        replicas=len(current),
        ready_replicas=sum(engine.serving for engine in current),
        selector=names.engine_selector(spec.shape.pods),
        engines=engine_statuses(current, seen.restarts.waiting),
        backoffs=seen.restarts.backoffs,
        group_placed=True if spec.placement.group and not seen.company.unplaced else None,
        url=names.url(fleet.metadata.namespace, tls=bool(spec.gateway.tls_secret)),
        rollouts=_other_names(fleet, seen.rollouts),
        groups=_other_names(fleet, seen.groups),
        version=weights.active.version if weights.active else None,
        weights=weights,
        adapters=adapters,
        images=seen.images,
    )
    verdict = _verdict(seen, weights)
    verdict = report.adapters_verdict(adapters, engines) or verdict if verdict.state == "Ready" else verdict
    status = report.with_verdict(status, verdict, fleet.metadata.generation, seen.now)
    goals = plan_goals(spec, weights, group, engines, course.strategy, adapters)
    return Plan(status, groups, rollouts, goals, _wake(weights, course) if rollout else None, spare)


def _other_names(fleet: EngineFleet, dependents: Sequence[Dependent]) -> tuple[str, ...]:
    return tuple(each.metadata.name for each in dependents if each.metadata.name != fleet.metadata.name)[
        :_MAX_NAMES
    ]


def _course(rollout: ModelRollout | None, seen: Observation) -> Course:
    if rollout is None:
        return Course()
    # A rollout can outlive its fleet, and the next fleet counts its serials anew.
    notes, prefix = rollout.metadata.annotations, f"{seen.fleet.metadata.uid}/"
    return Course(
        strategy=rollout.spec.strategy,
        generation=rollout.metadata.generation,
        promoted=notes.get(PROMOTE_ANNOTATION, "").removeprefix(prefix),
        aborted=notes.get(ABORT_ANNOTATION, "").removeprefix(prefix),
        now=seconds_of(seen.now),
        idle_seconds=seen.idle_seconds,
        history=rollout.status.history,
    )


def _wake(weights: Weights, course: Course) -> float | None:
    if weights.spread and weights.spread.paused_until:
        return max(seconds_of(weights.spread.paused_until) - course.now, 1)
    return max(course.strategy.progress_deadline_seconds - course.idle_seconds, 1) if weights.target else None


def _verdict(seen: Observation, weights: Weights) -> Verdict:
    if refusal := seen.refusal:
        # A pod that is draining still counts against a quota.
        if "exceeded quota" in refusal.message and any(engine.terminating for engine in seen.engines):
            return Verdict("Reconciling", "Replacing", refusal.message)
        return Verdict.stalled(refusal)
    if seen.company.missing:
        return Verdict("Reconciling", "WaitingForGroup", seen.company.missing)
    verdict = report.fleet_verdict(
        seen.fleet,
        weights,
        seen.engines,
        seen.restarts,
        template=seen.images.template,
        gateway_ready=seen.gateway_ready,
    )
    if verdict.state == "Ready" and seen.company.unplaced:
        return Verdict("Reconciling", "WaitingForGroup", f"Fleet {seen.company.unplaced} is not placed")
    return verdict


def plan_without_fleet(dependent: Dependent, now: str) -> Status:
    """Resources may arrive in any order, so this is a wait and not a failure."""
    verdict = Verdict("Reconciling", "FleetNotFound", f"There is no EngineFleet {dependent.spec.fleet}")
    cleared = type(dependent.status)(conditions=dependent.status.conditions)
    if isinstance(dependent, WeightGroup):
        cleared = cleared.replace(epoch=dependent.status.epoch)
    return _say(dependent, cleared, verdict, now)


def _in_force[D: (ModelRollout, WeightGroup)](
    seen: Observation, dependents: Sequence[D]
) -> tuple[D | None, list[tuple[D, Status]]]:
    """The one that counts, and a status for each of the others."""
    chosen: D | None = None
    refused: list[tuple[D, Status]] = []
    for dependent in dependents:
        objection = objection_to(dependent, seen.fleet)
        verdict = Verdict.stalled(objection) if objection else None
        if chosen and not verdict:
            message = f"The fleet already has {type(chosen).__name__} {chosen.metadata.name}; edit that one"
            verdict = Verdict("Stalled", "Duplicate", message)
        if verdict:
            refused.append((dependent, _say(dependent, dependent.status, verdict, seen.now)))
        else:
            chosen = dependent
    return chosen, refused


def _say(dependent: Dependent, status: Status, verdict: Verdict, now: str) -> Status:
    return report.with_verdict(status, verdict, dependent.metadata.generation, now)
