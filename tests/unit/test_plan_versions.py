from enginefleet.api.fleet import ModelSpec, Sync
from enginefleet.api.revision import Commit, Weights
from enginefleet.controller.plan.goals import plan_goals
from enginefleet.controller.plan.versions import plan_weights
from tests.support.plans import (
    BASE,
    DECLARED,
    NEW,
    OTHER,
    PUBLISHED,
    SERVING,
    SPEC,
    engine,
    heading_for,
    setback,
    silent,
)

STAGING, COMMITTING = heading_for(DECLARED, "Staging"), heading_for(DECLARED, "Committing")


def test_a_new_fleet_aims_at_its_own_source_or_at_a_rollout_that_is_there():
    assert plan_weights(SPEC, Weights(), None, []).target == BASE.replace(digest=None)
    assert plan_weights(SPEC, Weights(), DECLARED, []).target.source == DECLARED.source
    assert plan_weights(SPEC.replace(sync=Sync(wait_for_rollout=True)), Weights(), None, []) == Weights()


def test_a_fleet_at_its_version_stays_as_it_is():
    assert plan_weights(SPEC, SERVING, None, [engine(0)]) == SERVING


def test_the_first_engine_to_stage_binds_the_serial_to_a_digest():
    unbound = heading_for(DECLARED, "Staging", digest=None)
    assert plan_weights(SPEC, unbound, DECLARED, [engine(0, staged=NEW), engine(1, staged=OTHER)]) == STAGING


def test_nothing_commits_until_every_running_engine_has_staged():
    assert plan_weights(SPEC, STAGING, DECLARED, [engine(0, staged=NEW), engine(1)]) == STAGING
    assert plan_weights(SPEC, STAGING, DECLARED, [engine(0, staged=NEW), engine(1, staged=NEW)]) == COMMITTING


def test_starting_silent_and_failed_engines_do_not_hold_a_commit_up():
    others = [engine(1, live=None), silent(2), engine(3, failed=setback("DiskFull", tried_peers=True))]
    assert plan_weights(SPEC, STAGING, DECLARED, [engine(0, staged=NEW), *others]) == COMMITTING


def test_an_engine_that_failed_at_the_source_first_tries_its_peers():
    assert (
        plan_weights(SPEC, STAGING, DECLARED, [engine(0, staged=NEW), engine(1, failed=setback())]) == STAGING
    )


def test_a_starting_engine_cannot_commit_what_the_serving_ones_refuse():
    engines = [
        engine(0, failed=setback("IncompatibleCheckpoint", tried_peers=True)),
        engine(1, live=None, staged=NEW),
    ]
    weights = plan_weights(SPEC, STAGING, DECLARED, engines)
    assert (weights.phase, weights.active, weights.failure.reason) == (
        "Staging",
        BASE,
        "IncompatibleCheckpoint",
    )


def test_a_commit_completes_when_all_serve_it():
    quick, slow = Commit(method="Swap", stall_microseconds=5), Commit(method="Reload", stall_microseconds=9)
    assert plan_weights(SPEC, COMMITTING, DECLARED, [engine(0, live=2), engine(1)]) == COMMITTING
    engines = [engine(0, live=2, commit=quick), engine(1, live=2, commit=slow)]
    weights = plan_weights(SPEC, COMMITTING, DECLARED, engines)
    assert (weights.active.version, weights.active.commit, weights.floor, weights.target) == (
        7,
        slow,
        2,
        None,
    )


def test_an_engine_that_may_serve_the_old_version_is_fenced_first():
    for laggard in (silent(1), engine(1, failed=setback(loading=True)), engine(1, live=None, wanted=1)):
        engines = [engine(0, live=2), laggard]
        fencing = plan_weights(SPEC, COMMITTING, DECLARED, engines)
        assert (fencing.phase, fencing.floor, fencing.active) == ("Fencing", 2, BASE)
        assert plan_weights(SPEC, fencing, DECLARED, engines, fenced=1) == fencing
        assert plan_weights(SPEC, fencing, DECLARED, engines, fenced=2).active.version == 7


def test_a_version_that_no_engine_loads_is_rejected_until_the_spec_changes():
    refusing = engine(0, failed=setback("LoadFailed", loading=True))
    assert plan_weights(SPEC, COMMITTING, DECLARED, [refusing, engine(1, staged=NEW)]) == COMMITTING
    back = plan_weights(SPEC, COMMITTING, DECLARED, [refusing, engine(1, staged=NEW, restart=True)])
    assert (back.target, back.phase, back.rejected.intent) == (
        BASE.replace(serial=3, restored=True),
        "Committing",
        DECLARED,
    )
    settled = plan_weights(SPEC, back, DECLARED, [engine(0, live=3)])
    assert (settled.active.serial, settled.target, settled.rejected) == (3, None, back.rejected)
    again = plan_weights(SPEC, settled, DECLARED.replace(version=8), [engine(0, live=3)])
    assert (again.target.serial, again.rejected) == (4, None)


def test_a_newer_version_overtakes_staging_but_not_a_commit():
    newer = DECLARED.replace(version=8)
    assert plan_weights(SPEC, STAGING, newer, [engine(0)]).target.stamp.to_json() == {
        "version": 8,
        "serial": 3,
    }
    assert plan_weights(SPEC, COMMITTING, newer, [engine(0, staged=NEW)]) == COMMITTING


def test_a_commit_that_cannot_end_gives_way_and_never_counts_as_served():
    for stuck in (engine(0, live=None, staged=NEW), engine(0), silent(0)):
        overtaken = plan_weights(SPEC, COMMITTING, DECLARED.replace(version=8), [stuck])
        assert (overtaken.active, overtaken.target.version) == (BASE.replace(serial=3, restored=True), 8)
        withdrawn = plan_weights(SPEC, COMMITTING, None, [stuck])
        assert (withdrawn.active, withdrawn.target) == (BASE, BASE.replace(serial=3, restored=True))
        assert plan_weights(SPEC, withdrawn, None, [stuck]) == withdrawn


def test_a_commit_that_all_refuse_gives_way_even_with_nothing_to_go_back_to():
    refusing = engine(0, staged=NEW, wanted=2, failed=setback("LoadFailed", loading=True))
    overtaken = plan_weights(SPEC, COMMITTING.replace(active=None), DECLARED.replace(version=8), [refusing])
    assert (overtaken.active, overtaken.target.version, overtaken.phase) == (None, 8, "Staging")


def test_one_engine_that_cannot_start_rejects_nothing_while_others_are_starting():
    failed = engine(0, live=None, staged=NEW, wanted=2, failed=setback("EngineFailed", loading=True))
    assert (
        plan_weights(SPEC, COMMITTING, DECLARED, [failed, engine(1, live=None, staged=NEW, wanted=2)])
        == COMMITTING
    )


def test_withdrawing_a_rollout_drops_its_target_and_never_reuses_the_serial():
    withdrawn = plan_weights(SPEC, STAGING, None, [engine(0)])
    assert withdrawn == SERVING.replace(serial=2)
    assert plan_weights(SPEC, withdrawn, DECLARED, [engine(0)]).target.serial == 3


def test_model_source_counts_only_when_it_changes_with_no_rollout():
    changed = SPEC.replace(model=ModelSpec(source="hf://a/other"))
    rolled = plan_weights(changed, COMMITTING, DECLARED, [engine(0, live=2)])
    assert plan_weights(changed, rolled, None, [engine(0, live=2)]) == rolled
    assert plan_weights(SPEC, rolled, None, [engine(0, live=2)]).target.source == SPEC.model.source


def test_lost_published_weights_are_reported_and_never_replaced_by_older_ones():
    served = plan_weights(
        SPEC, heading_for(PUBLISHED, "Committing"), PUBLISHED, [engine(0, live=2, staged=NEW)]
    )
    lost = plan_weights(SPEC, served, PUBLISHED, [engine(0, live=None)])
    assert (lost.active, lost.failure.reason) == (served.active, "WeightsUnavailable")


def test_a_published_version_commits_only_once_the_store_has_it():
    sending, store = heading_for(PUBLISHED, "Staging"), {"is_store": True}
    assert (
        plan_weights(SPEC, sending, PUBLISHED, [engine(0, staged=NEW), engine(1, live=None, pod=store)])
        == sending
    )
    stored = engine(1, live=None, staged=NEW, pod=store)
    assert plan_weights(SPEC, sending, PUBLISHED, [engine(0, staged=NEW), stored]).phase == "Committing"
    assert plan_weights(SPEC.replace(replicas=0), sending, PUBLISHED, [stored]).active.version == 7


def test_one_engine_asks_the_source_and_only_a_failure_sends_another():
    def asking(*engines):
        goals = plan_goals(SPEC, heading_for(DECLARED, "Staging", digest=None), None, engines)
        return [each.index for each in engines if goals[each.uid].stage.source]

    assert asking(*map(engine, range(5))) == [0]
    assert asking(engine(0), engine(1, fetching=(2,))) == [1]
    assert asking(engine(0, failed=setback()), engine(1), engine(2)) == [0, 1]
    assert asking(*(engine(index, failed=setback()) for index in range(3)), engine(3)) == [0, 1, 2]
