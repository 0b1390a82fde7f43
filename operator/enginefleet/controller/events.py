"""Kubernetes Events for what happened to a resource."""

import logging
from collections.abc import Sequence

from enginefleet.api.base import API_VERSION, Resource, Status
from enginefleet.api.group import WeightGroup
from enginefleet.api.rollout import ModelRollout
from enginefleet.kube.client import Kube, KubeError, now

log = logging.getLogger(__name__)

_MAX_NAMES = 12


async def record(kube: Kube, about: Resource, reason: str, message: str, *, warning: bool = False) -> None:
    meta, kind = about.metadata, type(about).__name__
    fleet = about.spec.fleet if isinstance(about, ModelRollout | WeightGroup) else meta.name
    version = about.spec.version if isinstance(about, ModelRollout) else None
    where = {"namespace": meta.namespace, "fleet": fleet, "kind": kind, "version": version, "code": reason}
    log.log(logging.WARNING if warning else logging.INFO, "%s", message, extra=where)
    subject = {"apiVersion": API_VERSION, "kind": kind, "namespace": meta.namespace, "name": meta.name}
    event = {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"namespace": meta.namespace, "generateName": f"{meta.name[:50].rstrip('.-')}-"},
        "involvedObject": subject | {"uid": meta.uid},
        "type": "Warning" if warning else "Normal",
        "reason": reason,
        "message": message[:1000],
        "source": {"component": "enginefleet"},
        "firstTimestamp": now(),
        "lastTimestamp": now(),
        "count": 1,
    }
    try:
        await kube.create(event)
    except KubeError as error:
        log.warning("could not record the event: %s", error, extra=where)


async def record_pods(kube: Kube, fleet: Resource, made: Sequence[str]) -> None:
    more = f" and {len(made) - _MAX_NAMES} more" if len(made) > _MAX_NAMES else ""
    await record(kube, fleet, "PodCreated", f"Created {', '.join(made[:_MAX_NAMES])}{more}")


async def record_change(kube: Kube, about: Resource, old: Status, new: Status) -> None:
    """Record that the resource has become ready or has stalled."""
    # A trainer publishes every few seconds, and the rollout's history has each version.
    routine = isinstance(about, ModelRollout) and about.spec.published
    for kind in ("Stalled",) if routine else ("Ready", "Stalled"):
        before, after = old.condition(kind), new.condition(kind)
        if after is None or after.status == "False":
            continue
        if before is None or (before.status, before.message) != (after.status, after.message):
            await record(kube, about, after.reason, after.message, warning=kind == "Stalled")
