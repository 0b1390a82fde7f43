"""What the operator does first when there is much to do, and what it puts off."""

import asyncio
from itertools import pairwise
from types import SimpleNamespace

import pytest

from enginefleet.api.base import API_VERSION
from enginefleet.api.fleet import EngineFleet
from enginefleet.controller.pacing import Rush
from enginefleet.kube.client import KubeError
from enginefleet.kube.mirror import follow
from enginefleet.transport.waiting import race
from tests.simulation import ending
from tests.simulation.story import serving
from tests.simulation.world import FLEET, simulate


def engine_pods(world):
    return [name for name in world.api.objects["pods"] if "-engine-" in name]


def test_fleets_that_arrive_together_all_get_their_pods_before_any_gets_a_gateway():
    async def story(world):
        await asyncio.sleep(1)
        kinds = []
        for own in (world.guarantees, world.nodes):  # They know of one fleet only.
            world.api.listeners.remove(own._on_change)
        world.api.listeners.append(lambda plural, *_: kinds.append(plural))
        for name, replicas in (("small", 1), ("large", 200)):
            metadata, spec = {"name": name, "namespace": "default"}, FLEET | {"replicas": replicas}
            body = {"apiVersion": API_VERSION, "kind": "EngineFleet", "metadata": metadata, "spec": spec}
            world.api.handle("POST", "/namespaces/default/enginefleets", body)
        await asyncio.sleep(1)
        return [each for each in kinds if each in ("pods", "deployments")]

    assert simulate(0, story) == ["pods"] * 203 + ["deployments"] * 2


def test_a_fleet_whose_pods_never_come_holds_the_others_up_for_ten_seconds():
    async def story(world):
        rush, began = Rush(), world.loop.time()
        rush.join("stuck")
        await rush.give_way("other")
        return round(world.loop.time() - began)

    assert simulate(0, story) == 10


def test_a_large_fleet_counts_its_engines_in_few_writes(monkeypatch):
    monkeypatch.setattr("enginefleet.controller.pacing._ENGINE_SECONDS", 0.25)  # So 4 are as 1,000.

    async def story(world):
        await serving(world, "delta", 4)
        counts = []
        world.api.listeners.append(
            lambda plural, *_: plural == "enginefleets" and counts.append(world.loop.time())
        )
        for name in engine_pods(world):
            world.api.remove("pods", name)
            await asyncio.sleep(0.1)
        await ending.rest(world)
        assert world.fleet.status.ready_replicas == 4
        return counts

    times = simulate(0, story)
    assert times[1] - times[0] >= 0.75


def test_a_large_fleet_gathers_routine_news_but_replaces_a_pod_at_once(monkeypatch):
    async def story(world):
        await serving(world, "delta", 2)
        monkeypatch.setattr("enginefleet.controller.reconcile._GATHERING_SECONDS", 2)
        before = engine_pods(world)
        world.api.remove("pods", before[0])
        await asyncio.sleep(0.1)
        (new,) = set(engine_pods(world)).difference(before)
        await asyncio.sleep(3)
        (pod,) = (each for each in world.nodes.pods.values() if each.name == new)
        was_told = pod.agent.context.goal.id is not None
        await ending.rest(world)
        return was_told, world.fleet.status.ready_replicas

    assert simulate(0, story) == (False, 2)


def test_the_pods_of_a_fleet_that_has_grown_are_listed_as_rarely_as_its_size_allows(monkeypatch):
    monkeypatch.setattr("enginefleet.controller.roster._SECONDS_PER_POD", 100)

    async def story(world):
        await serving(world, "delta", 2)
        calls, handle = [], world.api.handle
        world.api.handle = lambda *request: calls.append(request[1]) or handle(*request)
        counts = []
        for _ in range(2):
            await asyncio.sleep(200)
            counts.append(sum(path.endswith("/pods") for path in calls))
        return counts

    assert simulate(0, story) == [0, 1]


def test_pods_that_all_went_during_a_gap_in_the_watch_are_replaced_when_it_ends():
    async def story(world):
        await serving(world, "delta", 2)
        world.operators[0].kube.drop_events(1)
        for name in list(world.api.objects["pods"]):
            world.api.remove("pods", name)
        await asyncio.sleep(3)
        return engine_pods(world)

    assert len(simulate(0, story)) == 2


def test_a_fleet_that_went_with_its_pods_during_a_gap_gets_no_new_ones():
    async def story(world):
        await serving(world, "delta", 2)
        world.api.listeners.remove(world.nodes._on_change)  # So that no agent's end wakes the operator.
        world.operators[0].kube.drop_events(1)
        for plural, objects in world.api.objects.items():
            for name in list(objects):
                world.api.remove(plural, name)
        before = world.api.writes
        await asyncio.sleep(5)
        return world.api.writes - before

    assert simulate(0, story) == 0


@pytest.mark.parametrize("refusal", [KubeError(429, "too many requests"), None])
def test_a_watch_that_is_refused_or_ends_at_once_is_begun_anew_ever_more_slowly(refusal):
    async def watch(*_, **__):
        await asyncio.sleep(0.001)
        if refusal:
            raise refusal
        return
        yield

    async def story(world):
        times = []

        async def begin():
            times.append(world.loop.time())
            return "1"

        await race(follow(SimpleNamespace(watch=watch), "/pods", begin, print), asyncio.sleep(30))
        return [round(later - earlier) for earlier, later in pairwise(times)]

    assert simulate(0, story) == [1, 2, 4, 8, 8]


@pytest.mark.parametrize("crash_at", [None, *range(1, 17)])
def test_pods_come_before_the_network_policy_but_no_engine_starts_without_it(crash_at):
    async def story(world):
        await asyncio.sleep(1)
        world.crash_at = crash_at
        foreign = {"kind": "NetworkPolicy", "metadata": {"name": "policy-engines", "namespace": "default"}}
        world.api.handle("POST", "/namespaces/default/networkpolicies", foreign)
        world.put(EngineFleet, FLEET)
        pods = {}
        world.api.listeners.append(lambda *_: pods.update(world.nodes.pods))
        await asyncio.sleep(60)
        assert crash_at or len(pods) == 2
        assert not (world.nodes.pods or any(pod.engine for pod in pods.values()))
        assert world.fleet.status.condition("Stalled").reason == "NameTaken"
        world.delete("networkpolicies", "policy-engines")
        await ending.rest(world)
        return world.fleet.status.ready_replicas

    assert simulate(0, story) == 1


def test_a_late_event_of_a_creation_does_not_outweigh_what_came_after():
    async def story(world):
        await asyncio.sleep(1)
        world.put(EngineFleet, FLEET | {"replicas": 3})
        world.delete("enginefleets")
        world.put(EngineFleet, FLEET | {"replicas": 2})
        world.put(EngineFleet, FLEET | {"replicas": 1})
        await ending.rest(world)
        return engine_pods(world)

    assert len(simulate(0, story)) == 1
