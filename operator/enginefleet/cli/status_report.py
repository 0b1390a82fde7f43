"""What `enginefleet status` says of a fleet, which is also its JSON."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from enginefleet.api.base import Json, Model, Resource, Status
from enginefleet.api.fleet import EngineFleet
from enginefleet.api.pairing import in_force
from enginefleet.api.revision import Stamp
from enginefleet.api.rollout import ModelRollout
from enginefleet.api.scheduling import Counts, Pending
from enginefleet.controller.observe import by_engine, observe_engine, observe_pod
from enginefleet.kube.client import is_ready


class State(Model):
    condition: str
    """Ready, Reconciling or Stalled, or Unknown until the operator has seen the spec."""
    reason: str = ""
    message: str = ""


class PodReport(Model):
    """An engine by its leader, or a gateway, or the store."""

    name: str
    index: int | None = None
    pod: str | None = None
    nodes: tuple[str, ...] = ()
    state: str
    message: str | None = None
    restarts: int | None = None
    weights: Stamp | None = None
    samples: int | None = None


class RolloutReport(Model):
    name: str
    version: int
    strategy: str
    state: State
    step: int | None = None
    """Of a canary, from 1."""
    steps: int | None = None
    percent: int | None = None
    updated: int | None = None
    """The engines that serve the version on its way in."""


class FleetReport(Model):
    name: str
    namespace: str
    engine: str
    method: str
    state: State
    desired: int
    serving: int
    weights: Stamp | None
    rollout: RolloutReport | None
    load: Counts | None
    tags: dict[str, Counts]
    engines: tuple[PodReport, ...]
    others: tuple[PodReport, ...]
    notes: tuple[str, ...]
    """What could not be read, and why."""


class Report(Model):
    fleets: tuple[FleetReport, ...]


class Seen(NamedTuple):
    fleet: EngineFleet
    rollouts: Sequence[ModelRollout] = ()
    agents: Sequence[Json] = ()
    gateways: Sequence[Json] = ()
    loads: Sequence[Pending] = ()
    """Of every ready gateway, or of none."""
    notes: Sequence[str] = ()


def report(seen: Seen) -> FleetReport:
    fleet, status = seen.fleet, seen.fleet.status
    engines = {
        each.index: PodReport(
            name=f"engine {each.index}",
            index=each.index,
            nodes=each.nodes,
            state=each.reason or "Placed",
            message=each.message,
        )
        for each in status.engines
    }
    rows = [_agent(pods, seen) for pods in by_engine(seen.agents)]
    observed = {row.index for row in rows}
    rows += [row for index, row in engines.items() if index not in observed]
    own = sorted((row for row in rows if row.index is not None), key=lambda row: row.index or 0)
    tags = {tag: [load.tags.get(tag, Counts()) for load in seen.loads] for n in seen.loads for tag in n.tags}
    return FleetReport(
        name=fleet.metadata.name,
        namespace=fleet.metadata.namespace,
        engine=fleet.spec.engine.type,
        method=fleet.spec.sync.method,
        state=state_of(fleet, status),
        desired=fleet.spec.engines,
        serving=status.ready_replicas,
        weights=status.weights.active.stamp if status.weights.active else None,
        rollout=_rollout(seen, own),
        load=_total(seen.loads) if seen.loads else None,
        tags={tag: _total(counts) for tag, counts in sorted(tags.items())},
        engines=tuple(own),
        others=(*(row for row in rows if row.index is None), *map(_gateway, seen.gateways)),
        notes=tuple(seen.notes),
    )


def state_of(resource: Resource, status: Status) -> State:
    if holding := status.holding(resource.metadata.generation):
        return State(condition=holding.type, reason=holding.reason, message=holding.message)
    return State(condition="Unknown", message="Waiting for the operator")


def _total(counts: Sequence[Counts]) -> Counts:
    return Counts(active=sum(each.active for each in counts), waiting=sum(each.waiting for each in counts))


def _rollout(seen: Seen, engines: Sequence[PodReport]) -> RolloutReport | None:
    if not seen.rollouts:
        return None
    rollout, weights = in_force(seen.fleet, seen.rollouts), seen.fleet.status.weights
    target = weights.target if rollout.spec.intent.means(weights.target) else None
    spread, trial = weights.spread if target else None, rollout.spec.strategy.trial
    is_stepping = spread and trial and spread.step < len(trial.steps)
    return RolloutReport(
        name=rollout.metadata.name,
        version=rollout.spec.version,
        strategy=rollout.spec.strategy.type,
        state=state_of(rollout, rollout.status),
        step=spread.step + 1 if spread and is_stepping else None,
        steps=len(trial.steps) if trial and is_stepping else None,
        percent=spread.percent if spread else None,
        updated=Counter(each.weights for each in engines)[target.stamp] if target and seen.loads else None,
    )


def _agent(pods: Sequence[Json], seen: Seen) -> PodReport:
    engine, weights = observe_engine(pods, None), seen.fleet.status.weights
    row = _row("store" if engine.is_store else f"engine {engine.index}", pods)
    if engine.is_store:
        return row
    if seen.loads:
        live, samples = seen.loads[0].weights.get(engine.pod), seen.loads[0].engines.get(engine.pod)
    else:
        # Only with nothing on its way in or out does readiness tell what an engine serves.
        is_settled = row.state == "Ready" and not weights.target
        live, samples = weights.active.stamp if weights.active and is_settled else None, None
    return row.replace(index=engine.index, weights=live, samples=samples)


def _gateway(pod: Json) -> PodReport:
    return _row("gateway", [pod])


def _row(name: str, bodies: Sequence[Json]) -> PodReport:
    pods = [observe_pod(body) for body in bodies]
    trouble = next(filter(None, (pod.trouble for pod in pods)), None)
    message = trouble.message if trouble else None
    if all(pod.terminating for pod in pods):
        state, message = "Terminating", None
    elif all(map(is_ready, bodies)):
        state = "Ready"
    elif ended := next(filter(None, (pod.ended for pod in pods)), None):
        state, _, cause = ended.partition(": ")
        message = cause or message
    else:
        state = trouble.reason if trouble else "NotReady" if all(pod.running for pod in pods) else "Pending"
    containers = (each for body in bodies for each in body.get("status", {}).get("containerStatuses", ()))
    return PodReport(
        name=name,
        pod=pods[0].name,
        nodes=tuple(pod.node for pod in pods),
        state=state,
        message=message,
        restarts=sum(each["restartCount"] for each in containers),
    )
