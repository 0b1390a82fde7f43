"""CustomResourceDefinitions, derived from the models."""

import json
from typing import Any

import yaml

from enginefleet.api.base import GROUP, VERSION, Column, Json, Resource
from enginefleet.api.fleet import EngineFleet
from enginefleet.api.group import WeightGroup
from enginefleet.api.rollout import ModelRollout

RESOURCES: tuple[type[Resource], ...] = (EngineFleet, ModelRollout, WeightGroup)

_READY = '.status.conditions[?(@.type=="Ready")]'
_COMMON_COLUMNS = (
    Column("Ready", "string", f"{_READY}.status"),
    Column("Reason", "string", f"{_READY}.reason"),
    Column("Age", "date", ".metadata.creationTimestamp"),
)
_WIDE_COLUMN = {"name": "Message", "type": "string", "jsonPath": f"{_READY}.message", "priority": 1}
# Deleting a CRD deletes all its objects, so Helm, Argo CD and Flux are each told never to.
_KEPT = {
    "helm.sh/resource-policy": "keep",
    "argocd.argoproj.io/sync-options": "Prune=false,Delete=false",
    "kustomize.toolkit.fluxcd.io/prune": "disabled",
}
_SCALE = {
    "specReplicasPath": ".spec.replicas",
    "statusReplicasPath": ".status.replicas",
    "labelSelectorPath": ".status.selector",
}


def definition(resource: type[Resource]) -> Json:
    kind = resource.__name__
    version: Json = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": [
            {"name": column.name, "type": column.type, "jsonPath": column.path}
            for column in resource.columns + _COMMON_COLUMNS
        ]
        + [_WIDE_COLUMN],
    }
    if resource is EngineFleet:
        version["subresources"]["scale"] = _SCALE
    else:
        version["selectableFields"] = [{"jsonPath": ".spec.fleet"}]
    version["schema"] = {"openAPIV3Schema": schema(resource)}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{resource.plural}.{GROUP}", "annotations": _KEPT},
        "spec": {
            "group": GROUP,
            "scope": "Namespaced",
            "names": {
                "kind": kind,
                "plural": resource.plural,
                "singular": kind.lower(),
                "shortNames": [resource.short_name],
                "categories": ["enginefleet-all"],
            },
            "versions": [version],
        },
    }


def manifest(resource: type[Resource]) -> str:
    # Through JSON, or objects that appear twice would become YAML anchors.
    return yaml.safe_dump(json.loads(json.dumps(definition(resource))), sort_keys=False, width=110)


def manifests() -> str:
    return "---\n".join(map(manifest, RESOURCES))


def schema(resource: type[Resource]) -> Json:
    source = resource.model_json_schema()
    root = _structural(source, source.pop("$defs"))
    root["properties"] = {
        "apiVersion": {"type": "string"},
        "kind": {"type": "string"},
        "metadata": {"type": "object"},
        "spec": root["properties"]["spec"],
        "status": root["properties"]["status"],
    }
    return root | {"required": ["spec"]}


def _structural(node: Json, definitions: dict[str, Json]) -> Json:
    """Rewrite JSON Schema in the subset that Kubernetes takes: no references, unions or nulls."""
    node = dict(node)
    if "anyOf" in node:
        (only,) = (choice for choice in node.pop("anyOf") if choice.get("type") != "null")
        node = only | node
    if "$ref" in node:
        node = definitions[node.pop("$ref").rpartition("/")[2]] | node
    node.pop("title", None)
    if "const" in node:
        node["enum"] = [node.pop("const")]
    default: Any = node.pop("default", None)
    if node["type"] == "integer":
        node["format"] = "int64"
        # Kubernetes reads bounds as floats, which cannot hold this one; the format enforces it.
        if node.get("maximum", 0) >= 2**53:
            del node["maximum"]
    if "items" in node:
        node["items"] = _structural(node["items"], definitions)
    if "additionalProperties" in node:
        node["additionalProperties"] = _structural(node["additionalProperties"], definitions)
    if "properties" in node:
        children = node.pop("properties").items()
        node["properties"] = {name: _structural(child, definitions) for name, child in children}
    if isinstance(default, dict):
        # Rules are checked against a default as it is written, so it has to hold its children's.
        node["default"] = {
            name: each["default"] for name, each in node["properties"].items() if "default" in each
        }
    elif default not in (None, []):
        node["default"] = default
    if "description" in node:
        node["description"] = " ".join(node["description"].split())
    return node
