"""A team's namespace on the site: its checkpoints, its fleet, and the pods that use the fleet."""

import json
import shutil
from types import SimpleNamespace

from enginefleet.api.names import Names
from tests.kubelets.airgap import HERE, NODES
from tests.kubelets.images import PREFIX
from tests.support.cluster import eventually, resource
from tests.support.models import assert_made_by

_RESTRICTED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


class Tenant:
    def __init__(self, cluster, models, versions):
        """Version N is the model of seed N, in the folder N of the claim `models`."""
        self.cluster = cluster
        self._by_version = {version: models.model(version) for version in versions}
        folder = shutil.copytree(HERE / "in_pods", cluster.home.state / cluster.namespace)
        for version in versions:
            shutil.move(models.save(version), folder / str(version))
        cluster.run("chmod", "-R", "a+rX", folder)
        size, shared = (
            {"storage": "1Gi"},
            {"accessModes": ["ReadOnlyMany"], "storageClassName": cluster.namespace},
        )
        cluster.apply(
            _object(
                "PersistentVolume", cluster.namespace, capacity=size, hostPath={"path": str(folder)}, **shared
            ),
            _object("PersistentVolumeClaim", "models", resources={"requests": size}, **shared),
        )

    def apply_fleet(self):
        """With an engine and a gateway on each node, for as long as there are two."""

        def apart(label):
            term = {
                "topologyKey": "kubernetes.io/hostname",
                "labelSelector": {"matchLabels": {label: "policy"}},
            }
            preferred = [{"weight": 100, "podAffinityTerm": term}]
            affinity = {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}
            # Not the image's own user, which an engine must do without.
            return {"spec": {"affinity": affinity, "securityContext": {"runAsUser": 1234}}}

        self.cluster.apply(
            resource(
                "EngineFleet",
                "policy",
                replicas=2,
                model={"source": "pvc://models/0", "dtype": "float32", "maxModelLen": 512},
                engine={"type": "vllm", "podTemplate": apart("enginefleet.io/fleet")},
                gateway={"replicas": 2, "podTemplate": apart("enginefleet.io/gateway")},
                bundle={"device": "cpu"},
            )
        )

    def start_pod(self, name, image, token, *command):
        """On the first node."""
        container = {
            "name": name,
            "image": f"{PREFIX}/{image}:1",
            "command": command,
            "env": [
                {"name": "URL", "value": Names("policy").url(self.cluster.namespace)},
                {"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "policy-tokens", "key": token}}},
            ],
            "securityContext": _RESTRICTED,
            "volumeMounts": [{"name": "models", "mountPath": "/models"}],
        }
        self.cluster.apply(
            _object(
                "Pod",
                name,
                nodeSelector={"kubernetes.io/hostname": NODES[0]},
                imagePullSecrets=[{"name": "registry"}],
                terminationGracePeriodSeconds=1,
                containers=[container],
                volumes=[
                    {"name": "models", "persistentVolumeClaim": {"claimName": "models", "readOnly": True}}
                ],
            )
        )
        self.cluster.kubectl("wait", "--for=condition=Ready", "--timeout=5m", f"pod/{name}")

    def run_in(self, pod, script, *arguments):
        command = "python3", f"/models/{script}.py", *map(str, arguments)
        return json.loads(self.cluster.kubectl("exec", pod, "--", *command))

    def assert_serves(self, version, *, after_publishing=False):
        arguments = (version, f"/models/{version}") if after_publishing else ()
        sample = SimpleNamespace(**self.run_in("trainer", "trainer", *arguments))
        assert sample.versions == [version] * 8
        assert_made_by(sample, self._by_version)

    def assert_no_request_has_failed(self):
        def outcomes():
            return self.cluster.kubectl("logs", "user").splitlines()

        so_far = len(outcomes())
        eventually(lambda: len(outcomes()) > so_far + 5, 300)
        assert set(outcomes()) == {"answered"}


def _object(kind, name, **spec):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec}
