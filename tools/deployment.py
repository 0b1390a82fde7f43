"""What the chart and deploy/ take from the code, and deploy/ from the chart."""

import asyncio
import json
import subprocess
import textwrap

import yaml

from enginefleet.api import crd
from enginefleet.api.base import GROUP
from enginefleet.api.fleet import EngineFleet
from enginefleet.controller import admission, permissions
from enginefleet.local.downloads import install_helm
from enginefleet.local.home import Home


def files(root):
    """Each file with its content. What comes from the chart is last, as it needs the others written."""
    chart, deploy = root / "charts" / "enginefleet", root / "deploy"
    yield chart / "generated" / "crds.yaml", crd.manifests()
    yield chart / "generated" / "rules.yaml", _yaml(_rules())
    yield chart / "generated" / "policies.yaml", "---\n".join(map(_yaml, admission.policies("RELEASE")))
    script = (deploy / "argocd" / "health.lua").read_text()
    checks = (
        f"  resource.customizations.health.{GROUP}_{resource.__name__}: |\n{textwrap.indent(script, '    ')}"
        for resource in crd.RESOURCES
    )
    head = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "argocd-cm"}}
    yield deploy / "argocd" / "argocd-cm.yaml", f"{_yaml(head)}data:\n{''.join(checks)}"
    helm = asyncio.run(install_helm(Home.default()))
    options = "--namespace=enginefleet", "--set=crds.install=false", "--skip-tests"
    rendered = subprocess.check_output([helm, "template", "enginefleet", chart, *options])
    yield (
        deploy / "operator" / "operator.yaml",
        "---\n".join(map(_yaml, filter(None, yaml.safe_load_all(rendered)))),
    )


def _rules():
    def over(resources, verbs):
        return {"apiGroups": [GROUP], "resources": resources, "verbs": verbs.split()}

    kinds, scale = [resource.plural for resource in crd.RESOURCES], f"{EngineFleet.plural}/scale"
    return {
        "cluster": permissions.CLUSTER,
        "namespaced": permissions.NAMESPACED,
        "lease": permissions.lease_rules("LEASE"),
        "view": [over([*kinds, scale], "get list watch")],
        "edit": [over(kinds, "create update patch delete deletecollection"), over([scale], "update patch")],
    }


def _yaml(value):
    return yaml.safe_dump(json.loads(json.dumps(value)), sort_keys=False, width=110, default_flow_style=None)
