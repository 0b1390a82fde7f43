"""A leader's work. kopf watches, and its events wake a fleet and say what is outdated.

kopf's indices are not used, because they keep objects that were deleted during a gap in the watch. Nor are
its change handlers and timers, which would write annotations and finalizers into users' resources. Pods
have a plain watch: their events are the most by far, and through kopf they would take a third of the time.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, cast

import aiohttp
import kopf

from enginefleet.api.base import GROUP, VERSION, Json
from enginefleet.api.fleet import EngineFleet
from enginefleet.api.group import WeightGroup
from enginefleet.api.names import MANAGED_BY
from enginefleet.api.rollout import ModelRollout
from enginefleet.controller import metrics
from enginefleet.controller.pacing import Rush
from enginefleet.controller.queue import Queue
from enginefleet.controller.reading import resync_seconds
from enginefleet.controller.reconcile import Key, Reconciler
from enginefleet.controller.render.images import ImageSource
from enginefleet.controller.roster import Roster
from enginefleet.kube.client import PAGE_SIZE, PODS, Kube
from enginefleet.kube.lease import Lease
from enginefleet.kube.mirror import follow
from enginefleet.transport import serving
from enginefleet.transport.calls import new_session
from enginefleet.transport.waiting import cancel, race

_RBAC = "rbac.authorization.k8s.io"
_OURS = ",".join(map("=".join, MANAGED_BY.items()))
_CHILDREN = (
    ("", "v1", "secrets"),
    ("", "v1", "services"),
    ("", "v1", "serviceaccounts"),
    ("apps", "v1", "deployments"),
    ("networking.k8s.io", "v1", "ingresses"),
    ("networking.k8s.io", "v1", "networkpolicies"),
    ("policy", "v1", "poddisruptionbudgets"),
    (_RBAC, "v1", "roles"),
    (_RBAC, "v1", "rolebindings"),
)


class Operator:
    def __init__(
        self, kube: Kube, session: aiohttp.ClientSession, images: ImageSource, lease: Lease | None
    ) -> None:
        self._kube = kube
        self._session = session
        self._images = images
        self._lease = lease
        self._queue = Queue(self._reconcile, lambda key: {"namespace": key.namespace, "fleet": key.name})
        self._fleets: dict[Key, Reconciler] = {}
        self._rosters = dict[str, Roster]()
        self._rush = Rush()

    def register(self, registry: kopf.OperatorRegistry, settings: kopf.OperatorSettings) -> None:
        kopf.on.event(GROUP, VERSION, EngineFleet.plural, registry=registry)(self._on_fleet)
        for resource in (ModelRollout, WeightGroup):
            kopf.on.event(GROUP, VERSION, resource.plural, registry=registry)(self._on_dependent)
        for child in _CHILDREN:
            kopf.on.event(*child, registry=registry)(self._on_child)
            settings.watching.label_selectors[child] = _OURS
        kopf.on.login(registry=registry)(kopf.login_via_client)

    async def _on_fleet(self, *, event: kopf.RawEvent, body: kopf.Body, **_: Any) -> None:
        key = Key(body["metadata"]["namespace"], body["metadata"]["name"])
        group = body["spec"].get("placement", {}).get("group", ())
        for name in {key.name, *group}:
            self._on_resource(name, event)
        if event["type"] == "ADDED" and key not in self._fleets and not group:
            self._reconciler(key).reading.begin(
                cast(Json, event["object"]), resync_seconds(len(self._fleets))
            )

    async def _on_dependent(self, *, event: kopf.RawEvent, body: kopf.Body, **_: Any) -> None:
        self._on_resource(body["spec"]["fleet"], event)

    def _on_resource(self, fleet: str, event: kopf.RawEvent) -> None:
        body = cast(Json, event["object"])
        key = Key(body["metadata"]["namespace"], fleet)
        if reconciler := self._fleets.get(key):
            if event["type"] == "MODIFIED":
                reconciler.reading.hear(body)
            else:
                reconciler.reading.discard()
        self._mind_gap(key, event)
        self._queue.wake(key)

    async def _on_child(self, *, event: kopf.RawEvent, resource: kopf.Resource, **_: Any) -> None:
        for key in () if _is_only_counted(resource, event) else self._owners(cast(Json, event["object"])):
            self._fleets[key].distrust_children()
            self._mind_gap(key, event)
            self._queue.wake(key)

    def _mind_gap(self, key: Key, event: kopf.RawEvent) -> None:
        """After a gap in a watch, kopf lists all objects again, in events without a type."""
        if event["type"] is None and (reconciler := self._fleets.get(key)):
            reconciler.reading.discard()

    async def follow_pods(self, namespace: str) -> None:
        """Of all namespaces, for ""."""
        path = PODS.path(namespace)

        async def begin() -> str:
            version = await self._kube.version_of(path)
            for key, reconciler in self._fleets.items():
                if namespace in ("", key.namespace):
                    reconciler.reading.discard()  # Or a fleet that went with its pods would get new ones.
                    self._rosters[key.namespace].discard()
                    self._queue.wake(key)
            return version

        await follow(self._kube, path, begin, self._on_pod, labelSelector=_OURS)

    def _on_pod(self, body: Json, kind: str) -> None:
        meta, is_gone = body["metadata"], kind == "DELETED"
        if roster := self._rosters.get(meta["namespace"]):
            roster.hear(body, is_gone=is_gone)
        is_lost = is_gone or "deletionTimestamp" in meta or body.get("status", {}).get("phase") == "Failed"
        for key in self._owners(body):
            if is_lost:
                self._queue.wake(key)
            else:
                self._fleets[key].wake_soon()

    def _owners(self, body: Json) -> list[Key]:
        """Anybody may name any owner. A fleet that exists is known from its own events."""
        meta = body["metadata"]
        owners = (each for each in meta.get("ownerReferences", ()) if each["kind"] == EngineFleet.__name__)
        return [key for each in owners if (key := Key(meta["namespace"], each["name"])) in self._fleets]

    def _reconciler(self, key: Key) -> Reconciler:
        if key not in self._fleets:
            roster = self._rosters.setdefault(key.namespace, Roster(self._kube, key.namespace))
            wake = partial(self._queue.wake, key)
            self._fleets[key] = Reconciler(
                key, self._kube, roster, self._rush, self._session, self._images, wake, self._lease
            )
        return self._fleets[key]

    async def _reconcile(self, key: Key) -> float | None:
        with metrics.passing():
            pause = await self._reconciler(key).run(resync_seconds(len(self._fleets)))
        if pause is None:
            del self._fleets[key]
            if all(each.namespace != key.namespace for each in self._fleets):
                del self._rosters[key.namespace]
        return pause

    def standings(self) -> list[metrics.Standing]:
        return [reconciler.standing for reconciler in self._fleets.values()]

    async def close(self) -> None:
        await self._queue.close()
        for reconciler in list(self._fleets.values()):
            await reconciler.close()


def _is_only_counted(resource: kopf.Resource, event: kopf.RawEvent) -> bool:
    """A budget's status changes with every pod's readiness, and is no sign of drift."""
    body = cast(Json, event["object"])
    seen = body.get("status", {}).get("observedGeneration") == body["metadata"].get("generation")
    return resource.plural == "poddisruptionbudgets" and event["type"] == "MODIFIED" and seen


class _NoDiffs(kopf.DiffBaseStorage):
    """For every event kopf would copy the whole object, to find changes that no handler of ours asks for."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        return None


async def watch(images: ImageSource, namespaces: Sequence[str], lease: Lease | None) -> None:
    """Reconcile the fleets of these namespaces, where "" is all. Returns if a watch fails for good."""
    logging.getLogger("kopf.objects").setLevel(logging.WARNING)  # Or it logs a line for every event.
    registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # It would need to list the cluster's namespaces and CRDs.
    settings.process.ultimate_exiting_timeout = None  # The process outlives kopf.
    settings.persistence.diffbase_storage = _NoDiffs()
    settings.queueing.idle_timeout = 0.05  # For so long it keeps each object's last event in memory.
    settings.watching.chunk_size = PAGE_SIZE
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    settings.watching.connect_timeout = 10
    settings.networking.request_timeout = 30
    async with aclosing(await Kube.connect()) as kube, new_session() as session:
        operator = Operator(kube, session, images, lease)
        operator.register(registry, settings)
        # Not kopf.operator(), which on its way out cancels every task of the process.
        tasks = await kopf.spawn_tasks(
            registry=registry,
            settings=settings,
            standalone=True,
            clusterwide="" in namespaces,
            namespaces=list(filter(None, namespaces)),
        )
        serving.heed_signals()  # kopf has taken them over.
        try:
            with metrics.leading(operator.standings):
                ended = asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                await race(ended, *map(operator.follow_pods, namespaces))
        finally:
            await operator.close()
            await cancel(*tasks)
