"""The operator's metrics. Only a leader has any about fleets, so that none is counted twice."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from prometheus_client import REGISTRY, Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric, SummaryMetricFamily

from enginefleet.api.base import Condition
from enginefleet.api.fleet import EngineFleet
from enginefleet.controller.plan.fleet import Plan
from enginefleet.kube.client import KubeError
from enginefleet.transport.metrics import SECONDS

_LEADER = Gauge("enginefleet_operator_leader", "Whether this operator is the one that reconciles.")
_PASSES = Histogram("enginefleet_operator_pass_seconds", "Passes over a fleet.", buckets=SECONDS)
_FAILURES = Counter("enginefleet_operator_failures", "Passes that failed, other than by a conflict.")
_FLEET = ("namespace", "fleet")
_GAUGES = {
    "desired_engines": "The engines that the spec asks for.",
    "serving_engines": "Those that take requests.",
    "version": "The version that the fleet serves.",
    "serial": "Its serial.",
}


class Standing:
    """How the last pass left one fleet."""

    def __init__(self, namespace: str, name: str) -> None:
        self.labels = namespace, name
        self.gauges: dict[str, int] = {}
        self.conditions: list[tuple[str, str, Condition]] = []
        """With the kind and the name of their resource."""
        self.updates, self.update_seconds = 0, 0.0
        self._target: tuple[int, float] | None = None

    def note(self, fleet: EngineFleet, plan: Plan) -> None:
        active, target = plan.status.weights.active, plan.status.weights.target
        self.gauges = {"desired_engines": fleet.spec.engines, "serving_engines": plan.status.ready_replicas}
        self.gauges |= dict(active.stamp) if active else {}
        self.conditions = [
            (type(resource).__name__, resource.metadata.name, condition)
            for resource, status in ((fleet, plan.status), *plan.rollouts, *plan.groups)
            for condition in status.conditions
        ]
        serial, since = self._target or (None, 0)
        if active and active.serial == serial:
            self.updates += 1
            self.update_seconds += time.monotonic() - since
        if target is None or target.serial != serial:
            self._target = (target.serial, time.monotonic()) if target else None


@dataclass(eq=False)
class _Fleets:
    standings: Callable[[], Iterable[Standing]]

    def collect(self) -> Iterator[Metric]:
        gauges = {
            name: GaugeMetricFamily(f"enginefleet_fleet_{name}", meaning, labels=_FLEET)
            for name, meaning in _GAUGES.items()
        }
        updates = SummaryMetricFamily(
            "enginefleet_fleet_update_seconds", "From asking for a version to serving it.", labels=_FLEET
        )
        conditions = GaugeMetricFamily(
            "enginefleet_condition",
            "Whether a resource's condition holds.",
            labels=(*_FLEET, "kind", "name", "condition", "reason"),
        )
        for each in filter(lambda each: each.gauges, self.standings()):
            for name, value in each.gauges.items():
                gauges[name].add_metric(each.labels, value)
            updates.add_metric(each.labels, each.updates, each.update_seconds)
            for kind, name, held in each.conditions:
                conditions.add_metric(
                    (*each.labels, kind, name, held.type, held.reason), held.status == "True"
                )
        yield from (*gauges.values(), updates, conditions)


@contextmanager
def leading(standings: Callable[[], Iterable[Standing]]) -> Iterator[None]:
    REGISTRY.register(collector := _Fleets(standings))
    try:
        with _LEADER.track_inprogress():
            yield
    finally:
        REGISTRY.unregister(collector)


@contextmanager
def passing() -> Iterator[None]:
    try:
        with _PASSES.time():
            yield
    except Exception as error:
        _FAILURES.inc(not (isinstance(error, KubeError) and error.status == 409))
        raise
