from collections import Counter

from enginefleet.api.agent import BrokenEpoch, Need
from enginefleet.api.errors import Failure
from enginefleet.api.group import WeightGroup
from enginefleet.controller.plan.goals import plan_goals
from enginefleet.controller.plan.group import group_obstacle, plan_group
from tests.support.plans import DECLARED, NEW, PUBLISHED, SERVING, SPEC, engine, heading_for, setback, silent

SENDING = heading_for(PUBLISHED, "Staging")
UNSEEN = WeightGroup.model_validate(
    {"metadata": {"name": "g", "uid": "u"}, "spec": {"fleet": "f", "masterAddress": "t", "masterPort": 1}}
)


def replan(group, engines, before=SENDING, weights=SENDING):
    return group.replace(status=plan_group(group, before, weights, engines).replace(observed_generation=1))


def formed(*engines):
    return replan(UNSEEN, engines, before=SERVING)


def test_ranks_follow_the_engines_order_after_the_trainer():
    status = formed(engine(1, ranks=16), engine(0, ranks=16), engine(2, live=None), silent(3)).status
    assert (status.epoch, status.world_size, status.trainer) == (1, 33, "one")
    assert [(member.pod, member.rank_offset) for member in status.members] == [("pod-0", 1), ("pod-1", 17)]


def test_an_epoch_lasts_while_its_members_do():
    group = formed(engine(0), engine(1))
    assert replan(group, [engine(0), engine(1)], before=SERVING) == group
    for second in (silent(1), engine(1, incarnation="restarted"), engine(1, failed=setback("DiskFull"))):
        assert replan(group, [engine(0), second]).status.epoch == 2


def test_a_newcomer_waits_for_the_broadcast_to_end():
    group = formed(engine(0))
    assert replan(group, [engine(0), engine(1)]) == group
    assert replan(group, [engine(0), engine(1)], weights=SERVING).status.world_size == 3


def test_another_trainer_or_address_makes_a_new_epoch():
    group = formed(engine(0))
    other = heading_for(PUBLISHED.replace(published=PUBLISHED.published.replace(trainer="two")), "Staging")
    assert replan(group, [engine(0)], weights=other).status.epoch == 2
    assert replan(group.replace(metadata=group.metadata.replace(generation=2)), [engine(0)]).status.epoch == 2


def test_only_repeated_failures_stall():
    group, obstacles = formed(engine(0)), []
    for _ in range(3):
        engines = [
            engine(0, broken=BrokenEpoch(key=group.epoch_key, failure=Failure(reason="r", message="lost")))
        ]
        group = replan(group, engines)
        assert replan(group, engines) == group
        obstacles.append(group_obstacle(group.status))
    assert obstacles[:2] == [None, None]
    assert "lost" in obstacles[2].message
    assert replan(group, engines, weights=SERVING).status.failures == 0


def test_members_get_the_broadcast_and_latecomers_get_peers():
    group = formed(engine(0), engine(1))
    goals = plan_goals(SPEC, SENDING, group, [engine(0), engine(1), engine(2, live=None)])
    assert [
        (goal.stage.rank_offset, bool(goal.stage.epoch), goal.stage.upload) for goal in goals.values()
    ] == [
        (1, True, False),
        (2, True, False),
        (0, False, False),
    ]
    receiving = engine(1, needs=(Need(digest=NEW, epoch=goals["uid-1"].stage.epoch),))
    later = plan_goals(SPEC, SENDING, group, [engine(0, staged=NEW), receiving, engine(2, live=None)])
    assert later["uid-1"].stage == goals["uid-1"].stage
    assert later["uid-2"].stage.peers == ("http://0",)


def test_with_no_copy_one_engine_asks_the_trainer_and_fetches_a_template():
    lost = SERVING.replace(active=SENDING.target, template_source="hf://a/base@commit")
    first, second = plan_goals(SPEC, lost, None, [engine(0, live=None), engine(1, live=None)]).values()
    assert (first.serve.upload, first.template.revision.source) == (True, "hf://a/base@commit")
    assert (second.serve.upload, second.template) == (False, None)


def test_engines_that_must_restart_go_one_at_a_time():
    def told(*engines):
        goals = plan_goals(SPEC, heading_for(DECLARED, "Committing"), None, engines)
        return [goal.serve.revision.serial for goal in goals.values()]

    waiting = [engine(index, staged=NEW, restart=True) for index in range(3)]
    assert told(*waiting) == [2, 1, 1]
    assert told(engine(0, live=None, wanted=2, staged=NEW, restart=True), *waiting[1:]) == [2, 1, 1]
    assert told(engine(0, live=2, staged=NEW, restart=True), *waiting[1:]) == [2, 2, 1]
    assert told(*(engine(index, staged=NEW) for index in range(3))) == [2, 2, 2]


def test_a_patch_goes_down_one_line_that_starts_at_the_store():
    engines = [*(engine(index) for index in range(1000)), engine(1000, live=None, pod={"is_store": True})]
    goals = plan_goals(SPEC, SENDING, None, engines)
    stages = {each.url: goals[each.uid].stage for each in engines}
    assert [url for url, stage in stages.items() if stage.upload] == ["http://1000"]
    assert stages["http://2"].relays == ("http://1", "http://0", "http://1000")
    assert max(Counter(stage.relays[0] for stage in stages.values() if stage.relays).values()) == 2

    def hops(url):
        return 1 + hops(stages[url].relays[0]) if stages[url].relays else 0

    assert max(map(hops, stages)) < 100
