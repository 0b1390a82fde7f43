"""Argo CD's health checks, in Lua 5.1 as Argo has it, on what the operator reports."""

import yaml
from lupa.lua51 import LuaRuntime

from tests.support.cluster import eventually, gpu_fleet, resource
from tests.support.helm import ROOT
from tests.unit.test_plan_spreading import World

CHECKS = yaml.safe_load((ROOT / "deploy" / "argocd" / "argocd-cm.yaml").read_text())["data"]


def health(body):
    lua = LuaRuntime()
    lua.execute("string, math, io, debug = nil")
    lua.globals().obj = lua.table_from(body, recursive=True)
    result = lua.execute(CHECKS[f"resource.customizations.health.enginefleet.io_{body['kind']}"])
    return result.status, result.message


def test_what_is_on_its_way_is_progressing(cluster):
    bodies = (
        gpu_fleet(sync={"method": "nccl"}),
        resource("ModelRollout", "policy", fleet="policy", version=1, source="hf://a/c"),
        resource("WeightGroup", "policy", fleet="policy", masterAddress="trainer", masterPort=29500),
    )
    cluster.apply(*bodies)
    for body in bodies:
        assert health(body | {"metadata": {"generation": 1}})[0] == "Progressing"
        cluster.wait(body["kind"], "policy", "Reconciling")
        live = cluster.get(body["kind"], "policy")
        assert health(live) == ("Progressing", live["status"]["conditions"][0]["message"])


def test_a_fleet_is_degraded_then_healthy_and_never_so_for_an_earlier_spec(cluster):
    engine = {"type": "external", "external": {"keySecret": {"name": "key"}}}
    cluster.apply(resource("EngineFleet", "policy", model={"source": "http://127.0.0.1:1/v1"}, engine=engine))
    message = cluster.wait("fleet", "policy", "Stalled")["message"]
    assert health(cluster.get("fleet", "policy")) == ("Degraded", message)
    cluster.kubectl("create", "secret", "generic", "key", "--from-literal=token=t")
    eventually(lambda: health(cluster.get("fleet", "policy"))[0] == "Healthy")
    edit = "patch", "fleet", "policy", "--type=merge", "-p", '{"spec": {"replicas": 3}}', "-o", "yaml"
    assert health(yaml.safe_load(cluster.kubectl(*edit)))[0] == "Progressing"


def test_a_canary_that_waits_is_suspended():
    world = World(2, type="Canary", canary={"steps": [{"percent": 50}]})
    world.settle()
    assert health({"kind": "ModelRollout"} | world.rollout.to_json())[0] == "Suspended"
