"""What must hold once the faults have stopped."""

import asyncio
import json
import re

from enginefleet.api.fleet import EngineFleet
from tests.simulation.checkpoints import is_sound, kind_of
from tests.simulation.guarantees import HANG, LEVEL_TRIGGERED, LOST_REQUEST
from tests.simulation.world import FLEET

BOUND_SECONDS = 150
"""Two of the operator's resyncs, and the restarts of a few engines."""
_OWN_TO_A_RUN = re.compile(
    r'"(uid|resourceVersion|generation|creationTimestamp|[\w./]*/instance)": "?[\w:-]+"?'
)


async def check(world, user):
    """The fleet converges or says why it cannot, and then converges once that is put right."""
    await until(world, lambda: not any(each.publishing for each in user.trainers if each.process.alive))
    await until(world, lambda: not shortfall(world) or _is_excused(world, user))
    if shortfall(world):
        await _repair(world, user)
    await _check_rest(world)
    return user.spec, objects(world)


async def rest(world):
    """Until the fleet is as it should be, and the operator has done nothing for a second."""
    effects, end = None, world.loop.time() + BOUND_SECONDS
    while effects != world.effects:
        if world.loop.time() > end:
            world.fail(LEVEL_TRIGGERED, f"the operator never rests; it is {world.last_effect}")
        await until(world, lambda: not shortfall(world))
        effects = world.effects
        await asyncio.sleep(1)


async def _check_rest(world):
    """A converged fleet answers, and not even a new release of the operator writes or changes a goal."""

    def footprint():
        agents = (pod.agent for pod in world.nodes.pods.values() if pod.agent)
        return world.api.writes, [agent.context.goal.id for agent in agents]

    await rest(world)
    before = footprint()
    world.request()
    world.note("a new release of the operator starts")
    world.kill_operator(world.operators[0].process)
    world.start_operator(tag="2")
    await asyncio.sleep(2)
    if world.fleet.spec.replicas and (pending := world.gateway.dispatch.scheduler.tickets):
        world.fail(LOST_REQUEST, f"the fleet has converged, and has not answered {list(pending)}")
    if footprint() != before:
        world.fail(LEVEL_TRIGGERED, f"the fleet had converged, and the operator is {world.last_effect}")


async def until(world, holds):
    end = world.loop.time() + BOUND_SECONDS
    while not holds():
        if world.loop.time() > end:
            world.fail(HANG, f"{BOUND_SECONDS} s after the last fault or change, {shortfall(world)}")
        await asyncio.sleep(1)


def shortfall(world):
    """How the fleet differs from what the user asks for, by its statuses and by what the engines hold."""
    fleet, rollout = world.fleet, world.rollout
    for resource in filter(None, [fleet, rollout]):
        ready = resource.status.condition("Ready")
        if not ready or ready.observed_generation != resource.metadata.generation:
            return f"the {type(resource).__name__} is not observed"
        if ready.status != "True":
            return f"the {type(resource).__name__} says {ready.reason}: {ready.message}"
    weights, pods = fleet.status.weights, list(world.nodes.pods.values())
    active, spec = weights.active, fleet.spec
    if spec.replicas and (weights.target or (rollout and not rollout.spec.intent.means(active))):
        return "all is called ready, but the version that is asked for is not active"
    if len(pods) != spec.replicas * spec.shape.pods + (spec.sync.method == "delta"):
        return f"the pods are {[pod.host for pod in pods]}"
    for pod in (each for each in pods if each.leads):
        if not pod.agent or (active and spec.replicas and active.digest not in pod.disk.checkpoints):
            return f"{pod.host} lacks the active version"
        if pod.agent.supervisor and not (pod.agent.state().serves(active.serial) and not pod.engine.killed):
            return f"{pod.host} does not serve the active version"
    return None if len(world.operators) == 1 and world.gateway else "the operator or the gateway is away"


def objects(world):
    """All that the operator has made, less what differs between two runs."""
    found = []
    for plural, bodies in world.api.objects.items():
        for body in bodies.values():
            if not body["apiVersion"].startswith("enginefleet") and plural != "secrets":
                spec = body.get("spec", {}) | {"nodeName": None}
                meta = body["metadata"] | ({"name": None} if plural == "pods" else {})
                text = json.dumps(body | {"metadata": meta, "spec": spec, "status": None}, sort_keys=True)
                found.append(
                    re.sub(r"[0-9a-f]{16}|engine-\d|engine\": \"\d", "", _OWN_TO_A_RUN.sub("", text))
                )
    return sorted(found)


def fresh(spec):
    """The story of a fleet that has had this spec from the start."""

    async def story(world):
        world.put(EngineFleet, spec | {"model": spec["model"] | FLEET["model"]})
        await until(world, lambda: not shortfall(world))
        return objects(world)

    return story


def _is_excused(world, user):
    """Whether it waits for the user, says so, and has a cause that the simulation knows to be true."""
    fleet, rollout = world.fleet, world.rollout
    weights = fleet.status.weights
    said = {
        condition.reason if condition.type == "Reconciling" else condition.type
        for resource in filter(None, [fleet, rollout])
        for condition in resource.status.conditions
        if condition.status == "True" and condition.observed_generation == resource.metadata.generation
    }
    held = {digest for pod in world.nodes.pods.values() for digest in pod.disk.checkpoints}
    held |= {digest for each in user.trainers if each.process.alive for digest in each.snapshots}

    def is_out_of_reach(version):
        if version.source:
            return not is_sound(version.source)
        digest = version.published.digest
        return digest not in held or kind_of(digest) != "good"

    out_of_reach = any(map(is_out_of_reach, filter(None, [weights.active, weights.target])))
    # A canary cannot tell whether it was the version that killed its engine.
    causes = [
        "Aborted",
        "ProgressDeadlineExceeded",
        *["EngineFailed"] * bool(world.guarantees.engines_killed),
    ]
    rejected = weights.rejected
    given_up = rejected and (is_out_of_reach(rejected.intent) or rejected.failure.reason in causes)
    return (
        ("Stalled" in said and (out_of_reach or given_up or fleet.spec.engine.args))
        or ("Paused" in said and weights.spread and not weights.spread.paused_until)
        or (not fleet.spec.replicas and said - {"Ready"})
        # It waits for its trainer, which may come back.
        or ("Staging" in said and out_of_reach and weights.target.is_sent)
    )


async def _repair(world, user):
    world.note(f"it needs the user: {shortfall(world)}")
    model, replicas = user.spec["model"] | FLEET["model"], max(user.spec["replicas"], 1)
    user.change(engine=FLEET["engine"], model=model, replicas=replicas)
    if user.trains:
        user.start_trainer()
        result = await user.publish("good", rewind=True, seconds=BOUND_SECONDS)
        if isinstance(result, Exception):
            world.fail(HANG, f"a good version was not served: {result!r}")
    elif world.rollout or world.fleet.status.weights.active:
        user.declare("good", {})
