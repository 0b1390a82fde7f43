"""A namespace's agent pods: listed now and then, and kept current by events and by our own writes."""

import asyncio
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import NamedTuple

from enginefleet.api.base import Json
from enginefleet.api.fleet import EngineFleet
from enginefleet.api.names import AGENT_LABEL, Names
from enginefleet.controller.observe import essentials
from enginefleet.kube.client import PODS, Kube, KubeError

_SECONDS_PER_POD = 1


class _Entry(NamedTuple):
    version: int
    stem: str | None
    """Of its fleet. None if it is gone, which is remembered since the reply to its creation may be behind."""
    body: Json
    name: str
    owners: list[str]
    """Kept apart from the body, since every pass of every fleet looks at them."""


class Roster:
    """Listing 1,000 pods takes longer than replacing one may. Of two reports, the later version counts.

    A gap in the watch hides deletions, so it has to be followed by `discard`.
    """

    def __init__(self, kube: Kube, namespace: str) -> None:
        self._kube = kube
        self._namespace = namespace
        self._entries: dict[str, _Entry] = {}
        self._listed = self._length = 0
        self._listed_at = -math.inf
        self._listing = asyncio.Lock()

    def discard(self) -> None:
        self._listed_at = -math.inf

    def hear(self, body: Json, *, is_gone: bool = False) -> None:
        meta = body["metadata"]
        version, known = int(meta["resourceVersion"]), self._entries.get(meta["uid"])
        if version > self._listed and (known is None or version > known.version or is_gone):
            stem = None if is_gone else meta.get("labels", {}).get(AGENT_LABEL)
            owners = [each["uid"] for each in meta.get("ownerReferences", ())]
            kept = essentials(body) if stem else {}
            self._entries[meta["uid"]] = _Entry(version, stem, kept, meta["name"], owners)

    async def pods_of(self, fleet: EngineFleet, seconds: float) -> list[Json]:
        """A list is trusted for so many seconds, or longer if it is a long one."""
        async with self._listing:
            if time.monotonic() >= self._listed_at + max(seconds, _SECONDS_PER_POD * self._length):
                await self._list()
        stem, uid = Names(fleet.metadata.name).stem, fleet.metadata.uid
        own = [each for each in self._entries.values() if each.stem == stem and uid in each.owners]
        self._length = max(self._length, len(own))  # A new fleet's first list was empty.
        # A status names the first pod in trouble. That must not depend on the order in which events came.
        return [each.body for each in sorted(own, key=attrgetter("name"))]

    async def create(self, body: Json) -> Json:
        with self._writing():
            self.hear(made := await self._kube.create(body))
        return made

    async def delete(self, name: str, uid: str) -> None:
        with self._writing():
            left = await self._kube.delete(PODS.path(self._namespace, name), uid)
        if left and "deletionTimestamp" in left["metadata"]:
            self.hear(left)
        else:
            self.discard()

    async def _list(self) -> None:
        found = set[str]()

        def take(body: Json) -> None:
            found.add(body["metadata"]["uid"])
            self.hear(body)

        # Set first: a gap that shows during the request must make the next pass list again.
        self._entries, self._listed, self._listed_at = {}, 0, time.monotonic()
        try:
            self._listed = int(
                await self._kube.scan(PODS.path(self._namespace), take, labelSelector=AGENT_LABEL)
            )
        except BaseException:
            self.discard()
            raise
        self._length = len(found)
        # A late event may have spoken of a pod that had gone by the time of the list.
        self._entries = {
            uid: each for uid, each in self._entries.items() if uid in found or each.version > self._listed
        }

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except KubeError as error:
            if not 400 <= error.status < 500:
                self.discard()  # It may have had its effect all the same.
            raise
