"""Real Helm and kustomize on a real API server. The operator runs in its pod, with the chart's RBAC alone."""

import shutil
import tempfile
from pathlib import Path

import pytest
import yaml

from enginefleet.local import cluster as local
from enginefleet.local.home import Home
from tests.support.cluster import Cluster, RefusedError, eventually, gpu_fleet, resource, uids
from tests.support.helm import CHART, ROOT, helm, restricted_namespace

ANNOTATION_BYTES = 262_144


@pytest.fixture(scope="module")
def bare():
    with tempfile.TemporaryDirectory(prefix="enginefleet-chart-") as folder:
        home = Home(state=Path(folder) / "cluster", cache=Home.default().cache)
        local.up(home, bare=True)
        yield home
        local.down(home)


@pytest.fixture
def cluster(bare):
    """A namespace of a cluster that has no operator. The CRDs may be there, as they outlive releases."""
    with Cluster.in_new_namespace(bare) as cluster:
        yield cluster


def allowed(cluster, user, *action):
    try:
        return cluster.kubectl("auth", "can-i", f"--as={user}", *action).strip() == "yes"
    except RefusedError:
        return False


def chart_without(field, folder):
    """As an earlier release's, whose fleets lacked that field."""
    chart = shutil.copytree(CHART, folder / "chart")
    path = chart / "generated" / "crds.yaml"
    definitions = list(yaml.safe_load_all(path.read_text()))
    schema = definitions[0]["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    del schema["properties"]["spec"]["properties"]["lifecycle"]["properties"][field]
    del schema["properties"]["spec"]["properties"]["lifecycle"]["default"][field]
    path.write_text(yaml.safe_dump_all(definitions))
    return chart


def test_releases_upgrade_their_crds_share_a_cluster_and_leave_fleets_behind(cluster, tmp_path):
    first, second, team = (
        restricted_namespace(Cluster(cluster.home, name)) for name in ("one", "two", "team")
    )
    values = "replicas=1", f"namespaces={{{cluster.namespace}}}"
    helm(
        first,
        "install",
        "operator",
        chart_without("maxUnavailable", tmp_path),
        "--take-ownership",
        values=values,
    )
    first.kubectl("wait", "--for=condition=Established", "crd", "--all")
    fleet = gpu_fleet(lifecycle={"maxUnavailable": 2})
    with pytest.raises(RefusedError, match="unknown field"):
        cluster.apply(fleet)
    helm(first, "upgrade", "operator", CHART, "--wait", values=values)
    cluster.apply(fleet, resource("ModelRollout", "policy", fleet="policy", version=1, source="hf://a/c"))
    engines = cluster.wait_for_engines(1)
    cluster.wait("rollout", "policy", "Reconciling")
    assert engines[0]["spec"]["containers"][0]["imagePullPolicy"] == "IfNotPresent"

    account = "system:serviceaccount:one:enginefleet-operator"
    assert allowed(cluster, account, "get", "secrets")
    assert not any(allowed(each, account, "get", "secrets") for each in (first, team))
    for role in ("view", "edit"):
        team.kubectl("create", "rolebinding", role, f"--clusterrole={role}", f"--user={role}")
    eventually(
        lambda: allowed(team, "view", "list", "modelrollouts") and allowed(team, "edit", "create", "fleet")
    )
    assert not allowed(team, "view", "create", "fleet")
    assert not allowed(team, "edit", "update", "fleet", "--subresource=status")

    for overlapping in ((), [f"namespaces={{team,{cluster.namespace}}}"]):
        with pytest.raises(RefusedError, match="namespaces: the release one/operator already serves"):
            helm(second, "install", "operator", CHART, values=overlapping)
    notes = helm(second, "install", "operator", CHART, values=["replicas=1", "namespaces={team}"])
    assert "The CRDs belong to the release one/operator" in notes
    team.kubectl("apply", "-f", "-", stdin=notes.partition("<<EOF")[2].partition("EOF")[0])
    team.wait_for_engines(1)
    assert "orbidden" not in first.kubectl("logs", "-l", "enginefleet.io/operator", "--tail=-1")

    # The CRDs leave one release as they would if they moved within the chart, and the other with itself.
    helm(first, "upgrade", "operator", CHART, values=[*values, "crds.install=false"])
    helm(first, "uninstall", "operator")
    helm(second, "upgrade", "operator", CHART, "--reuse-values", "--take-ownership")
    assert "CustomResourceDefinition" in helm(second, "get", "manifest", "operator")
    helm(second, "uninstall", "operator")
    assert [each["metadata"].get("deletionTimestamp") for each in cluster.list("crds")] == [None] * 3
    assert cluster.get("rollout", "policy") and team.get("fleet", "policy")
    assert uids(cluster.engines()) == uids(engines)
    assert "enginefleet" not in cluster.kubectl("get", "clusterroles,clusterrolebindings", "-o", "name")
    team.kubectl("delete", "fleet", "policy")


def test_kustomize_installs_by_client_side_apply(cluster, tmp_path):
    for name in ("charts", "deploy"):
        shutil.copytree(ROOT / name, tmp_path / name)
    path = tmp_path / "deploy" / "kustomization.yaml"
    path.write_text(path.read_text().replace("newName: localhost/enginefleet/operator", "newTag: chosen"))
    system = Cluster(cluster.home, "enginefleet")
    system.kubectl("apply", "-k", path.parent)
    system.kubectl("wait", "--for=condition=Established", "crd", "--all")
    for definition in cluster.list("crds"):
        applied = definition["metadata"]["annotations"]["kubectl.kubernetes.io/last-applied-configuration"]
        assert len(applied) < ANNOTATION_BYTES / 2, "the CRD is on its way to outgrowing `kubectl apply`"
    cluster.apply(gpu_fleet())
    (engine,) = cluster.wait_for_engines(1)
    assert engine["spec"]["containers"][0]["image"] == "localhost/enginefleet/vllm:chosen"
    system.kubectl("delete", "-k", path.parent / "operator")
    assert cluster.get("fleet", "policy")
