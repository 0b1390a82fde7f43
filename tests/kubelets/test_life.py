"""From `helm install` to `helm uninstall`, under Pod Security `restricted`, with no route out."""

import os
import sys
import time

import pytest

from enginefleet.api.base import seconds_of
from enginefleet.api.names import AGENT_PORT
from tests.kubelets import images
from tests.kubelets.airgap import NODES, REGISTRY
from tests.kubelets.tenant import Tenant
from tests.support.cluster import eventually, resource
from tests.support.helm import CHART, helm, restricted_namespace

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]

START_SECONDS = 900
TAKE_OVER_SECONDS = 15
WAIT = "--wait", f"--timeout={START_SECONDS}s"
VALUES = f"image.prefix={images.PREFIX}", "image.pullSecrets={registry}"


def test_an_installation_from_beginning_to_end(site, models):
    system, team = (restricted_namespace(site.cluster(name)) for name in ("enginefleet", "team"))
    for cluster in (system, team):
        login = f"--docker-server={REGISTRY}", "--docker-username=team", f"--docker-password={site.password}"
        cluster.kubectl("create", "secret", "docker-registry", "registry", *login)
    tenant = Tenant(team, models, versions=range(5))
    try:
        for step in (install, publish, lose_the_leader, upgrade, drain, try_the_engines_ports, uninstall):
            began = time.monotonic()
            step(site, system, tenant)
            tenant.assert_no_request_has_failed()
            print(f"{step.__name__}: {time.monotonic() - began:.0f} s")
    except BaseException:
        print(system.describe(), team.describe(), site.logs(), sep="\n")
        raise
    team.kubectl("delete", "pod", "user", "trainer")
    team.kubectl("delete", "fleet", "policy")
    eventually(lambda: not team.list("pods"), 180)


def operators(system):
    return system.list("pods", "-l", "enginefleet.io/operator")


def install(site, system, tenant):
    assert "default" not in site.run("ip", "route")
    assert site.run("ls", "/proc/sys/net/ipv4/conf").split() == [
        "all",
        "default",
        "lo",
        "port-1",
        "port-2",
        "switch",
    ]
    helm(system, "install", "enginefleet", CHART, *WAIT, values=[*VALUES, "image.tag=1"])
    tenant.apply_fleet()
    tenant.cluster.wait("fleet", "policy", "Ready", seconds=START_SECONDS)
    tenant.start_pod("user", "operator", "inference", "python3", "/models/user.py")
    tenant.start_pod("trainer", "vllm", "admin", "sleep", "inf")
    tenant.assert_serves(0)
    where = f"'policy', namespace='team', kubeconfig={str(site.home.kubeconfig)!r}"
    from_outside = f"from enginefleet import Fleet; print(Fleet.from_cluster({where}, timeout=120).version)"
    assert (
        site.run(f"PYTHONPATH={os.pathsep.join(sys.path)}", sys.executable, "-c", from_outside).strip() == "0"
    )


def publish(site, system, tenant):
    tenant.assert_serves(1, after_publishing=True)


def lose_the_leader(site, system, tenant):
    """While one engine has the new version and the other the old."""
    team = tenant.cluster
    team.kubectl("delete", "modelrollout", "policy")
    strategy = {"type": "Canary", "canary": {"steps": [{"percent": 50}]}}
    team.apply(
        resource(
            "ModelRollout", "policy", fleet="policy", version=2, source="pvc://models/2", strategy=strategy
        )
    )
    team.wait("rollout", "policy", "Reconciling", "Paused", seconds=START_SECONDS)

    def lease():
        return system.get("lease", "enginefleet")["spec"]

    leader = lease()["holderIdentity"]
    (process,) = site.processes_of(system.get("pod", leader.partition("_")[0]))
    killed = time.time()
    process.kill()
    eventually(lambda: lease()["holderIdentity"] != leader)
    seconds = seconds_of(lease()["acquireTime"]) - killed
    print(f"take-over: {seconds:.1f} s")
    assert seconds < TAKE_OVER_SECONDS
    variables = f"KUBECONFIG={site.home.kubeconfig}", f"PYTHONPATH={os.pathsep.join(sys.path)}"
    site.run(
        *variables,
        sys.executable,
        "-m",
        "enginefleet.cli",
        "rollout",
        "promote",
        "policy",
        "-n",
        team.namespace,
    )
    team.wait("rollout", "policy", "Ready", seconds=START_SECONDS)
    tenant.assert_serves(2)
    team.kubectl("delete", "modelrollout", "policy")


def upgrade(site, system, tenant):
    before = [process for pod in tenant.cluster.engines() for process in site.processes_of(pod)]
    for name in ("operator", "vllm"):
        images.push_again(site, name, "1", "2")
    helm(system, "upgrade", "enginefleet", CHART, *WAIT, values=[*VALUES, "image.tag=2"])
    eventually(
        lambda: [pod["spec"]["containers"][0]["image"][-2:] for pod in operators(system)] == [":2"] * 2
    )
    assert " leads." in helm(system, "test", "enginefleet", "--logs")
    tenant.assert_serves(3, after_publishing=True)
    assert len(before) > 2
    assert all(process.is_running() for process in before)
    tenant.cluster.wait("fleet", "policy", "Ready", seconds=1)


def drain(site, system, tenant):
    team = tenant.cluster
    for label in ("fleet", "gateway"):
        pods = team.list("pods", "-l", f"enginefleet.io/{label}=policy")
        assert sorted(pod["spec"]["nodeName"] for pod in pods) == list(NODES)
    team.kubectl("drain", NODES[1], "--delete-emptydir-data", f"--timeout={START_SECONDS}s")
    eventually(lambda: [pod["spec"].get("nodeName") for pod in team.engines()] == [NODES[0]] * 2)
    team.wait("fleet", "policy", "Ready", seconds=START_SECONDS)
    tenant.assert_serves(3)
    tenant.assert_serves(4, after_publishing=True)


def try_the_engines_ports(site, system, tenant):
    """The site's network enforces no NetworkPolicy, so this holds without one."""
    pod = tenant.cluster.engines()[0]
    sockets = tenant.cluster.kubectl("exec", pod["metadata"]["name"], "--", "sh", "-c", "cat /proc/net/tcp*")
    rows = [line.split() for line in sockets.splitlines()]
    listening = {int(row[1].partition(":")[2], 16) for row in rows if row[3] == "0A"}
    assert listening > {AGENT_PORT}
    reached, statuses = tenant.run_in("user", "neighbour", pod["status"]["podIP"], *listening)
    assert reached == [AGENT_PORT]
    assert {route: status for route, status in statuses.items() if status not in (401, 403, 404)} == {}


def uninstall(site, system, tenant):
    helm(system, "uninstall", "enginefleet", *WAIT)
    eventually(lambda: not operators(system))
    tenant.assert_serves(4)
