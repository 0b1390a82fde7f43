"""Real Helm, with our chart."""

import asyncio
from functools import cache
from pathlib import Path

from enginefleet.local.downloads import install_helm
from enginefleet.local.home import Home

ROOT = Path(__file__).parents[2]
CHART = ROOT / "charts" / "enginefleet"


@cache
def helm_program():
    return asyncio.run(install_helm(Home.default()))


def helm(cluster, *arguments, values=()):
    """For a release in the cluster's namespace."""
    where = "--kubeconfig", cluster.home.kubeconfig, "--namespace", cluster.namespace
    return cluster.run(helm_program(), *where, *arguments, *(f"--set={value}" for value in values))


def restricted_namespace(cluster):
    cluster.kubectl("create", "namespace", cluster.namespace)
    cluster.kubectl("label", "namespace", cluster.namespace, "pod-security.kubernetes.io/enforce=restricted")
    return cluster
