"""A patch is staged and committed under a serial that was set aside for it, and for nothing else."""

import asyncio

import pytest

from enginefleet.api.agent import Goal
from enginefleet.api.errors import VersionConflictError
from enginefleet.api.publishing import Published
from enginefleet.controller import reconcile
from enginefleet.controller.plan import versions
from enginefleet_engine.agent import transfers
from tests.simulation import ending, guarantees
from tests.simulation.checkpoints import digest_of
from tests.simulation.loop import CURRENT
from tests.simulation.story import serving
from tests.simulation.trainer import Trainer
from tests.simulation.world import ViolationError, simulate


async def abandoned_while_staging(world):
    """Version 1 has serial 2. The trainer of version 2 dies before it has sent anything."""
    user = await serving(world, "delta", 2)
    await user.publish("good")
    await asyncio.sleep(1)
    user.publish("good")
    async with asyncio.timeout(1):
        while world.rollout.spec.version != 2:
            await asyncio.sleep(0.0001)
        user.trainers[0].process.kill()
        while not all(pod.agent.context.goal.stage for pod in world.nodes.pods.values()):
            await asyncio.sleep(0.001)
    assert {pod.agent.context.goal.stage.revision.serial for pod in world.nodes.pods.values()} == {3}
    assert (world.fleet.status.weights.serial, world.fleet.status.weights.target) == (3, None)


def resuming(meanwhile):
    async def story(world):
        await abandoned_while_staging(world)
        if meanwhile == "a new operator":
            world.kill_operator(world.operators[0].process)
        elif meanwhile == "no rollout":
            world.delete("modelrollouts")
            await asyncio.sleep(0.1)
        served = await Trainer(world, "second").publish(2, digest_of("good", 99), rewind=True)
        await ending.rest(world)
        return served

    return story


@pytest.mark.parametrize("meanwhile", ["nothing", "a new operator", "no rollout"])
def test_other_weights_of_the_same_version_get_another_serial(meanwhile):
    served = simulate(0, resuming(meanwhile))
    assert (served.version, served.serial, served.digest) == (2, 4, digest_of("good", 99))


def test_the_simulation_notices_a_spare_that_is_used_twice(monkeypatch):
    def still_free(*arguments):
        return (spare := real(*arguments)) and spare._replace(unwritten=None)

    real = reconcile.taken_spare
    monkeypatch.setattr(reconcile, "taken_spare", still_free)
    with pytest.raises(ViolationError, match=guarantees.WRONG_WEIGHTS):
        simulate(0, resuming("nothing"))


async def orphaned_in_the_commit(world):
    """The agent serves version 2 as serial 3, which no status shows. The operator is back in a second."""
    user = await serving(world, "delta", 2)
    await user.publish("good")
    await asyncio.sleep(1)
    user.publish("good")
    agent = next(pod.agent for pod in world.nodes.pods.values() if pod.engine)
    while agent.state().wanted != 3:
        await asyncio.sleep(0.0001)
    world.kill_operator(world.operators[0].process, back_in=3)
    await asyncio.sleep(2)
    assert (world.fleet.status.weights.serial, world.fleet.status.weights.target) == (3, None)
    return user, agent


@pytest.mark.parametrize(
    ("is_same", "rewind", "end"),
    [(False, False, VersionConflictError), (False, True, Published), (True, False, Published)],
)
def test_other_weights_take_the_number_of_a_version_that_no_status_shows_only_by_a_rewind(
    is_same, rewind, end
):
    async def story(world):
        user, _ = await orphaned_in_the_commit(world)
        user.trainers[0].process.kill()
        digest = world.rollout.spec.published.digest if is_same else digest_of("good", 99)
        return await Trainer(world, "second").publish(2, digest, rewind=rewind)

    assert type(simulate(0, story)) is end


def crashing_in_the_commit(meanwhile):
    """Returns what an engine serves from then on."""

    async def story(world):
        (user, agent), stamps = await orphaned_in_the_commit(world), []
        if meanwhile != "nothing":
            user.trainers[0].process.kill()
            world.delete("modelrollouts")
        if meanwhile == "a version that never comes":
            (second := Trainer(world, "second")).publish(3, digest_of("good", 99))
            await asyncio.sleep(0.5)
            second.process.kill()
        for _ in range(10_000):
            if (stamp := (agent.gate.live.version, agent.gate.live.serial)) not in stamps:
                stamps.append(stamp)
            await asyncio.sleep(0.001)
        active = world.fleet.status.weights.active
        assert all(pod.agent.gate.live == active.stamp for pod in world.nodes.pods.values() if pod.engine)
        return stamps

    return story


@pytest.mark.parametrize(
    ("meanwhile", "end"),
    [("nothing", (2, 4)), ("no rollout", (1, 4)), ("a version that never comes", (1, 5))],
)
def test_engines_leave_a_forgotten_spare_for_a_new_serial(meanwhile, end):
    assert simulate(0, crashing_in_the_commit(meanwhile)) == [(2, 3), end]


def test_an_engine_that_still_fetches_does_not_take_the_others_back():
    async def story(world):
        user = await serving(world, "delta", 2)
        await user.publish("good")
        first, receive = {pod.process for pod in world.nodes.pods.values()}, transfers.from_stream
        agent = next(pod.agent for pod in world.nodes.pods.values() if pod.engine)

        async def slowly(*arguments, **options):
            await asyncio.sleep(0 if CURRENT.get() in first else 30)
            return await receive(*arguments, **options)

        world.patch.setattr(transfers, "from_stream", slowly)
        user.change(replicas=3)
        await asyncio.sleep(3)
        user.publish("good")
        while not all(pod.agent.state().wanted == 3 for pod in world.nodes.pods.values()):
            await asyncio.sleep(0.0001)
        assert world.fleet.status.weights.target is None
        world.kill_operator(world.operators[0].process, back_in=3)
        user.trainers[0].process.kill()
        await asyncio.sleep(10)
        return agent.gate.live.version, agent.gate.live.serial

    assert simulate(0, story) == (2, 4)


def test_a_rewind_is_stored_before_it_is_committed():
    async def story(world):
        user, phases = await serving(world, "delta", 2), []
        await user.publish("good")
        await asyncio.sleep(1)
        world.api.listeners.append(lambda *_: phases.append(world.fleet.status.weights.phase))
        return (await user.publish("good", rewind=True)).serial, "Committing" in phases

    assert simulate(0, story) == (3, True)


def test_the_simulation_notices_an_engine_that_returns_to_a_serial(monkeypatch):
    monkeypatch.setattr(Goal, "after", lambda goal, _: goal)
    monkeypatch.setattr(versions, "_has_strays", lambda *_: False)
    with pytest.raises(ViolationError, match="has returned to"):
        simulate(0, crashing_in_the_commit("no rollout"))


def test_a_patch_that_takes_its_time_shows_in_the_status_after_a_second():
    async def story(world):
        await abandoned_while_staging(world)
        await asyncio.sleep(1.2)
        return world.fleet.status.weights

    weights = simulate(0, story)
    assert (weights.phase, weights.target.version, weights.target.serial) == ("Staging", 2, 3)


@pytest.mark.parametrize("replicas", [0, 2])
def test_a_steady_trainer_takes_each_spare_and_leaves_no_gap(replicas):
    async def story(world):
        user = await serving(world, "delta", 2)
        user.change(replicas=replicas)
        await ending.rest(world)
        return [((await user.publish("good")).serial, world.fleet.status.weights.serial) for _ in range(4)]

    assert simulate(0, story) == [(2, 3), (3, 4), (4, 5), (5, 6)]


def test_a_broadcast_is_stored_before_it_is_staged_even_with_a_spare():
    async def story(world):
        user, phases = await serving(world, "delta", 2), []
        await user.publish("good")
        user.change(sync={"method": "nccl"})
        await ending.rest(world)
        world.api.listeners.append(lambda *_: phases.append(world.fleet.status.weights.phase))
        return (await user.publish("good")).serial, "Staging" in phases

    assert simulate(0, story) == (3, True)


def test_a_crash_at_any_moment_of_a_second_patch_leads_to_the_same_weights():
    async def story(world, crash_after):
        user = await serving(world, "delta", 1)
        await user.publish("good")
        await asyncio.sleep(1)
        before = world.effects
        world.crash_at = crash_after and before + crash_after
        served = await user.publish("good")
        await ending.rest(world)
        assert world.fleet.status.weights.active.serial == served.serial
        return world.effects - before, served.digest

    effects, expected = simulate(0, lambda world: story(world, None))
    assert effects > 10
    for step in range(1, effects + 1):
        assert simulate(0, lambda world, step=step: story(world, step))[1] == expected
