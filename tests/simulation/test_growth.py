"""Nothing grows with the number of versions, and no version's writes with the number of engines."""

import asyncio
import gc
import json
import sys
from types import FunctionType, ModuleType

import pytest

from enginefleet.api.agent import AgentState
from enginefleet.controller import reconcile
from tests.simulation import ending
from tests.simulation.story import serving
from tests.simulation.world import simulate


def held_bytes(*roots):
    """All that can be reached from these objects, short of code and of the simulation's own."""
    seen, queue = {}, list(roots)
    while queue:
        each = queue.pop()
        is_code = isinstance(each, type | ModuleType) or (type(each) is dict and "__name__" in each)
        if id(each) not in seen and not is_code and not type(each).__module__.startswith("tests."):
            seen[id(each)] = each
            queue += (each.__closure__ or ()) if isinstance(each, FunctionType) else gc.get_referents(each)
    return sum(map(sys.getsizeof, seen.values()))


def sizes(world):
    agents, (operator,) = [pod.agent for pod in world.nodes.pods.values()], world.operators
    return {
        "objects": len(json.dumps(world.api.objects)),
        "goals": sum(len(agent.context.goal.model_dump_json()) for agent in agents),
        "states": sum(len(agent.state().model_dump_json()) for agent in agents),
        "checkpoints": 5000 * sum(len(pod.disk.checkpoints) for pod in world.nodes.pods.values()),
        "memory": held_bytes(operator.operator, *agents, *asyncio.all_tasks()),
    }


@pytest.mark.parametrize(
    ("method", "versions"),
    [("delta", 100), *(pytest.param(each, 1000, marks=pytest.mark.slow) for each in ("delta", "nccl"))],
)
def test_nothing_grows(method, versions):
    async def story(world):
        user, measured = await serving(world, method, 2), []
        for version in range(1, versions + 1):
            assert (await user.publish("good")).version == version
            # By then every bounded history is full and, in a long run, no counter is a cached small int.
            if version in (versions // 3, versions):
                await ending.rest(world)
                measured.append(sizes(world))
        return measured

    early, late = simulate(0, story)
    # Numbers get more digits, and hash tables are not always of one size.
    assert all(late[part] <= early[part] + 4000 for part in early), (early, late)


@pytest.mark.parametrize("method", ["delta", "nccl"])
def test_the_writes_for_a_version_do_not_grow_with_the_engines(method, monkeypatch):
    monkeypatch.setattr(reconcile, "_QUICK_SECONDS", 0)  # As for any version that takes its time.

    async def story(world, replicas):
        user = await serving(world, method, replicas)
        await user.publish("good")
        await ending.rest(world)
        before = world.api.writes
        await user.publish("good")
        await ending.rest(world)
        return world.api.writes - before

    assert 0 < simulate(0, lambda world: story(world, 12)) <= simulate(0, lambda world: story(world, 2))


def test_a_steady_trainer_costs_three_writes_a_version_and_no_read_of_its_rollout():
    async def story(world):
        user, calls, handle = await serving(world, "delta", 2), [], world.api.handle
        await user.publish("good")
        await asyncio.sleep(1)
        world.api.handle = lambda *request: calls.append(request[:2]) or handle(*request)
        await user.publish("good")
        await asyncio.sleep(1)
        return [method for method, path in calls if method != "GET" or "modelrollouts" in path]

    assert simulate(0, story) == ["PATCH", "PUT", "PUT"]


def test_the_states_of_past_versions_leave_nothing_in_pydantics_cache():
    """`held_bytes` cannot see into it."""
    state = AgentState.model_validate_json('{"goal": "one of many"}')
    assert AgentState.model_validate_json(state.model_dump_json()).goal is not state.goal
