"""What a converged operator costs, and how soon it replaces a pod."""

import asyncio
import json
import os
import random
import re
import statistics
import subprocess
import sys
import time
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.harness import require
from benchmarks.scale.site import FLEETS, child, cpu_seconds
from enginefleet.api import names
from enginefleet.controller.reading import resync_seconds
from enginefleet.kube.client import PODS

_LOSSES, _LOSS_SECONDS = 200, 0.25


async def idling(site, operator, shape):
    """For so long that the operator reads every fleet anew at least once."""
    seconds = 1.1 * max(resync_seconds(shape.fleets), 250)
    writes, before = _writes(site), cpu_seconds(operator)
    await asyncio.sleep(seconds)
    share = (cpu_seconds(operator) - before) / seconds
    require(_writes(site) == writes, "converged fleets have caused writes")
    return {"idlePercent": round(100 * share, 2)}


def _writes(site):
    """By anybody. Leases have to be renewed, and a review of access stores nothing."""
    families = text_string_to_metric_families(site.cluster.kubectl("get", "--raw", "/metrics"))
    return sum(
        int(sample.value)
        for family in families
        for sample in family.samples
        if sample.name == "apiserver_request_total"
        and sample.labels["verb"] not in ("GET", "LIST", "WATCH")
        and not re.fullmatch("leases|.*reviews", sample.labels["resource"])
    )


async def replacing(site):
    """From the request that removes a pod until a watch shows its successor."""
    pods, waits = await site.kube.items(PODS.path("default"), labelSelector=names.ENGINE_LABEL), []
    lost = [pod["metadata"] for pod in random.Random(0).sample(pods, min(_LOSSES, len(pods)))]
    del pods
    async with site.arrivals() as arrivals:
        for meta in lost:
            began = time.perf_counter()
            await site.kube.delete(PODS.path("default", meta["name"]), meta["uid"], gracePeriodSeconds=0)
            moment, labels = await asyncio.wait_for(arrivals.get(), 60)
            for label in (names.FLEET_LABEL, names.ENGINE_LABEL):
                require(labels.get(label) == meta["labels"][label], f"{labels} came for {meta['name']}")
            waits.append(1000 * (moment - began))
            await asyncio.sleep(_LOSS_SECONDS)
    cuts = statistics.quantiles(waits, n=100, method="inclusive")
    return {"replaceMs": {"median": round(cuts[49]), "p99": round(cuts[98])}}


@asynccontextmanager
async def successor(site, shape):
    """An operator with a Lease, as the chart runs it. It starts by listing everything."""
    site.operator.suspend()  # The local cluster would replace a dead one.
    command = [sys.executable, "-m", "enginefleet.cli", "operator", "--lease=default/operator"]
    settings = os.environ | {"KUBECONFIG": str(site.cluster.home.kubeconfig)}
    try:
        with child(*command, env=settings, stderr=subprocess.DEVNULL) as process:
            await asyncio.sleep(5)
            await site.until_quiet(operator := psutil.Process(process.pid))
            yield operator
            await site.until_ready(shape)
            require(process.poll() is None, "the operator has ended")
    finally:
        site.operator.kill()


async def largest_object(site):
    return max(len(json.dumps(each, separators=(",", ":"))) for each in await site.kube.items(FLEETS))


def peak_mib(process):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) >> 10
