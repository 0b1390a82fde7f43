"""Running one seed."""

import functools
import json
import traceback

from tests.simulation.ending import fresh
from tests.simulation.guarantees import LEVEL_TRIGGERED
from tests.simulation.story import story
from tests.simulation.world import ViolationError, simulate


def run_seed(seed):
    """Returns the end of its trace, or raises ViolationError."""

    async def traced(world):
        return *await story(world), world.trace

    spec, objects, trace = simulate(seed, traced)
    # Neither of these two shows in any object.
    spec = spec | {"model": spec["model"] | {"source": ""}, "sync": {"method": spec["sync"]["method"]}}
    if objects != (expected := _fresh_objects(json.dumps(spec, sort_keys=True))):
        odd = min(set(objects) ^ set(expected), default="the number of pods")
        raise ViolationError(LEVEL_TRIGGERED, f"a new fleet with the same spec differs in\n{odd}", trace)
    return list(trace)


def violation_of(seed):
    try:
        run_seed(seed)
    except ViolationError as error:
        return f"{error}\nTo see it again: make simulate ARGS='--seed {seed}'"
    except Exception:  # noqa: BLE001 (a fault of the simulation must not cost the other seeds)
        return traceback.format_exc()
    return None


@functools.cache
def _fresh_objects(spec):
    return simulate(0, fresh(json.loads(spec)))
