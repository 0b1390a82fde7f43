"""How soon all pods exist: made by the operator, by a bare client, and by StatefulSets."""

import asyncio
import subprocess
import time
from contextlib import ExitStack

from benchmarks.scale.site import Site, at_once, child
from enginefleet.api import names
from enginefleet.api.fleet import EngineFleet
from enginefleet.controller.render.engine import choose_images, engine_pods
from enginefleet.controller.render.images import ImageSource
from enginefleet.controller.render.store import store_pod
from enginefleet.kube.client import Kind

_LIFTED = ("--kube-api-qps=10000", "--kube-api-burst=10000")


async def seconds_until_all_exist(site, shape, bodies):
    """From the first request on."""

    async def post(body):
        await site.kube.request("POST", Kind.of_object(body).path("default"), body)

    async with site.arrivals() as arrivals, asyncio.timeout(300):
        began = time.perf_counter()
        await at_once(post, bodies)
        for _ in range(shape.pods):
            moment, _ = await arrivals.get()
    return round(moment - began, 2)


async def by_operator(shape):
    async with Site.running(shape) as site:
        return await seconds_until_all_exist(site, shape, shape.manifests())


async def by_peer(shape, peer):
    """On a cluster of its own, where the operator stands still."""
    fleets = list(map(_pods, shape.manifests()))
    async with Site.running(shape) as site:
        site.operator.suspend()
        if peer == "bare":
            return await seconds_until_all_exist(site, shape, [pod for pods in fleets for pod in pods])
        with ExitStack() as stack:
            if peer == "statefulSetLifted":
                stock = site.cluster.program("kube-controller-manager")
                stock.suspend()
                stack.enter_context(child(*stock.cmdline(), *_LIFTED, stderr=subprocess.DEVNULL))
                await asyncio.sleep(10)
            sets = [_stateful_set(number, pods) for number, pods in enumerate(fleets)]
            return await seconds_until_all_exist(site, shape, sets)


def _pods(manifest):
    """The very pods that the operator makes, but for their owner."""
    fleet = EngineFleet.model_validate(manifest)
    images = choose_images(fleet, ImageSource())
    pods = [pod for i in range(fleet.spec.replicas) for pod in engine_pods(fleet, images, i, f"{i:010}")]
    pods.append(store_pod(fleet, images))
    for pod in pods:
        del pod["metadata"]["ownerReferences"]
    return pods


def _stateful_set(number, pods):
    labels = {names.AGENT_LABEL: pods[0]["metadata"]["labels"][names.AGENT_LABEL]}
    spec = {
        "replicas": len(pods),
        "podManagementPolicy": "Parallel",
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pods[0]["spec"]},
    }
    return {
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",
        "metadata": {"name": f"set-{number}"},
        "spec": spec,
    }
