"""What a fleet's pods, its gateway and its author may do, and its tokens and certificates."""

import json
import ssl
from contextlib import aclosing

import pytest

from enginefleet import Fleet
from enginefleet.api.names import GATEWAY_PORT
from enginefleet.api.publishing import FLEET_PATH
from enginefleet.controller import admission
from enginefleet.kube.client import Kube, KubeError, is_ready
from tests.support.certificates import Authority
from tests.support.cluster import RefusedError, eventually, gateway_url, gpu_fleet, resource, uids
from tests.support.operators import grant
from tests.support.stock import http
from tests.support.traffic import repeating

KINDS = ("inference", "admin", "internal")


@pytest.fixture
def policed(cluster):
    """With the policies that the chart installs. They stay for the other tests, whose gateways must pass."""
    cluster.apply(*admission.policies("tests"))
    return cluster


def apply_as(cluster, user, body):
    cluster.kubectl(
        "apply", "--server-side", f"--as={user}", "--dry-run=server", "-f", "-", stdin=json.dumps(body)
    )


def refusal(cluster, user, body):
    try:
        return apply_as(cluster, user, body)
    except RefusedError as error:
        return str(error)


def test_all_pods_pass_the_restricted_level_unless_the_fleet_asks_for_more(cluster):
    cluster.kubectl("label", "namespace", cluster.namespace, "pod-security.kubernetes.io/enforce=restricted")
    root = {"type": "vllm", "podTemplate": {"spec": {"securityContext": {"runAsUser": 0}}}}
    model = {"source": "pvc://models/a", "cache": {"claimName": "cache"}, "credentialsSecret": "bucket"}
    cluster.apply(
        gpu_fleet(bundle={"tensorParallel": 16}, model=model, sync={"store": {"claimName": "weights"}}),
        gpu_fleet("root", engine=root, sync={"method": "none"}),
    )
    cluster.wait_for_engines(1)
    eventually(lambda: cluster.list("pods", "-l", "enginefleet.io/gateway=policy"))
    agents = eventually(lambda: len(pods := cluster.list("pods", "-l", "enginefleet.io/agent")) == 3 and pods)
    for pod in agents:
        assert not any("projected" in volume for volume in pod["spec"]["volumes"])
        assert pod["spec"]["securityContext"]["fsGroup"] == 65532
    assert "runAsUser=0" in cluster.wait("fleet", "root", "Stalled", "CreateRefused")["message"]

    cluster.kubectl("label", "namespace", cluster.namespace, "pod-security.kubernetes.io/enforce-")
    cluster.kubectl("annotate", "fleet", "root", "try=again")
    (container,) = cluster.wait_for_engines(1, "root")[0]["spec"]["containers"]
    assert (container["securityContext"]["runAsNonRoot"], "runAsUser" in container["securityContext"]) == (
        False,
        False,
    )


def test_the_network_policy_admits_the_fleet_and_its_callers_alone(cluster):
    def admits(labels, port, *, elsewhere=False):
        return any(
            {"port": port, "protocol": "TCP"} in rule.get("ports", [{"port": port, "protocol": "TCP"}])
            and peer["podSelector"]["matchLabels"].items() <= labels.items()
            and (not elsewhere or peer.get("namespaceSelector") == {})
            for rule in policy["ingress"]
            for peer in rule["from"]
        )

    cluster.apply(gpu_fleet())
    pods = eventually(lambda: len(found := cluster.list("pods")) == 3 and found)
    policy = eventually(lambda: cluster.get("networkpolicy", "policy-engines"))["spec"]
    engine, gateway, store = (pod["metadata"]["labels"] for pod in pods)
    covered = [
        policy["podSelector"]["matchLabels"].items() <= each.items() for each in (engine, gateway, store)
    ]
    assert covered == [True, False, True]
    trainer, stranger = {"enginefleet.io/trainer": "policy"}, {"enginefleet.io/fleet": "other"}
    assert [admits(each, 8471) for each in (engine, gateway, store, stranger)] == [True, True, True, False]
    assert [admits(each, 29500) for each in (engine, trainer, gateway, stranger)] == [
        True,
        True,
        False,
        False,
    ]
    for labels in ({"enginefleet.io/operator": "true"}, {"app.kubernetes.io/name": "prometheus"}):
        assert [admits(labels, port, elsewhere=True) for port in (8471, 29500)] == [True, False]
    assert not admits(engine, 8471, elsewhere=True)


def test_a_gateway_can_touch_only_its_own_fleets_objects(policed):
    cluster, gateway = policed, f"system:serviceaccount:{policed.namespace}:policy-gateway"

    def rollout(name, fleet):
        return resource("ModelRollout", name, fleet=fleet, version=1, source="hf://a/c")

    cluster.apply(gpu_fleet(replicas=0, sync={"method": "none"}), rollout("other", "other"))
    eventually(lambda: not refusal(cluster, gateway, rollout("policy", "policy")))
    assert "forbidden" in refusal(cluster, gateway, rollout("another", "policy"))
    assert "get that EngineFleet" in eventually(lambda: refusal(cluster, gateway, rollout("policy", "other")))
    for action in (
        "get modelrollouts",
        "get weightgroups",
        "get enginefleets",
        "get modelrollout other",
        "get secret policy-tokens",
        "delete modelrollout policy",
        "scale fleet policy --replicas=1",
    ):
        with pytest.raises(RefusedError, match="forbidden"):
            cluster.kubectl(f"--as={gateway}", *action.split())


def test_a_fleet_gives_its_author_no_ingress_or_service_that_they_could_not_make(policed):
    def rule(group, plural, *verbs):
        return {"apiGroups": [group], "resources": [plural], "verbs": verbs}

    cluster, rights = policed, [rule("enginefleet.io", "enginefleets", "*")]
    for gateway, needed, complaint in (
        ({}, rule("", "pods", "list"), "list pods"),
        ({}, rule("networking.k8s.io", "networkpolicies", "create"), "create NetworkPolicies"),
        ({"service": {"type": "NodePort"}}, rule("", "services", "create"), "create Services"),
        (
            {"ingress": {"host": "a.example.com"}},
            rule("networking.k8s.io", "ingresses", "create"),
            "create Ingresses",
        ),
    ):
        grant(cluster, "author", rights, "author")
        fleet = gpu_fleet(gateway=gateway)
        eventually(lambda: complaint in (refusal(cluster, "author", fleet) or ""), what=complaint)  # noqa: B023
        grant(cluster, "author", rights := [*rights, needed], "author")
        eventually(lambda: complaint not in (refusal(cluster, "author", fleet) or ""))  # noqa: B023
    assert not refusal(cluster, "author", fleet)


async def test_an_object_made_between_a_read_and_a_write_is_not_overwritten(cluster):
    meta = {"name": "theirs", "namespace": cluster.namespace}
    body = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": meta, "data": {"owner": "they"}}
    async with aclosing(await Kube.connect(cluster.home.kubeconfig)) as kube:
        await kube.apply_new(body)
        with pytest.raises(KubeError) as refused:
            await kube.apply_new(body | {"data": {"owner": "we"}})
    assert (refused.value.status, cluster.get("configmap", "theirs")["data"]) == (409, {"owner": "they"})


def test_an_evicted_gateway_fails_no_request(cluster):
    def evict(pod):
        name = pod["metadata"]["name"]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        path = f"/api/v1/namespaces/{cluster.namespace}/pods/{name}/eviction"
        cluster.kubectl("create", "--raw", path, "-f", "-", stdin=json.dumps(eviction))

    cluster.apply(gpu_fleet(replicas=0, sync={"method": "none"}, gateway={"replicas": 2}))
    cluster.wait("fleet", "policy", "Ready")
    assert cluster.get("service", "policy-gateway")["spec"]["sessionAffinity"] == "ClientIP"
    url, token, pods = gateway_url(cluster) + FLEET_PATH, cluster.token("inference"), cluster.list("pods")
    assert list(map(is_ready, pods)) == [True, True]
    with repeating(lambda: http("GET", url, token)[0]) as statuses:
        for pod in pods:  # One of them has this client.
            eventually(lambda: cluster.get("pdb", "policy-gateway")["status"]["disruptionsAllowed"] == 1)
            evict(pod)
        # Nodes that are slow to hear of it still reach the pod.
        assert http("GET", f"http://{pod['status']['podIP']}:{GATEWAY_PORT}{FLEET_PATH}", token)[0] == 200
        eventually(lambda: not uids(pods) & uids(cluster.list("pods")))
    assert set(statuses) == {200}
    cluster.patch("fleet", "policy", gateway={"replicas": 1})
    eventually(lambda: not cluster.get("pdb", "policy-gateway"))


def test_tokens_and_the_certificate_are_renewed_while_it_serves(cluster):
    authority, host = Authority(), f"policy-gateway.{cluster.namespace}.svc"
    cluster.apply(gpu_fleet(replicas=0, gateway={"tlsSecret": "certificate"}, tokens={"overlapSeconds": 10}))
    assert "no Secret certificate" in cluster.wait("fleet", "policy", "Stalled", "SecretMissing")["message"]
    cluster.apply(authority.secret("certificate", host))
    cluster.kubectl("annotate", "fleet", "policy", "try=again")
    ready = cluster.wait("fleet", "policy", "Ready")
    assert cluster.get("fleet", "policy")["status"]["url"] == f"https://{host}:{GATEWAY_PORT}"
    address = cluster.get("service", "policy-gateway")["spec"]["clusterIP"], GATEWAY_PORT
    pods, old = uids(cluster.list("pods")), {kind: cluster.token(kind) for kind in KINDS}
    with pytest.raises(OSError):
        http("GET", gateway_url(cluster) + FLEET_PATH, old["admin"])

    def ask(token):
        return authority.get(address, host, FLEET_PATH, token)

    fleet = Fleet.from_cluster("policy", namespace=cluster.namespace, kubeconfig=cluster.home.kubeconfig)
    with fleet, repeating(lambda: (fleet.version, ask(cluster.token("inference")))) as answers:
        cluster.apply(renewed := authority.secret("certificate", host))
        wishes = {"inference.next": "", "admin.next": "chosen\r\n", "internal": "written-over"}
        cluster.kubectl("patch", "secret", "policy-tokens", "-p", json.dumps({"stringData": wishes}))
        eventually(lambda: cluster.token("inference") != old["inference"])
        assert [ask(token) for token in (old["inference"], old["admin"], "chosen")] == [200] * 3
        eventually(lambda: ask(old["admin"]) == ask(old["inference"]) == 401)
        assert fleet.version is None
    assert set(answers) == {(None, 200)}
    assert ssl.get_server_certificate(address) == renewed["stringData"]["tls.crt"]
    assert cluster.token("internal.accepted") == "written-over"
    # It would have changed, had the store refused the operator for a moment.
    assert cluster.wait("fleet", "policy", "Ready") == ready
    assert uids(cluster.list("pods")) == pods

    logs = [cluster.kubectl("logs", pod["metadata"]["name"]) for pod in cluster.list("pods")]
    objects = cluster.kubectl("get", "enginefleet-all,pods,deployments,events", "-oyaml")
    visible = "".join([*logs, objects, cluster.home.log("operator").read_text()])
    assert not [
        token for token in (*old.values(), cluster.token("inference"), "written-over") if token in visible
    ]
