"""A fleet's resources, read live from the API server whenever they may have changed."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from enginefleet.api.base import Json, Resource, Status
from enginefleet.api.fleet import EngineFleet
from enginefleet.api.group import WeightGroup
from enginefleet.api.rollout import ModelRollout
from enginefleet.kube.client import Kube


def resync_seconds(fleets: int) -> float:
    """How long what was read is trusted without an event. Many fleets must not make an operator busy."""
    return max(60, 6 * fleets)


@dataclass
class _Copy:
    fleet: EngineFleet | None
    others: Sequence[EngineFleet]
    """The fleets that it is placed with."""
    rollouts: list[ModelRollout] = field(default_factory=list)
    groups: list[WeightGroup] = field(default_factory=list)
    has_dependents: bool = False


class Reading:
    """Most passes are woken by an agent, or by our own write. Those need not ask the API server again.

    Any other event discards the copy, except a change of a rollout, for which a trainer may be waiting.
    """

    def __init__(self, kube: Kube, namespace: str, name: str) -> None:
        self._kube = kube
        self._namespace = namespace
        self._name = name
        self._copy: _Copy | None = None
        self._expires = 0.0
        self._own_writes: deque[str] = deque(maxlen=32)
        self._heard: list[str] = []

    def discard(self) -> None:
        self._expires = 0.0

    def begin(self, body: Json, seconds: float) -> None:
        """From the event of a lone fleet's creation, which saves its pods the wait for a read."""
        self._copy, self._expires = _Copy(EngineFleet.model_validate(body), []), time.monotonic() + seconds

    def hear(self, body: Json) -> None:
        """Of a modified resource. The event may come before the reply to our own write, or long after it."""
        meta, copy = body["metadata"], self._copy
        # A broadcasting trainer may have changed its group just before, and that event could be behind.
        rollouts = copy.rollouts if copy and copy.fleet and copy.fleet.spec.sync.method != "nccl" else []
        for place, known in enumerate(rollouts):
            if known.metadata.uid == meta["uid"] and "deletionTimestamp" not in meta:
                if _is_later(meta["resourceVersion"], known):
                    rollouts[place] = ModelRollout.model_validate(body)
                return
        self._heard.append(meta["resourceVersion"])

    async def fleets(self, seconds: float) -> tuple[EngineFleet | None, Sequence[EngineFleet]]:
        """The fleet, and those that it is placed with. A new copy is trusted for so many seconds."""
        heard, self._heard = self._heard, []
        if self._copy is None or time.monotonic() >= self._expires or set(heard).difference(self._own_writes):
            read = partial(self._kube.read, EngineFleet, self._namespace)
            # Set first: an event that arrives during the reads must make the next pass read again.
            self._copy, self._expires = None, time.monotonic() + seconds
            fleet = await read(self._name)
            names = [each for each in fleet.group if each != self._name] if fleet else []
            self._copy = _Copy(fleet, list(filter(None, await asyncio.gather(*map(read, names)))))
        return self._copy.fleet, self._copy.others

    async def dependents(self) -> tuple[list[ModelRollout], list[WeightGroup]]:
        """After `fleets`, and apart from it, since pods need not wait for these."""
        copy = self._copy
        assert copy
        if not copy.has_dependents:
            copy.rollouts, copy.groups = await asyncio.gather(
                self._kube.of_fleet(ModelRollout, self._namespace, self._name),
                self._kube.of_fleet(WeightGroup, self._namespace, self._name),
            )
            copy.has_dependents = True
        return list(copy.rollouts), copy.groups

    async def write_status(self, resource: EngineFleet | ModelRollout | WeightGroup, status: Status) -> None:
        version = await self._kube.write_status(resource, status)
        self._own_writes.append(version)

        def updated[R: (EngineFleet, ModelRollout, WeightGroup)](each: R) -> R:
            if each.metadata.uid != resource.metadata.uid or not _is_later(version, each):
                return each
            return each.replace(metadata=each.metadata.replace(resource_version=version), status=status)

        if copy := self._copy:
            copy.fleet = copy.fleet and updated(copy.fleet)
            copy.rollouts = [updated(each) for each in copy.rollouts]
            copy.groups = [updated(each) for each in copy.groups]


def _is_later(version: str, known: Resource) -> bool:
    """Kubernetes promises that the versions of one kind can be compared as numbers."""
    return int(version) > int(known.metadata.resource_version)
