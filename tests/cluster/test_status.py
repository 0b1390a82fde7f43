"""`enginefleet status`, on fleets whose engines do not run."""

import json
import os
import subprocess
import sys
from pathlib import Path

import yaml
from typer.testing import CliRunner

from enginefleet.cli import app
from tests.support.cluster import Cluster, eventually, gpu_fleet, resource


def run(*words, code=0):
    result = CliRunner().invoke(app, [str(word) for word in words])
    assert result.exit_code == code, result.output
    return result.output


def viewer(cluster, folder, resources):
    """A kubeconfig whose context `viewer` may only read these, and only in the cluster's namespace."""
    cluster.kubectl("create", "role", "viewer", "--verb=get,list", f"--resource={resources}")
    cluster.kubectl(
        "create", "rolebinding", "viewer", "--role=viewer", f"--serviceaccount={cluster.namespace}:default"
    )
    config = yaml.safe_load(cluster.home.kubeconfig.read_text())
    config["users"].append(
        {"name": "viewer", "user": {"token": cluster.kubectl("create", "token", "default")}}
    )
    context = config["contexts"][0]["context"] | {"user": "viewer", "namespace": cluster.namespace}
    config["contexts"].append({"name": "viewer", "context": context})
    (path := folder / "kubeconfig").write_text(json.dumps(config))
    return path


def test_it_says_why_a_fleet_does_not_serve_whatever_the_rights_and_the_order_of_flags(cluster, tmp_path):
    name = cluster.namespace
    broken = {"type": "vllm", "image": "localhost/nothing:1"}
    cluster.apply(
        gpu_fleet(name, engine=broken, bundle={"device": "cpu"}, sync={"method": "checkpoint"}),
        resource("ModelRollout", "next", fleet=name, version=7, source="hf://a/c"),
    )
    cluster.wait("fleet", name, "Reconciling", "ErrImagePull")
    assert "localhost/nothing:1" in cluster.kubectl("get", "fleet", "-o", "wide")
    config = viewer(cluster, tmp_path, "enginefleets,modelrollouts,pods")

    for words in (
        ["status", name, "-n", name, "--kubeconfig", config],
        ["-n", "other", f"--kubeconfig={config}", "status", f"-n{name}"],
        ["--kubeconfig", config, "-A", "status", name],
        ["--context", "viewer", "status", "--kubeconfig", config],
    ):
        (fleet,) = json.loads(run(*words, "-o", "json"))["fleets"]
        (engine,) = fleet["engines"]
        assert (fleet["state"]["reason"], fleet["serving"], fleet["weights"]) == ("ErrImagePull", 0, None)
        assert (engine["nodes"], engine["state"], fleet["rollout"]["version"]) == (
            ["local"],
            "ErrImagePull",
            7,
        )

    assert json.loads(run("status", f"-n={name}", "-o=json", "--kubeconfig", config))["fleets"]
    as_viewer = ["--kubeconfig", config, "--context", "viewer"]
    eventually(lambda: f"you may not read Secret {name}-tokens" in run("status", *as_viewer))
    assert "forbidden" in run("status", "-A", *as_viewer, code=1)
    assert "no EngineFleet absent in namespace" in run("status", "absent", *as_viewer, code=1)
    assert "WaitingForEngines" in run("rollout", *as_viewer, "status", name)
    cluster.kubectl("patch", "role", "viewer", "--type=json", "-p", '[{"op": "remove", "path": "/rules/0"}]')
    text = eventually(lambda: "pods, which you may not list" in (text := run("status", *as_viewer)) and text)
    assert "engine 0  -    local" in text

    assert "WaitingForEngines" in run("-A", "rollout", "--kubeconfig", config, "status", name)
    with Cluster.in_new_namespace(cluster.home) as other:
        other.apply(gpu_fleet(name, replicas=0, sync={"method": "none"}))
        assert "choose with -n" in run("rollout", "abort", name, "-A", "--kubeconfig", config, code=1)


def test_kubectl_finds_the_plug_in_and_a_watch_shows_each_change(cluster):
    cluster.apply(gpu_fleet(sync={"method": "none"}))
    home, words = cluster.home, ["-n", cluster.namespace, "status", "policy", "--watch", "-o", "json"]
    variables = os.environ | {"PATH": str(Path(sys.executable).parent), "KUBECONFIG": str(home.kubeconfig)}
    command = [home.programs / "kubectl", "enginefleet", *words]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=variables) as watch:
        try:
            states = ([e["state"] for e in json.loads(line)["fleets"][0]["engines"]] for line in watch.stdout)
            assert ["Unschedulable"] in states
            cluster.patch("fleet", "policy", replicas=2)
            assert ["Unschedulable"] * 2 in states
        finally:
            watch.kill()
