"""What each resource tells its readers. Nothing here changes with the number of engines that are done."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from enginefleet.api.adapters import AdapterStatus
from enginefleet.api.base import Condition, Status
from enginefleet.api.errors import Failure
from enginefleet.api.fleet import EngineFleet
from enginefleet.api.group import GroupStatus
from enginefleet.api.revision import Intent, Weights
from enginefleet.api.rollout import HISTORY_LENGTH, ModelRollout, RolloutStatus
from enginefleet.controller.plan.engines import Engine
from enginefleet.controller.plan.group import being_sent
from enginefleet.controller.plan.restarts import Restarts


class Verdict(NamedTuple):
    """The one condition that holds."""

    state: Literal["Ready", "Reconciling", "Stalled"]
    reason: str
    message: str

    @classmethod
    def stalled(cls, failure: Failure) -> "Verdict":
        return cls("Stalled", failure.reason, failure.message)


def with_verdict[S: Status](status: S, verdict: Verdict, generation: int, now: str) -> S:
    def condition(kind: Literal["Ready", "Reconciling", "Stalled"]) -> Condition:
        holds: Literal["True", "False"] = "True" if kind == verdict.state else "False"
        old = status.condition(kind)
        return Condition(
            type=kind,
            status=holds,
            reason=verdict.reason,
            message=verdict.message if kind in ("Ready", verdict.state) else "",
            observed_generation=generation,
            last_transition_time=old.last_transition_time if old and old.status == holds else now,
        )

    conditions = condition("Ready"), condition("Reconciling"), condition("Stalled")
    return status.replace(observed_generation=generation, conditions=conditions)


def fleet_verdict(
    fleet: EngineFleet,
    weights: Weights,
    engines: Sequence[Engine],
    restarts: Restarts,
    *,
    template: str,
    gateway_ready: bool,
) -> Verdict:
    """A rollout's progress and failure are the rollout's to report, as long as the fleet serves."""
    wanted, target = fleet.spec.engines, weights.target
    current = [engine for engine in engines if not engine.terminating and not engine.is_store]
    store = next((engine for engine in engines if engine.is_store and not engine.terminating), None)
    serving = sum(engine.serving for engine in current)
    own_target = target is not None and target.origin == "fleet"
    if weights.rejected and weights.rejected.intent.origin == "fleet":
        return Verdict.stalled(weights.rejected.failure)
    if weights.failure and (own_target or not serving):
        return Verdict.stalled(weights.failure)
    for engine in current:
        setback = weights.committed and engine.agent.setback_for(weights.committed.serial)
        if setback and not engine.serving and weights.phase is None:
            return Verdict("Stalled", setback.failure.reason, f"{engine.pod}: {setback.failure.message}")
    if wanted and weights.active is None and target is None:
        return Verdict(
            "Reconciling", "WaitingForRollout", "The fleet serves nothing until it has a ModelRollout"
        )
    for engine in restarts.given_up:
        message = f"Engine {engine.index} is not restarted again: {engine.broken}; delete its pods to retry"
        return Verdict("Stalled", "RestartLimit", message)
    if trouble := next(filter(None, (engine.trouble for engine in current)), None):
        return Verdict("Reconciling", trouble.reason, trouble.message)
    for engine in current:
        if failure := engine.agent.failure:
            return Verdict("Reconciling", failure.reason, f"{engine.pod} is restarting: {failure.message}")
    for backoff in restarts.waiting:
        return Verdict(
            "Reconciling", "BackOff", f"Engine {backoff.index} waits for new pods: {backoff.cause}"
        )
    if any(engine.template != template for engine in current):
        return Verdict("Reconciling", "Replacing", "Engines are being replaced for the new spec")
    if serving != wanted or len(current) != wanted or (wanted and weights.active is None):
        return Verdict("Reconciling", "Scaling", f"{serving} of {wanted} engines are serving{_wait(current)}")
    if wanted and own_target:
        return Verdict("Reconciling", "Loading", "The new model.source is being loaded")
    if fleet.spec.sync.method == "delta" and not (store and store.present):
        cause = f": {store.trouble.message}" if store and store.trouble else ""
        return Verdict("Reconciling", "StoreStarting", f"The store is not ready{cause}")
    if store and weights.active and (setback := store.agent.setback_for(weights.active.serial)):
        return Verdict("Stalled", setback.failure.reason, f"{store.pod}: {setback.failure.message}")
    if not gateway_ready:
        return Verdict("Reconciling", "GatewayStarting", "The gateway is not ready")
    if fleet.spec.engine.type == "external":
        return Verdict("Ready", "Forwarding", "The gateway forwards to the external model")
    return Verdict("Ready", "Serving", f"{serving} of {wanted} engines are serving")


def _wait(engines: Sequence[Engine]) -> str:
    """What the slowest of those that do not serve is at."""
    idle = [engine for engine in engines if not engine.serving]
    if not all(engine.running for engine in idle):
        return "; containers are being created, which includes pulling the image"
    if not all(engine.answers for engine in idle):
        return "; the operator cannot reach some agents yet"
    if not all(engine.agent.holds for engine in idle):
        return "; the weights are being fetched"
    return "; the weights are being loaded" if idle else ""


def adapters_verdict(adapters: Sequence[AdapterStatus], engines: Sequence[Engine]) -> Verdict | None:
    for adapter in adapters:
        if failure := adapter.failure:
            return Verdict("Stalled", failure.reason, f"Adapter {adapter.name}: {failure.message}")
    for adapter in adapters:
        serial = adapter.active.serial if adapter.active and not adapter.target else None
        if any(engine.serving and serial not in engine.agent.adapters for engine in engines):
            return Verdict("Reconciling", "LoadingAdapters", f"Adapter {adapter.name} is being loaded")
    return None


def rollout_status(rollout: ModelRollout, weights: Weights) -> RolloutStatus:
    active, history = weights.active, rollout.status.history
    if active and active not in history[:1]:
        history = (active, *history)[:HISTORY_LENGTH]
    return rollout.status.replace(version=active.version if active else None, history=history)


def rollout_verdict(intent: Intent, weights: Weights, engines: Sequence[Engine]) -> Verdict:
    if weights.rejected and intent.means(weights.rejected.intent):
        return Verdict.stalled(weights.rejected.failure)
    if weights.failure and (intent.means(weights.target) or not weights.target):
        return Verdict.stalled(weights.failure)
    if weights.target is None and intent.means(weights.active):
        return Verdict("Ready", "RolledOut", f"The fleet serves version {intent.version}")
    if not any(engine.present and (intent.is_sent or not engine.is_store) for engine in engines):
        return Verdict("Reconciling", "WaitingForEngines", "The fleet has no engine to take the version")
    if (spread := weights.spread) and spread.paused and intent.means(weights.target):
        end = spread.paused_until or "it is promoted"
        return Verdict("Reconciling", "Paused", f"Version {intent.version} has {spread.percent}% until {end}")
    if weights.phase and intent.means(weights.target):
        return Verdict("Reconciling", weights.phase, f"{weights.phase} version {intent.version}")
    return Verdict("Reconciling", "Queued", "The version before it is being committed")


def group_verdict(status: GroupStatus, weights: Weights) -> Verdict:
    if weights.failure and being_sent(weights):
        return Verdict.stalled(weights.failure)
    if not status.members:
        return Verdict("Reconciling", "WaitingForEngines", "The fleet has no running engine")
    return Verdict("Ready", "RanksAssigned", f"Epoch {status.epoch} has {status.world_size} ranks")
