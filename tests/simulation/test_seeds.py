"""The guarantees hold under random changes and faults, and under a crash at every step."""

import asyncio
import itertools
import os
import subprocess
import sys

import pytest

from enginefleet.api.errors import PublishRefusedError, TrainerFencedError, VersionConflictError
from enginefleet.api.publishing import Published
from enginefleet.kube.client import KubeError
from tests.simulation import ending, faults
from tests.simulation.checkpoints import digest_of
from tests.simulation.seeds import run_seed, violation_of
from tests.simulation.story import serving
from tests.simulation.trainer import Trainer
from tests.simulation.world import simulate

_CANARY = {"type": "Canary", "canary": {"steps": [{"percent": 50, "pauseSeconds": 2}]}}


def test_seeds():
    for seed in range(200):
        if violation := violation_of(seed):
            pytest.fail(violation, pytrace=False)


def test_a_seed_gives_the_same_run_in_another_process():
    command = [sys.executable, "-m", "tests.simulation", "--seed=1"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": "7"}, text=True)
    assert output.splitlines() == run_seed(1)


@pytest.mark.parametrize(
    ("method", "strategy"),
    [
        ("nccl", None),
        pytest.param("delta", None, marks=pytest.mark.slow),
        pytest.param("restart", {}, marks=pytest.mark.slow),
        pytest.param("checkpoint", {"type": "Rolling"}, marks=pytest.mark.slow),
        pytest.param("checkpoint", _CANARY, marks=pytest.mark.slow),
    ],
)
def test_a_crash_before_or_after_any_write_or_goal_leads_to_the_same_end(method, strategy):
    async def story(world, crash_at):
        world.crash_at = crash_at
        user = await serving(world, method, 1 if method == "nccl" else 2)
        if strategy is None:
            await user.publish("good")
        else:
            user.declare("good", strategy)
        await ending.rest(world)
        weights = world.fleet.status.weights
        return world.effects, (weights.active.serial, weights.active.digest, ending.objects(world))

    effects, expected = simulate(0, lambda world: story(world, None))
    assert effects > 40
    for crash_at in range(1, effects + 1):
        assert simulate(0, lambda world, at=crash_at: story(world, at))[1] == expected


def test_a_restarted_trainer_cannot_take_the_fleet_back_unasked():
    async def story(world):
        await serving(world, "delta", 1)
        first, second = Trainer(world, "first"), Trainer(world, "second")
        digests = (digest_of("good", number) for number in itertools.count(1))
        assert (await first.publish(5, next(digests))).version == 5
        assert isinstance(await second.publish(0, next(digests)), VersionConflictError)
        assert (await second.publish(3, next(digests), rewind=True)).serial == 3
        assert isinstance(await first.publish(6, next(digests)), TrainerFencedError)
        assert world.fleet.status.version == 3

    simulate(0, story)


def test_a_gateway_with_a_deaf_watch_serves_nothing_from_engines_that_the_operator_has_lost():
    async def story(world):
        user = await serving(world, "checkpoint", 1)
        world.gateway.kube.drop_events(30)
        faults.hide_engine(world, user)
        user.change(replicas=2)
        user.declare("good", {})
        await ending.rest(world)

    simulate(0, story)


@pytest.mark.parametrize("change", ["deleted", "declared"])
def test_a_gateway_that_missed_a_change_of_the_rollout_does_not_write_over_it(change):
    async def story(world):
        user = await serving(world, "delta", 2)
        await user.publish("good")
        world.gateway.kube.drop_events(60)
        world.delete("modelrollouts")
        if change == "declared":
            user.declare("good", {})
        return await user.publish("good"), world.rollout.spec

    result, spec = simulate(0, story)
    if change == "declared":
        assert (type(result), spec.published) == (PublishRefusedError, None)
    else:
        assert result.version == spec.version == 2


@pytest.mark.parametrize(
    ("message", "passes"),
    [
        ('is forbidden: User "system:serviceaccount:a:b" cannot patch resource "modelrollouts"', True),
        ("is forbidden: not yet ready to handle request", True),
        ('admission webhook "freeze" denied the request', False),
    ],
)
def test_a_publish_outlasts_the_refusals_of_a_starting_api_server_but_not_of_a_policy(message, passes):
    async def story(world):
        user, handle, left = await serving(world, "delta", 1), world.api.handle, [403] * 3

        def refusing(method, path, *rest):
            if left and method != "GET" and "modelrollouts" in path:
                raise KubeError(left.pop(), message)
            return handle(method, path, *rest)

        world.api.handle = refusing
        return await user.publish("good")

    assert type(simulate(0, story)) is (Published if passes else PublishRefusedError)


@pytest.mark.parametrize("strategy", [{"type": "Rolling"}, _CANARY])
def test_a_gradual_rollout_saves_a_fleet_that_has_lost_its_version_for_good(strategy):
    async def story(world):
        user = await serving(world, "checkpoint", 2)
        user.declare("moving", {})
        await ending.rest(world)
        user.declare("good", strategy)
        await _lose_all_pods_while_spreading(world)
        await ending.rest(world)
        return world.fleet.status.version

    assert simulate(0, story) == 2


def test_a_spreading_version_that_is_lost_for_good_stalls_its_rollout():
    async def story(world):
        user = await serving(world, "checkpoint", 2)
        user.declare("moving", {"type": "Rolling"})
        await _lose_all_pods_while_spreading(world)
        await asyncio.sleep(30)
        return world.fleet.status.ready_replicas, world.rollout.status.condition("Stalled")

    serving_again, stalled = simulate(0, story)
    assert (serving_again, stalled.status, stalled.reason) == (2, "True", "CorruptCheckpoint")


async def _lose_all_pods_while_spreading(world):
    """Not by eviction, for which the version would get the blame."""
    async with asyncio.timeout(30):
        while world.fleet.status.weights.phase != "Spreading":
            await asyncio.sleep(0.005)
    for pod in list(world.nodes.pods.values()):
        pod.remove()


def test_an_engine_that_fetched_other_content_than_the_fleet_agreed_on_does_not_swap_that_in():
    async def story(world):
        user = await serving(world, "checkpoint", 2)
        user.declare("moving", {})
        fetcher = next(pod for pod in world.nodes.pods.values() if pod.host.startswith("engine-0"))
        while not fetcher.agent.context.goal.stage:
            await asyncio.sleep(0.001)
        world.network.cut(world.operators[0].process.name, fetcher.host, 14)
        await ending.rest(world)
        return {pod.engine.weights for pod in world.nodes.pods.values()}, world.fleet.status.weights.active

    held, active = simulate(0, story)
    assert held == {active.digest}


def test_a_deposed_leader_gives_a_new_agent_no_goal():
    """Its successor, whose watch may be behind, would not fence that engine."""

    async def story(world):
        user = await serving(world, "checkpoint", 1)
        known = set(world.nodes.pods)
        world.network.cut(world.start_operator().name, "*", 20)
        user.change(replicas=2)
        await asyncio.sleep(10)
        return [pod.agent.context.goal.id for name, pod in world.nodes.pods.items() if name not in known]

    assert simulate(0, story) == [None]
