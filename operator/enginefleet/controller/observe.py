"""Reading a pod, and its agent's state, as an engine."""

from enginefleet.api import names
from enginefleet.api.agent import AgentState
from enginefleet.api.base import Json
from enginefleet.api.errors import MAX_MESSAGE, Failure
from enginefleet.controller.plan.engines import Engine
from enginefleet.transport.agents import agent_url

_ON_ITS_WAY = ("ContainerCreating", "PodInitializing")


def observe_engine(pod: Json, agent: AgentState | None) -> Engine:
    meta, status = pod["metadata"], pod.get("status", {})
    states = [
        each["state"] for each in status.get("containerStatuses", ()) if each["name"] in ("engine", "store")
    ]
    state = states[0] if states else {}
    index = meta["labels"].get(names.ENGINE_LABEL, "")
    return Engine(
        pod=meta["name"],
        uid=meta["uid"],
        index=int(index) if index.isdigit() else 0,
        template=meta.get("annotations", {}).get(names.TEMPLATE_ANNOTATION, ""),
        is_store=names.STORE_LABEL in meta["labels"],
        url=agent_url(pod),
        running="running" in state,
        terminating="deletionTimestamp" in meta,
        finished=status.get("phase") in ("Failed", "Succeeded"),
        trouble=_trouble(status, state.get("waiting", {})),
        answers=agent is not None,
        agent=agent or AgentState(),
    )


def _trouble(status: Json, waiting: Json) -> Failure | None:
    unplaced = [
        c for c in status.get("conditions", ()) if (c["type"], c["status"]) == ("PodScheduled", "False")
    ]
    for cause in (*unplaced, waiting):
        if cause.get("reason", _ON_ITS_WAY[0]) not in _ON_ITS_WAY:
            return Failure(reason=cause["reason"], message=cause.get("message", "")[:MAX_MESSAGE])
    return None
