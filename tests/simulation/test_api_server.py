"""What the operator and the gateway rely on holds for the simulation's API server and for the real one."""

import random
from contextlib import aclosing

import pytest

from enginefleet.api.rollout import ModelRollout, RolloutStatus
from enginefleet.kube.client import PODS, Kind, Kube, KubeError
from tests.simulation.api_server import ApiServer, Client
from tests.simulation.loop import Process
from tests.simulation.network import Network

ROLLOUTS = Kind.of(ModelRollout)


async def refusal(call):
    with pytest.raises(KubeError) as caught:
        await call
    return caught.value.status


async def contract(kube, namespace):
    def rollout(name, fleet):
        body = {"apiVersion": ROLLOUTS.api_version, "kind": "ModelRollout"}
        spec = {"fleet": fleet, "version": 1, "source": "hf://a/b"}
        return body | {"metadata": {"name": name, "namespace": namespace}, "spec": spec}

    async def read():
        return await kube.read(ModelRollout, namespace, "one")

    async def write(**options):
        """The real operator writes this status too, and may be first."""
        while True:
            try:
                before = await read()
                return before, await kube.write_status(before, before.status.replace(**options))
            except KubeError as error:
                assert error.status == 409

    path, query = ROLLOUTS.path(namespace, "one"), {"fieldSelector": "spec.fleet=a"}
    start = (await kube.request("GET", ROLLOUTS.path(namespace)))["metadata"]["resourceVersion"]
    assert await read() is None
    await kube.create(rollout("one", "a"))
    await kube.create(rollout("two", "b"))
    await kube.create(rollout("dry", "a"), dryRun="All")
    assert await refusal(kube.create(rollout("one", "a"))) == 409
    assert [each.metadata.name for each in await kube.of_fleet(ModelRollout, namespace, "a")] == ["one"]

    # A status write needs the latest resource version, and leaves the generation alone.
    before, version = await write(version=7)
    assert version != before.metadata.resource_version
    assert await refusal(kube.write_status(before, RolloutStatus())) == 409
    assert (await read()).metadata.generation == 1
    before, version = await write()
    assert version == before.metadata.resource_version

    patch = [
        {"op": "test", "path": "/metadata/generation", "value": 1},
        {"op": "replace", "path": "/spec", "value": rollout("one", "a")["spec"] | {"version": 2}},
    ]
    await kube.patch(path, patch)
    assert await refusal(kube.patch(path, patch)) == 409
    note = {"metadata": {"annotations": {"a": "b"}}}
    await kube.request("PATCH", path, note, content_type="application/merge-patch+json")
    old = await read()
    assert (old.spec.version, old.metadata.generation, old.metadata.annotations) == (2, 2, {"a": "b"})

    # What was read of an object cannot touch its successor.
    await kube.delete(path, old.metadata.uid)
    assert await refusal(kube.write_status(old, RolloutStatus())) in (404, 409)
    await kube.apply(rollout("one", "a"))
    await kube.delete(path, old.metadata.uid)
    assert await refusal(kube.write_status(old, RolloutStatus())) == 409
    assert (await read()).metadata.uid != old.metadata.uid

    seen = []
    async with aclosing(kube.watch(ROLLOUTS.path(namespace), resourceVersion=start, **query)) as events:
        async for event in events:
            seen += [event["type"]] * (event["type"] not in [*seen[-1:], "BOOKMARK"])
            if len(seen) == 4:
                break
    assert seen == ["ADDED", "MODIFIED", "DELETED", "ADDED"]

    # A pod on a node stays until its kubelet lets it go. This node does not exist.
    for node in ({}, {"nodeName": "absent"}):
        spec = {"containers": [{"name": "a", "image": "a"}], "schedulerName": "absent"} | node
        metadata = {"namespace": namespace, "generateName": "pod-", "labels": {"a": "b"}}
        meta = (await kube.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}))[
            "metadata"
        ]
        await kube.delete(PODS.path(namespace, meta["name"]), meta["uid"])
        left = await kube.items(PODS.path(namespace), labelSelector="a=b")
        assert ["deletionTimestamp" in pod["metadata"] for pod in left] == [True] * len(node)
    assert not await kube.items(PODS.path(namespace), labelSelector="a=c")
    await kube.delete(PODS.path(namespace, meta["name"]), meta["uid"], gracePeriodSeconds=0)
    assert not await kube.items(PODS.path(namespace))


async def test_the_double():
    kube = Client(ApiServer(), Network(random.Random(0), lambda *_: None))
    await Process("test").start(contract(kube, "default"))


async def test_the_real_one(cluster):
    async with aclosing(await Kube.connect(cluster.home.kubeconfig)) as kube:
        await contract(kube, cluster.namespace)
