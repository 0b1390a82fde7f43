"""Reading pods, and their leader's state, as an engine."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from enginefleet.api import names
from enginefleet.api.agent import AgentState
from enginefleet.api.base import Json, seconds_of
from enginefleet.api.bundle import MAX_PODS
from enginefleet.api.errors import MAX_MESSAGE, Failure
from enginefleet.api.fleet import Images
from enginefleet.controller.plan.engines import Engine, Pod
from enginefleet.controller.render.engine import PULL_FAILURES
from enginefleet.controller.render.gangs.volcano import GROUP_ANNOTATION
from enginefleet.transport.agents import AgentLinks, agent_url

_ON_ITS_WAY = ("ContainerCreating", "PodInitializing")
# Kueue holds a pod back with a gate. Volcano says so of a pod that fits while its gang does not.
_QUEUED = ("SchedulingGated", "Schedulable")
_CONDITIONS = ("PodScheduled", "Ready")
_MAX_END = 200


def essentials(body: Json) -> Json:
    """What is read of a pod, which is a fifth of it."""
    spec, status = body["spec"], body.get("status", {})
    return {
        "metadata": {key: value for key, value in body["metadata"].items() if key != "managedFields"},
        "spec": {key: spec[key] for key in ("nodeName", "hostNetwork", "imagePullSecrets") if key in spec}
        | {"containers": [{"image": each.get("image")} for each in spec["containers"]]},
        "status": status
        | {"conditions": [c for c in status.get("conditions", ()) if c["type"] in _CONDITIONS]},
    }


class Observer:
    """Reads again only those engines whose pods or agent have changed."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[list[Json], Engine]] = {}

    def engines(self, pods: Iterable[Json], agents: AgentLinks, images: Images) -> list[Engine]:
        known, self._known, engines = self._known, {}, []
        for group in by_engine(pods):
            uid = group[0]["metadata"]["uid"]
            state = link.state if (link := agents.get(uid)) else None
            bodies, engine = known.get(uid, (None, None))
            if engine is None or bodies != group:
                engine = observe_engine(group, state)
            elif state is not (engine.agent if engine.answers else None):
                engine = replace(engine, answers=state is not None, agent=state or AgentState())
            self._known[uid] = group, engine
            engines.append(with_stale_pulls(engine, group, images))
        return engines


def by_engine(pods: Iterable[Json]) -> list[list[Json]]:
    """The pods that were made together, in the order of their ranks."""
    engines = defaultdict(list)
    for pod in pods:
        engines[pod["metadata"]["labels"].get(names.INSTANCE_LABEL, pod["metadata"]["uid"])].append(pod)
    return [sorted(each, key=_rank) if len(each) > 1 else each for each in engines.values()]


def observe_engine(bodies: Sequence[Json], agent: AgentState | None) -> Engine:
    meta, pods = bodies[0]["metadata"], tuple(map(observe_pod, bodies))
    notes, leader = meta.get("annotations", {}), pods[0] if pods[0].rank == 0 else None
    size = min(_number(notes.get(names.PODS_ANNOTATION, "1")), MAX_PODS)
    return Engine(
        pod=meta["name"],
        uid=meta["uid"],
        index=_number(meta["labels"].get(names.ENGINE_LABEL, "")),
        template=notes.get(names.TEMPLATE_ANNOTATION, ""),
        is_store=names.STORE_LABEL in meta["labels"],
        url=leader.url if leader else None,
        running=bool(leader and leader.running),
        terminating=all(pod.terminating for pod in pods),
        broken=_damage(pods, size),
        size=size,
        pods=pods,
        pod_group=notes.get(GROUP_ANNOTATION),
        answers=agent is not None,
        agent=agent or AgentState(),
    )


def with_stale_pulls(engine: Engine, bodies: Sequence[Json], images: Images) -> Engine:
    """Pods that cannot pull with settings that have been corrected since would wait for ever."""
    if engine.broken or not engine.trouble:
        return engine
    if not any(pod.trouble and pod.trouble.reason in PULL_FAILURES for pod in engine.pods):
        return engine
    spec = bodies[0]["spec"]
    secrets = {each.get("name") for each in spec.get("imagePullSecrets", ())}
    image = images.gateway if engine.is_store else images.engine
    if image in (each.get("image") for each in spec["containers"]) and secrets >= set(images.pull_secrets):
        return engine
    return replace(
        engine, broken="its image cannot be pulled, and the operator's image settings have changed"
    )


def _damage(pods: Sequence[Pod], size: int) -> str | None:
    if failed := [pod for pod in pods if pod.ended]:
        return f"its pod {failed[0].name} has ended: {failed[0].ended}"
    if lost := set(range(size)) - {pod.rank for pod in pods if not pod.terminating}:
        return f"its pod of node rank {min(lost)} is gone, or could not be made"
    return None


def observe_pod(body: Json) -> Pod:
    meta, status = body["metadata"], body.get("status", {})
    containers = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
    scheduled: Json = next((c for c in status.get("conditions", ()) if c["type"] == "PodScheduled"), {})
    node = body.get("spec", {}).get("nodeName", "")
    since = scheduled.get("lastTransitionTime") or meta.get("creationTimestamp")
    ready: Json = next((c for c in status.get("conditions", ()) if c["type"] == "Ready"), {})
    causes = [_cause(each, ready) for each in containers] if node else [scheduled]
    end = ": ".join(filter(None, [status.get("reason", status.get("phase")), status.get("message")]))
    ended = status.get("phase") in ("Failed", "Succeeded")
    return Pod(
        name=meta["name"],
        uid=meta["uid"],
        rank=_rank(body),
        node=node,
        placed_at=seconds_of(since) if node and since else None,
        url=agent_url(body),
        running=any("running" in c["state"] for c in containers if c["name"] in ("engine", "store")),
        terminating="deletionTimestamp" in meta,
        ended=end[:_MAX_END] if ended else None,
        trouble=next(filter(None, map(_trouble, causes)), None),
    )


def _cause(container: Json, ready: Json) -> Json:
    """Why it waits or, if its pod has not been ready since it last died, why it died."""
    state = container["state"]
    waiting: Json = state.get("waiting", {})
    death = state.get("terminated") or container.get("lastState", {}).get("terminated", {})
    has_recovered = "running" in state and (
        container["ready"] or ready.get("lastTransitionTime", "") > state["running"].get("startedAt", "")
    )
    if not death.get("exitCode") or has_recovered or waiting.get("reason") not in (None, "CrashLoopBackOff"):
        return waiting
    name = container["name"]
    if death.get("reason") == "OOMKilled":
        return {"reason": "OutOfMemory", "message": f"container {name} was OOMKilled; it needs more memory"}
    # Not the kubelet's message, which changes with every try.
    why = death.get("message") or "see `kubectl logs --previous`"
    message = f"container {name} ended with status {death['exitCode']}: {why}"
    return {"reason": waiting.get("reason", "Restarting"), "message": message}


def _trouble(cause: Json) -> Failure | None:
    reason = cause.get("reason")
    if not reason or reason in _ON_ITS_WAY:
        return None
    return Failure(
        reason="Queued" if reason in _QUEUED else reason, message=cause.get("message", "")[:MAX_MESSAGE]
    )


def _rank(pod: Json) -> int:
    return _number(pod["metadata"]["labels"].get(names.NODE_RANK_LABEL, ""))


def _number(text: str) -> int:
    return int(text) if text.isdecimal() and len(text) < 6 else 0
