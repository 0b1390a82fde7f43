"""The simulation can fail: a bug planted against each guarantee is found by the ordinary seeds."""

import base64
from dataclasses import replace

import pytest

from enginefleet.api.errors import Failure
from enginefleet.controller import observe, reconcile
from enginefleet.controller.plan import versions
from enginefleet.kube.client import SECRETS
from enginefleet_engine.agent.agent import Agent
from enginefleet_engine.agent.committing import Committer
from tests.simulation import ending, faults, guarantees
from tests.simulation.story import serving, story
from tests.simulation.world import ViolationError, simulate


def a_reload_is_skipped(patch):
    async def load(self, checkpoint):
        return None

    patch.setattr(Committer, "_load", load)


def nothing_is_fenced(patch):
    patch.setattr(versions, "_may_serve_older", lambda *_: False)


def an_evicted_pod_is_waited_for(patch):
    patch.setattr(observe, "_damage", lambda *_: None)


def an_agent_stops_without_draining(patch):
    async def drain(self):
        self.gate.draining = True

    patch.setattr(Agent, "drain", drain)


def a_refusal_quotes_the_token(patch):
    async def ensure(kube, *arguments):
        children, (secret,) = await real(kube, *arguments), await kube.items(SECRETS.path("default"))
        quote = Failure(reason="Refused", message=base64.b64decode(secret["data"]["admin"]).decode())
        return replace(children, refusal=children.refusal and quote)

    real = reconcile.ensure_basis
    patch.setattr(reconcile, "ensure_basis", ensure)


def a_new_operator_brings_its_own_images(patch):
    def choose(fleet, *arguments):
        return real(fleet.replace(status=fleet.status.replace(images=None)), *arguments)

    real = reconcile.choose_images
    patch.setattr(reconcile, "choose_images", choose)


@pytest.mark.parametrize(
    ("plant", "guarantee"),
    [
        (a_reload_is_skipped, guarantees.WRONG_WEIGHTS),
        pytest.param(nothing_is_fenced, guarantees.STALE_ENGINE, marks=pytest.mark.slow),
        (an_evicted_pod_is_waited_for, guarantees.HANG),
        (an_agent_stops_without_draining, guarantees.LOST_REQUEST),
        (a_refusal_quotes_the_token, guarantees.OPEN_DOOR),
        (a_new_operator_brings_its_own_images, guarantees.LEVEL_TRIGGERED),
    ],
)
def test_a_seed_catches_the_bug(plant, guarantee, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(ViolationError) as caught:
        for seed in range(1000):
            simulate(seed, story)
    assert caught.value.guarantee == guarantee


def test_only_fencing_stops_an_engine_that_the_operator_cannot_reach(monkeypatch):
    """Few seeds come to this."""

    async def hide_one(world):
        user = await serving(world, "checkpoint", 2)
        faults.hide_engine(world, user)
        user.declare("good", {})
        await ending.rest(world)

    simulate(0, hide_one)
    nothing_is_fenced(monkeypatch)
    with pytest.raises(ViolationError, match=guarantees.STALE_ENGINE):
        simulate(0, hide_one)
