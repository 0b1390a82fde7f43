import pytest

from tests.support.serving import ENGINES, Served

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


@pytest.mark.parametrize("engine", ENGINES)
def test_every_rank_of_an_engine_swaps_joins_and_loads(home, models, engine, tmp_path):
    with Served.start(home, models, engine, replicas=1, bundle={"tensorParallel": 2}) as served:
        served.assert_serves(0)
        served.assert_swaps_equal_a_load(tmp_path, count=10)
        served.reset("nccl")
        served.assert_serves(served.publish())
        assert served.cluster.get("weightgroup", "policy")["status"]["worldSize"] == 3
        served.reset()
        served.assert_serves(served.roll_out())
