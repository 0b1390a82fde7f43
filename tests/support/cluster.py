"""Driving the local cluster as a user does, with kubectl."""

import base64
import json
import secrets
import subprocess
import tempfile
import time
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import psutil
import pytest

from enginefleet.api.names import GATEWAY_PORT
from enginefleet.local.home import Home
from tests.support.reader import Reader, RefusedError


def eventually(probe, seconds=60, what=None):
    began = time.monotonic()
    while not (value := probe()):
        if (waited := time.monotonic() - began) > seconds:
            pytest.fail(f"not within {seconds} s: {what or probe}")
        time.sleep(min(0.2 + waited / 20, 1.5))  # Each kubectl takes CPU from what is being waited for.
    return value


def resource(kind, name, **spec):
    return {"apiVersion": "enginefleet.io/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def gpu_fleet(name="policy", **spec):
    """The local node has no GPU, so this fleet's pods stay pending and cost nothing."""
    return resource(
        "EngineFleet", name, **{"model": {"source": "hf://a/b"}, "engine": {"type": "vllm"}} | spec
    )


@contextmanager
def started(*, bare=False):
    from enginefleet.local import cluster as local  # Here, since the GPU tests run without its packages.

    with tempfile.TemporaryDirectory(prefix="enginefleet-tests-") as folder:
        home = Home(state=Path(folder) / "cluster", cache=Home.default().cache)
        local.up(home, bare=bare)
        try:
            yield home
        finally:
            local.down(home)


def gateway_url(cluster):
    return f"http://{cluster.get('service', 'policy-gateway')['spec']['clusterIP']}:{GATEWAY_PORT}"


class Cluster:
    def __init__(self, home, namespace, launcher=()):
        self.launcher = launcher
        """What a command must start with to reach the cluster."""
        self.home = home
        self.namespace = namespace

    @classmethod
    @contextmanager
    def in_new_namespace(cls, home):
        cluster = cls(home, f"test-{secrets.token_hex(4)}")
        cluster.kubectl("create", "namespace", cluster.namespace)
        eventually(lambda: cluster.list("serviceaccounts"))
        try:
            yield cluster
        finally:
            cluster.kubectl("delete", "namespace", cluster.namespace, "--wait=false")
            cluster.kubectl("delete", "enginefleets,deployments,pods", "--all", "--wait=false")

    def kubectl(self, *arguments, stdin=None):
        home = self.home
        where = ["--kubeconfig", home.kubeconfig, "--cache-dir", home.state / "kubectl", "-n", self.namespace]
        return self.run(home.programs / "kubectl", *where, *arguments, stdin=stdin)

    def run(self, *command, stdin=None):
        result = subprocess.run(
            [*self.launcher, *command],
            input=stdin,
            capture_output=True,
            text=True,
            check=False,
        )
        if result.returncode:
            raise RefusedError(result.stderr)
        return result.stdout

    def apply(self, *bodies):
        self.kubectl("apply", "-f", "-", stdin="\n".join(map(json.dumps, bodies)))

    def patch(self, kind, name, **spec):
        self.kubectl("patch", kind, name, "--type=merge", "-p", json.dumps({"spec": spec}))

    @cached_property
    def _reader(self):
        return Reader(self.home)

    def get(self, kind, name):
        if not self.launcher:
            return self._reader.get(self.namespace, kind, name)
        return json.loads(self.kubectl("get", kind, name, "-o", "json", "--ignore-not-found") or "null")

    def list(self, kind, *options):
        if not self.launcher and kind.isalpha() and (not options or options[::2] == ("-l",)):
            return self._reader.list(self.namespace, kind, *options[1:])
        return json.loads(self.kubectl("get", kind, "-o", "json", *options))["items"]

    def engines(self, fleet="policy"):
        """Their leaders' pods."""
        return self.engine_pods(fleet, ",enginefleet.io/node-rank=0")

    def engine_pods(self, fleet="policy", selector=""):
        pods = self.list("pods", "-l", f"enginefleet.io/fleet={fleet}{selector}")
        return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]

    def token(self, kind, fleet="policy"):
        return base64.b64decode(self.get("secret", f"{fleet}-tokens")["data"][kind]).decode()

    def events(self, reason):
        return [event["message"] for event in self.list("events") if event["reason"] == reason]

    def wait_for_engines(self, count, fleet="policy"):
        pods = eventually(lambda: len(pods := self.engines(fleet)) == count and pods)
        # By the time of its first status, its other objects exist too.
        eventually(lambda: self.get("fleet", fleet)["status"]["observedGeneration"] > 0)
        return pods

    def wait(self, kind, name, condition, reason=None, seconds=60):
        """The condition, once it is true of the present spec."""

        def holding():
            body = self.get(kind, name)
            status = body.get("status", {})
            if status.get("observedGeneration") != body["metadata"]["generation"]:
                return None
            found = next(each for each in status["conditions"] if each["type"] == condition)
            return found["status"] == "True" and reason in (None, found["reason"]) and found

        return eventually(holding, seconds, f"{kind} {name} is {condition} {reason or ''}")

    def program(self, name):
        return psutil.Process(int((self.home.state / f"{name}.pid").read_text()))

    def describe(self):
        parts = [self.kubectl("get", "enginefleet-all", "-o", "yaml"), self.kubectl("get", "pods")]
        for pod in self.list("pods"):
            name = pod["metadata"]["name"]
            try:
                parts.append(f"--- {name}\n{self.kubectl('logs', name, '--tail=40')}")
            except RefusedError as error:
                parts.append(str(error))
        logs = filter(Path.exists, map(self.home.log, ("operator", "node")))
        parts += [f"--- {log.stem}\n{log.read_text()[-3000:]}" for log in logs]
        return "\n".join(parts)


def process_of(pod):
    return psutil.Process(
        int(pod["status"]["containerStatuses"][0]["containerID"].removeprefix("process://"))
    )


def uids(pods):
    return {pod["metadata"]["uid"] for pod in pods}
