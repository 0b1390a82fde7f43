"""Events, replies and lists may arrive in any order."""

import asyncio

import pytest

from enginefleet.api.fleet import EngineFleet
from enginefleet.api.names import AGENT_LABEL
from enginefleet.controller.roster import Roster
from enginefleet.kube.client import Kube, KubeError
from tests.support.cluster import gpu_fleet

FLEET = EngineFleet.model_validate(gpu_fleet() | {"metadata": {"name": "policy", "uid": "fleet"}})


def pod(uid, version, owner="fleet", **meta):
    own = {"labels": {AGENT_LABEL: "policy"}, "ownerReferences": [{"uid": owner}]}
    metadata = {"name": uid, "uid": uid, "resourceVersion": str(version)} | own | meta
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": []}}


def page(version, *pods, more=""):
    return {"metadata": {"resourceVersion": str(version), "continue": more}, "items": list(pods)}


class Scripted(Kube):
    """A step that is a function happens while the request is on its way."""

    def __init__(self, *steps):
        self.steps, self.queries = list(steps), []

    async def request(self, _method, _path, _body=None, query=None):
        self.queries.append(dict(query or {}))
        await asyncio.sleep(0)
        while callable(step := self.steps.pop(0)):
            step()
        if isinstance(step, Exception):
            raise step
        return step


async def seen(roster):
    pods = await roster.pods_of(FLEET, 60)
    return {each["metadata"]["uid"]: int(each["metadata"]["resourceVersion"]) for each in pods}


async def test_one_list_serves_all_and_events_do_the_rest():
    kube = Scripted(page(9, pod("a", 5), more="on"), page(9, pod("b", 6), pod("stranger", 7, "another")))
    roster = Roster(kube, "default")
    assert await asyncio.gather(seen(roster), seen(roster)) == [{"a": 5, "b": 6}] * 2
    assert [query.get("continue") for query in kube.queries] == [None, "on"]
    roster.hear(pod("gone before the list", 8))
    roster.hear(pod("a", 100))
    roster.hear(pod("a", 99))
    roster.hear(pod("b", 101, labels={}))
    assert await seen(roster) == {"a": 100}


async def test_what_is_heard_during_a_list_counts_only_if_it_is_later():
    def meanwhile():
        roster.hear(pod("old", 3))
        roster.hear(pod("a", 11), is_gone=True)
        roster.hear(pod("new", 12))

    roster = Roster(Scripted(meanwhile, page(10, pod("a", 5))), "default")
    assert await seen(roster) == {"new": 12}


async def test_our_own_writes_show_at_once_and_bring_back_no_deleted_pod():
    def gone(uid, version):
        return lambda: roster.hear(pod(uid, version), is_gone=True)

    leaving = {"deletionTimestamp": "now"}
    steps = (
        pod("a", 2),
        gone("b", 4),
        pod("b", 3),
        pod("a", 5, **leaving),
        gone("a", 6),
        pod("a", 6, **leaving),
    )
    roster = Roster(Scripted(page(1), *steps), "default")
    assert await seen(roster) == {}
    await roster.create(pod("a", 0))
    await roster.create(pod("b", 0))
    assert await seen(roster) == {"a": 2}
    await roster.delete("a", "a")
    assert await seen(roster) == {"a": 5}
    await roster.delete("a", "a")
    assert await seen(roster) == {}


@pytest.mark.parametrize(("status", "found"), [(0, {"a": 2}), (504, {"a": 2}), (403, {})])
async def test_a_write_whose_effect_is_unknown_is_followed_by_a_list(status, found):
    roster = Roster(Scripted(page(1), KubeError(status, "no"), page(2, pod("a", 2))), "default")
    await seen(roster)
    with pytest.raises(KubeError):
        await roster.create(pod("a", 0))
    assert await seen(roster) == found


async def test_a_list_that_fails_or_meets_a_gap_is_made_again_even_if_versions_went_back():
    steps = page(9, pod("a", 9), more="on"), KubeError(410, "expired")
    roster = Roster(
        Scripted(*steps, lambda: roster.discard(), page(9, pod("a", 9)), page(2, pod("b", 2))), ""
    )
    with pytest.raises(KubeError):
        await seen(roster)
    assert (await seen(roster), await seen(roster)) == ({"a": 9}, {"b": 2})
