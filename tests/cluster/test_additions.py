"""What users add to a fleet's pods and to its gateway."""

import json

import pytest

from tests.support.cluster import eventually, gpu_fleet, uids

SPOT = {"nodeSelector": {"pool": "spot"}, "tolerations": [{"key": "spot", "operator": "Exists"}]}


def by_name(items):
    return {item["name"]: item for item in items}


def test_an_engine_pod_has_working_defaults_and_the_users_additions(cluster):
    mount = {"name": "engine", "volumeMounts": [{"name": "notes", "mountPath": "/notes"}]}
    added = SPOT | {
        "containers": [mount, {"name": "logs", "image": "a"}],
        "volumes": [{"name": "notes", "emptyDir": {}}],
    }
    engine = {
        "type": "sglang",
        "args": ["--chat-template=$(HF_TOKEN)"],
        "env": [{"name": "NCCL_DEBUG", "value": "INFO"}],
        "podTemplate": {"metadata": {"labels": {"team": "rl"}}, "spec": added},
    }
    bundle = {
        "tensorParallel": 4,
        "accelerator": "amd.com/gpu",
        "sharedMemory": "16Gi",
        "rdma": {"resource": "rdma/ib"},
    }
    model = {"source": "hf://a/b", "tokenSecret": {"name": "hub"}, "cache": {"hostPath": "/cache"}}
    cluster.apply(gpu_fleet(engine=engine, bundle=bundle, model=model))
    (pod,) = cluster.wait_for_engines(1)
    own, sidecar = pod["spec"]["containers"]
    devices = {"amd.com/gpu": "4", "rdma/ib": "1"}
    assert own["resources"] == {"limits": devices, "requests": devices | {"cpu": "5", "memory": "32Gi"}}
    assert own["securityContext"]["capabilities"] == {"add": ["IPC_LOCK", "DAC_OVERRIDE"], "drop": ["ALL"]}
    assert by_name(pod["spec"]["volumes"])["shm"]["emptyDir"] == {"medium": "Memory", "sizeLimit": "16Gi"}
    assert {"shm", "cache", "notes"} < by_name(own["volumeMounts"]).keys()
    variables = by_name(own["env"])
    assert variables["HF_TOKEN"]["valueFrom"] == {"secretKeyRef": {"name": "hub", "key": "token"}}
    assert variables["NCCL_DEBUG"]["value"] == "INFO"
    assert json.loads(variables["ENGINEFLEET_ENGINE"]["value"])["args"] == ["--chat-template=$$(HF_TOKEN)"]
    assert {"amd.com/gpu", "spot"} <= {each["key"] for each in pod["spec"]["tolerations"]}
    assert (sidecar["name"], pod["metadata"]["labels"]["team"]) == ("logs", "rl")


@pytest.mark.parametrize(
    ("engine", "reason", "complaint"),
    [
        ({"args": ["--port", "1"]}, "SpecClash", "spec.engine.args: --port"),
        (
            {"podTemplate": {"spec": {"nodeSelecter": {}}}},
            "CreateRefused",
            'unknown field "spec.nodeSelecter"',
        ),
    ],
)
def test_a_refused_addition_costs_no_pod_and_delays_no_other_fleet(cluster, engine, reason, complaint):
    cluster.apply(gpu_fleet())
    before = uids(cluster.wait_for_engines(1))
    cluster.patch("fleet", "policy", engine=engine)
    assert complaint in cluster.wait("fleet", "policy", "Stalled", reason)["message"]
    cluster.apply(gpu_fleet("other"))
    cluster.wait_for_engines(1, "other")
    cluster.patch("fleet", "policy", engine=dict.fromkeys(engine))
    cluster.wait("fleet", "policy", "Reconciling", "Unschedulable")
    assert uids(cluster.engines()) == before


def test_the_gateway_and_the_store_have_settings_of_their_own(cluster):
    placed = {"resources": {"requests": {"cpu": "0.5"}}, "podTemplate": {"spec": SPOT}}
    reached = {
        "service": {"type": "LoadBalancer", "annotations": {"internal": "true"}},
        "ingress": {"host": "policy.example.com", "className": "edge", "tlsSecret": "certificate"},
    }
    cluster.apply(gpu_fleet(gateway=placed | reached, sync={"store": placed}))
    pods = eventually(lambda: len(found := cluster.list("pods")) == 3 and found)
    assert ["nodeSelector" in pod["spec"] for pod in pods] == [False, True, True]
    assert [pod["spec"]["containers"][0]["resources"] for pod in pods[1:]] == [
        {"requests": {"cpu": "500m"}}
    ] * 2
    service, ingress = (
        cluster.get("service", "policy-gateway"),
        cluster.get("ingress", "policy-gateway")["spec"],
    )
    assert (service["spec"]["type"], service["metadata"]["annotations"]["internal"]) == (
        "LoadBalancer",
        "true",
    )
    assert ingress["tls"] == [{"hosts": ["policy.example.com"], "secretName": "certificate"}]

    cluster.apply(gpu_fleet())
    eventually(lambda: not any("nodeSelector" in pod["spec"] for pod in cluster.list("pods")))
    service = cluster.get("service", "policy-gateway")
    assert (service["spec"]["type"], "internal" in service["metadata"]["annotations"]) == ("ClusterIP", False)
    assert cluster.list("ingresses") == []
    assert uids(cluster.engines()) == uids(pods[:1])


def test_the_operator_leaves_the_spec_to_an_autoscaler(cluster):
    cluster.apply(gpu_fleet())
    for replicas in (3, 0, 2):
        cluster.kubectl("scale", "fleet", "policy", f"--replicas={replicas}")
        eventually(lambda count=replicas: len(cluster.engines()) == count)
    fleet = json.loads(cluster.kubectl("get", "fleet", "policy", "-ojson", "--show-managed-fields"))[
        "metadata"
    ]
    assert fleet["generation"] == 4
    assert all(
        each["manager"].startswith("kubectl")
        for each in fleet["managedFields"]
        if "f:spec" in each["fieldsV1"]
    )
