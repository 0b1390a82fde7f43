from enginefleet.api.base import timestamp
from enginefleet.api.fleet import EngineFleet, Images
from enginefleet.api.rollout import ModelRollout
from enginefleet.controller.observe import observe_engine, with_stale_pulls
from enginefleet.controller.plan.fleet import Observation, plan_fleet
from enginefleet.controller.plan.status import Verdict, with_verdict
from enginefleet.controller.render.engine import choose_images, engine_pods
from enginefleet.controller.render.images import ImageSource
from tests.support.plans import NEW, PUBLISHED, SERVING, SPEC, engine

IMAGES = Images(template="now", engine="e", gateway="g")


def fleet_of(count):
    return EngineFleet(metadata={"name": "f"}, spec=SPEC.replace(replicas=count), status={"weights": SERVING})


def status_writes_for_one_version(count):
    """The engines stage, and then commit, one at a time, with a pass after each."""
    fleet, writes = fleet_of(count), 0
    rollout = ModelRollout(
        metadata={"name": "f"}, spec={"fleet": "f", "version": 7, "published": PUBLISHED.published}
    )
    engines = [engine(index) for index in range(count)]
    steps = [engine(0), *(engine(i, staged=NEW, live=live) for live in (1, 2) for i in range(count))]
    for second, step in enumerate(steps):
        engines[step.index] = step
        plan = plan_fleet(Observation(fleet, [rollout], [], engines, IMAGES, now=timestamp(second)))
        writes += (plan.status != fleet.status) + (plan.rollouts[0][1] != rollout.status)
        fleet, rollout = fleet.replace(status=plan.status), rollout.replace(status=plan.rollouts[0][1])
        assert fleet.status.condition("Ready").status == "True"
    assert (rollout.status.version, rollout.status.condition("Ready").status) == (7, "True")
    return writes


def test_the_writes_for_a_version_do_not_grow_with_the_engines():
    assert status_writes_for_one_version(1) == status_writes_for_one_version(30) == 6


def test_a_new_operator_changes_no_image_until_the_spec_changes():
    fleet = fleet_of(1)
    images = choose_images(fleet, ImageSource("registry", "1.0"))
    fleet = fleet.replace(status=fleet.status.replace(images=images))
    assert (
        choose_images(fleet.replace(spec=SPEC.replace(replicas=9)), ImageSource("elsewhere", "2.0")) == images
    )
    changed = SPEC.replace(model=SPEC.model.replace(dtype="float32"))
    assert (
        choose_images(fleet.replace(spec=changed), ImageSource("registry", "2.0")).engine
        == "registry/vllm:2.0"
    )


def test_corrected_image_settings_reach_a_fleet_that_cannot_pull():
    wrong, right, fleet = (
        choose_images(fleet_of(1), ImageSource()),
        ImageSource("registry", "1.0"),
        fleet_of(1),
    )
    stuck = with_verdict(
        fleet.status.replace(images=wrong), Verdict("Reconciling", "ErrImagePull", ""), 1, ""
    )
    images = choose_images(fleet.replace(status=stuck), right)
    assert images.engine == "registry/vllm:1.0"
    (pod,) = engine_pods(fleet, wrong, 0, "a")
    pod["metadata"] |= {"name": "p", "uid": "u"}
    pod["spec"]["nodeName"] = "n"
    pod["status"] = {
        "containerStatuses": [{"name": "engine", "state": {"waiting": {"reason": "ErrImagePull"}}}]
    }
    settings = wrong, images, wrong.replace(pull_secrets=("login",))
    replaced = [bool(with_stale_pulls(observe_engine([pod], None), [pod], each).broken) for each in settings]
    assert replaced == [False, True, True]


def test_the_template_fingerprint_is_stable_across_releases():
    """If this value changes, upgrading the operator replaces every engine pod."""
    assert choose_images(fleet_of(1), ImageSource("registry", "1.0")).template == "5047566a9f444f89"
