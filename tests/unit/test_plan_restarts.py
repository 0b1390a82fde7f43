from enginefleet.api.errors import Failure
from enginefleet.api.placement import Placement
from enginefleet.controller.plan.engines import Pod
from enginefleet.controller.plan.placement import engine_statuses
from enginefleet.controller.plan.restarts import plan_restarts
from tests.support.plans import SPEC, engine

TWO = SPEC.replace(replicas=2, placement=Placement(timeout_seconds=100))
NO_ROOM = Failure(reason="Unschedulable", message="x" * 2000)


def half_placed(index, since=1000):
    pods = Pod("a", "a", 0, "node", since), Pod("b", "b", 1, trouble=NO_ROOM)
    return engine(index, live=None, pod={"pods": pods, "size": 2})


def test_the_pause_between_restarts_doubles_up_to_a_limit_and_is_forgiven():
    now, known, pauses = 1000, (), []
    for _ in range(8):
        plan = plan_restarts(TWO, "now", [engine(0, pod={"broken": "why"})], known, None, now)
        now, known = now + (plan.wake or 0), plan.backoffs
        pauses.append(plan.wake)
    assert pauses == [None, 10, 20, 40, 80, 160, 300, 300]
    assert plan_restarts(TWO, "now", [engine(0)], known, None, now + 599).backoffs == known
    assert plan_restarts(TWO, "now", [engine(0)], known, None, now + 601).backoffs == ()


def test_of_two_half_placed_engines_one_lets_go_first():
    def released(now):
        return [
            each.index
            for each, _ in plan_restarts(TWO, "now", [half_placed(0), half_placed(1)], (), None, now).delete
        ]

    assert [released(now) for now in (1099, 1100, 1199, 1300)] == [[], [1], [1], [0, 1]]


def test_the_map_of_a_huge_fleet_stays_small_and_keeps_the_unplaced():
    placed = [engine(index, pod={"pods": (Pod("a", "a", 0, "n" * 60, 1),)}) for index in range(9000)]
    entries = engine_statuses([*placed, *map(half_placed, range(9000, 9200))], ())
    assert sum(entry.reason == "Unschedulable" for entry in entries) == 200
    assert sum(len(entry.model_dump_json(exclude_none=True)) for entry in entries) < 30_000


def test_joining_a_group_takes_no_engine_away_that_was_there_before():
    placed = {"pods": (Pod("a", "a", 0, "node", 1),)}
    engines = [engine(0, pod=placed | {"template": "before"}), engine(1, pod=placed)]
    assert [each.index for each, _ in plan_restarts(TWO, "now", engines, (), "judge", 9999).delete] == [1]


def test_a_groups_fleet_waits_for_less_time_than_it_holds():
    spec, placed = TWO.replace(placement=Placement(timeout_seconds=2)), {"pods": (Pod("a", "a", 0, "n", 1),)}
    assert plan_restarts(spec, "now", [engine(0, pod=placed)], (), "judge", 1000).wake == 1
