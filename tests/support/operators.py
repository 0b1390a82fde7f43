"""Operators of a test's own, on a cluster that has none, with no more rights than `permissions` lists."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

from enginefleet.api import crd
from enginefleet.controller import permissions
from enginefleet.local.credentials import Credentials
from enginefleet.transport.ports import free_port
from tests.support.stock import http

RBAC = "rbac.authorization.k8s.io"


def grant(cluster, name, rules, subject, kind="Role"):
    cluster.apply(
        {"apiVersion": f"{RBAC}/v1", "kind": kind, "metadata": {"name": name}, "rules": rules},
        {
            "apiVersion": f"{RBAC}/v1",
            "kind": f"{kind}Binding",
            "metadata": {"name": name},
            "roleRef": {"apiGroup": RBAC, "kind": kind, "name": name},
            "subjects": [{"kind": "User", "name": subject}],
        },
    )


def install(cluster, *definitions):
    bodies = "\n".join(map(json.dumps, definitions or map(crd.definition, crd.RESOURCES)))
    cluster.kubectl("apply", "--server-side", "-f", "-", stdin=bodies)


class Operator:
    def __init__(self, arguments, kubeconfig, folder):
        self._port = free_port("127.0.0.1")
        self._log = folder / f"{self._port}.log"
        command = [sys.executable, "-m", "enginefleet.cli", "operator", f"--listen=127.0.0.1:{self._port}"]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, *arguments],
                env=os.environ | {"KUBECONFIG": str(kubeconfig)},
                stdout=log,
                stderr=log,
            )

    def probe(self, name):
        with suppress(OSError):
            return http("GET", f"http://127.0.0.1:{self._port}/{name}")[0]

    def said(self, words=""):
        return [line for line in self._log.read_text().splitlines() if words in line]

    def stop(self):
        self.process.terminate()
        assert self.process.wait(60) == 0


class Operators:
    def __init__(self, cluster, folder, stack):
        self.cluster, self._folder, self._stack = cluster, folder, stack
        self.user = f"system:serviceaccount:{cluster.namespace}:default"
        self.kubeconfig = folder / "kubeconfig"
        server = json.loads(cluster.home.kubeconfig.read_text())["clusters"][0]["cluster"]["server"]
        token = cluster.kubectl("create", "token", "default").strip()
        Credentials(cluster.home.state, server).write_kubeconfig(self.kubeconfig, token=token)

    @classmethod
    @contextmanager
    def of(cls, cluster, folder):
        with ExitStack() as stack:
            yield cls(cluster, folder, stack)

    def allow(self, namespaced=permissions.NAMESPACED):
        grant(self.cluster, self.cluster.namespace, permissions.CLUSTER, self.user, "ClusterRole")
        grant(self.cluster, "operator", namespaced + permissions.lease_rules("leader"), self.user)

    def start(self, *arguments):
        operator = Operator(
            [f"--namespace={self.cluster.namespace}", *arguments], self.kubeconfig, self._folder
        )
        self._stack.callback(lambda: print(*operator.said()[-30:], sep="\n"))
        self._stack.callback(operator.process.wait)
        self._stack.callback(operator.process.kill)
        return operator
