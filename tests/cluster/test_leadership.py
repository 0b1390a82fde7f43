"""Operators behind a Lease. The fleet's store stands for all agents."""

import asyncio
import json
import signal
import time
from contextlib import aclosing, suppress

from enginefleet.api.agent import LINK_PATH, STATE_PATH
from enginefleet.api.names import AGENT_PORT
from enginefleet.kube import lease
from enginefleet.kube.client import Kube
from enginefleet.transport.calls import Peer, new_session
from tests.support.cluster import eventually, gpu_fleet, uids
from tests.support.operators import install
from tests.support.stock import http


def store_url(cluster):
    (pod,) = cluster.list("pods", "-l", "enginefleet.io/store")
    return f"http://{pod['status']['podIP']}:{AGENT_PORT}"


def store_state(cluster):
    return json.loads(http("GET", store_url(cluster) + STATE_PATH, cluster.token("internal"))[1])


async def offer_goal(cluster, goal):
    """Returns when the store has ended the link."""
    async with new_session() as session, asyncio.timeout(30):
        store = Peer(session, store_url(cluster), lambda: cluster.token("internal"))
        async with store.connect(LINK_PATH) as link:
            await link.send_bytes(json.dumps(goal).encode())
            async for _ in link:
                pass


def test_one_leads_and_agents_follow_only_the_latest(operators):
    cluster, leased = operators.cluster, f"--lease={operators.cluster.namespace}/leader"

    def term():
        with suppress(OSError):
            return store_state(cluster)["term"]

    def seconds_until_led_by(operator, number):
        began = time.monotonic()
        eventually(lambda: operator.said(f"leading in term {number}"))
        seconds = time.monotonic() - began
        eventually(lambda: term() == number)
        return seconds

    install(cluster)
    operators.allow()
    first = operators.start(leased)
    eventually(lambda: first.said("leading in term 1"))
    second = operators.start(leased, "--image-tag=newer", "--image-prefix=elsewhere")
    cluster.apply(gpu_fleet())
    cluster.kubectl("wait", "deployment/policy-gateway", "--for=create", "--timeout=60s")
    eventually(
        lambda: cluster.list("pods", "-l", "enginefleet.io/store", "--field-selector=status.phase=Running")
    )
    eventually(lambda: term() == 1 and second.said("standing by"))
    assert (second.probe("readyz"), second.said("leading")) == (200, [])
    pods = uids(cluster.list("pods"))

    cluster.kubectl("delete", "lease", "leader")
    assert eventually(lambda: cluster.get("lease", "leader"))["spec"]["leaseTransitions"] == 1
    first.process.send_signal(signal.SIGSTOP)  # To the others it is dead, but it will believe that it leads.
    assert lease.DURATION_SECONDS / 2 < seconds_until_led_by(second, 2) < 15
    asyncio.run(offer_goal(cluster, {"term": 1, "serial": 99, "floor": 99}))
    assert "no longer leads" in cluster.kubectl("logs", "-l", "enginefleet.io/store")
    assert store_state(cluster)["floor"] == 0
    first.process.send_signal(signal.SIGCONT)
    eventually(lambda: len(first.said("standing by")) == 2)
    assert (term(), first.probe("readyz")) == (2, 200)

    second.process.terminate()
    assert seconds_until_led_by(first, 3) < lease.DURATION_SECONDS / 2
    assert second.process.wait(60) == 0
    first.stop()

    # A new Lease counts from 1 again, and an operator without one has no term at all.
    cluster.kubectl("delete", "lease", "leader")
    anew = operators.start(leased)
    eventually(lambda: term() == 4)
    anew.stop()
    assert uids(cluster.list("pods")) == pods
    operators.start()
    goal = store_state(cluster)["goal"]
    cluster.patch("fleet", "policy", sync={"verifySeconds": 5})
    eventually(lambda: store_state(cluster)["goal"] != goal)


async def test_a_leader_whose_renewals_hang_stops(cluster, monkeypatch):
    async with aclosing(await Kube.connect(cluster.home.kubeconfig)) as kube:
        held = lease.Lease(kube, cluster.namespace, "leader")
        await held.acquire()
        assert await held.is_held()
        monkeypatch.setattr(lease, "_TENURE_SECONDS", 2)
        monkeypatch.setattr(kube, "request", lambda *_: asyncio.Future())
        await asyncio.wait_for(held.keep(), lease.DURATION_SECONDS)


async def test_of_many_candidates_one_wins_whatever_the_last_holders_clock_said(cluster):
    spec = {"holderIdentity": "gone", "leaseDurationSeconds": 1, "renewTime": "2999-01-01T00:00:00.000000Z"}
    cluster.apply(
        {
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {"name": "leader"},
            "spec": spec,
        }
    )
    async with aclosing(await Kube.connect(cluster.home.kubeconfig)) as kube:
        tasks = [
            asyncio.create_task(lease.Lease(kube, cluster.namespace, "leader").acquire()) for _ in range(8)
        ]
        await asyncio.wait(tasks, timeout=60, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.sleep(0.7)
        assert sum(not task.cancel() for task in tasks) == 1
