"""The manual's manifests on a real API server. Those of examples/ are in test_validation.py."""

import json
import re

import pytest
import yaml

from enginefleet.manifests.fleets import checked_fleet
from tests.support.cluster import RefusedError, gpu_fleet, resource
from tests.support.manual import PAGES, README, ROOT, blocks

HERE_DOCUMENT = re.compile(r"<<EOF\n(.*?)^EOF$", re.DOTALL | re.MULTILINE)
ROLLOUT = resource("ModelRollout", "policy", fleet="policy", version=1, source="hf://a/b")


def merged(base, more):
    if not isinstance(base, dict):
        return more
    return base | {key: merged(base.get(key), value) for key, value in more.items()}


def try_out(cluster, text, base):
    """A block is a whole manifest, or some of the spec of `base`."""
    body = yaml.safe_load(text)
    if "kind" not in body:
        body = merged(base, body)
        text = json.dumps(body)
    cluster.kubectl("create", "--dry-run=server", "--validate=strict", "-f", "-", stdin=text)
    if body["kind"] == "EngineFleet":
        checked_fleet(body)  # What the operator would refuse.
    return body["kind"]


def test_every_manifest_in_the_manual_is_accepted(cluster):
    kinds = {
        try_out(cluster, text, ROLLOUT if page.stem == "modelrollout" else gpu_fleet())
        for page in PAGES
        for text in [*blocks(page, "yaml"), *HERE_DOCUMENT.findall("".join(blocks(page, "sh")))]
    }
    assert kinds == {"EngineFleet", "ModelRollout", "WeightGroup"}
    with pytest.raises(RefusedError, match=r"unknown field .*spec\.lora\.rank"):
        try_out(cluster, "spec: {lora: {rank: 16}}", gpu_fleet())


def test_the_readmes_fleet_gets_its_engines(cluster):
    (manifest,) = blocks(README, "yaml")
    cluster.kubectl("apply", "-f", "-", stdin=manifest)
    for pod in cluster.wait_for_engines(yaml.safe_load(manifest)["spec"]["replicas"]):
        assert pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "1"


def test_the_patch_for_argo_keeps_its_other_settings(cluster):
    cluster.kubectl("create", "configmap", "argocd-cm", "--from-literal=url=theirs")
    patch = ROOT / "deploy" / "argocd" / "argocd-cm.yaml"
    patched = cluster.kubectl("patch", "configmap", "argocd-cm", "--patch-file", patch, "-o", "json")
    assert json.loads(patched)["data"] == {"url": "theirs"} | yaml.safe_load(patch.read_text())["data"]
