"""Deleting and creating a fleet's pods, as planned."""

import asyncio
import re
import secrets
from collections.abc import Sequence
from itertools import chain, islice

from enginefleet.api.base import Json, Owner
from enginefleet.api.errors import Failure
from enginefleet.api.fleet import EngineFleet, Images
from enginefleet.api.names import group_name
from enginefleet.controller import events
from enginefleet.controller.children import name_taken, refusal, write
from enginefleet.controller.plan.engines import Engine
from enginefleet.controller.plan.pods import OUTDATED, PodPlan
from enginefleet.controller.render.engine import engine_pods
from enginefleet.controller.render.gangs.volcano import pod_group
from enginefleet.controller.render.store import store_pod
from enginefleet.controller.roster import Roster
from enginefleet.kube.client import Kind, Kube, KubeError

_CREATES_AT_ONCE = 32


async def change_pods(
    kube: Kube, roster: Roster, fleet: EngineFleet, images: Images, engines: PodPlan, store: PodPlan
) -> tuple[list[str], KubeError | None]:
    """Returns the names of the pods that it has made, and why it has not made the rest."""
    # Rendered a batch at a time: ten thousand at once would hold up every other fleet.
    pods = chain(
        (store_pod(fleet, images) for _ in store.create),
        (pod for index in engines.create for pod in engine_pods(fleet, images, index, secrets.token_hex(5))),
    )
    outdated = [each for each in engines.delete if each[1] == OUTDATED]
    await _delete(
        kube, roster, fleet, [each for each in engines.delete + store.delete if each[1] != OUTDATED]
    )
    made: list[str] = []
    try:
        if outdated:
            await _try_out(kube, next(engine_pods(fleet, images, 0, "trial")))
            await _delete(kube, roster, fleet, outdated)
        while batch := list(islice(pods, _CREATES_AT_ONCE)):
            await _create(roster, batch, made)
    except KubeError as error:
        return made, error
    return made, None


def pod_refusal(error: KubeError) -> Failure:
    """The message names the pod, whose random suffix would make every attempt a new status."""
    failure = refusal(error)
    return failure.replace(message=re.sub(r'(-engine[-\d]+-|-store-)\w{5}"', r'\1*"', failure.message))


async def _delete(
    kube: Kube, roster: Roster, fleet: EngineFleet, engines: Sequence[tuple[Engine, str]]
) -> None:
    for engine, reason in engines:
        # The leader first, since followers keep their ranks running until it has drained.
        doomed = [pod for pod in engine.pods if not pod.terminating]
        for pod in doomed:
            await roster.delete(pod.name, pod.uid)
        await events.record(
            kube, fleet, "PodDeleted", f"Deleted {', '.join(pod.name for pod in doomed)}: {reason}"
        )


async def _try_out(kube: Kube, pod: Json) -> None:
    """No engine is given up for a pod that can never be made. A quota may well refuse it until then."""
    try:
        await kube.create(pod, dryRun="All")
    except KubeError as error:
        if "exceeded quota" not in str(error):
            raise


async def _create(roster: Roster, batch: list[Json], names: list[str]) -> None:
    # All of a batch must have ended before the next pass counts pods, whatever failed.
    made = await asyncio.gather(*map(roster.create, batch), return_exceptions=True)
    names += [pod["metadata"]["name"] for pod in made if isinstance(pod, dict)]
    if errors := [error for error in made if isinstance(error, BaseException)]:
        raise errors[0]


def _owners(body: Json) -> set[str]:
    return {owner["uid"] for owner in body["metadata"].get("ownerReferences", ())}


async def ensure_pod_groups(
    kube: Kube, fleet: EngineFleet, others: Sequence[EngineFleet], engines: Sequence[Engine]
) -> Failure | None:
    """For Volcano. An engine's own PodGroup belongs to its leader's pod, and goes with that."""
    gang, wanted = fleet.spec.placement.gang, {}
    if gang is None or gang.scheduler != "volcano":
        return None
    # The pods of a fleet that was placed earlier may have moved on to PodGroups of their own.
    fleets = sorted(
        [fleet, *(each for each in others if not each.status.group_placed)],
        key=lambda each: each.metadata.name,
    )
    for engine in engines:
        if (name := engine.pod_group) and not (engine.placed or engine.terminating):
            if name == group_name(fleet.group):
                counts, owners = (
                    [(each, each.spec.engines) for each in fleets],
                    list(map(EngineFleet.as_owner, fleets)),
                )
            else:
                counts, owners = (
                    [(fleet, 1)],
                    [Owner(api_version="v1", kind="Pod", name=engine.pod, uid=engine.uid)],
                )
            wanted[name] = pod_group(name, gang, counts, owners)
    try:
        for name, group in wanted.items():
            actual = await kube.get(Kind.of_object(group).path(fleet.metadata.namespace, name))
            if actual and not _owners(actual) & _owners(group):
                return name_taken(group)
            await write(kube, group, actual)
    except KubeError as error:
        if error.status == 404:
            return Failure(reason="SchedulerMissing", message="The cluster has no PodGroups; install Volcano")
        return refusal(error)
    return None
