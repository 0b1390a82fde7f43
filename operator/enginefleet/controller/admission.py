"""Admission policies for what RBAC cannot say: nobody gains through our resources a right that they lack."""

from collections.abc import Mapping

from enginefleet.api.base import GROUP, Json
from enginefleet.api.fleet import EngineFleet
from enginefleet.api.group import WeightGroup
from enginefleet.api.rollout import ModelRollout

_API = "admissionregistration.k8s.io/v1"
_GATEWAY = "object.spec.gateway"


def _may(verb: str, group: str, plural: str, name: str | None = None) -> str:
    resource = f"authorizer.group('{group}').resource('{plural}').namespace(request.namespace)"
    return resource + (f".name({name})" if name else "") + f".check('{verb}').allowed()"


def _kept(path: str) -> str:
    return f"(oldObject != null && object.{path} == oldObject.{path})"


_FLEET_RULES = {
    "spec.gateway.ingress needs the right to create Ingresses": (
        f"!has({_GATEWAY}.ingress)",
        _kept("spec.gateway.?ingress"),
        _may("create", "networking.k8s.io", "ingresses"),
    ),
    "spec.gateway.service needs the right to create Services": (
        f"({_GATEWAY}.service.type == 'ClusterIP' && !has({_GATEWAY}.service.annotations))",
        _kept("spec.gateway.service"),
        _may("create", "", "services"),
    ),
    "a fleet needs the right to list pods, which its gateway gets": (_kept("spec"), _may("list", "", "pods")),
    "a fleet needs the right to create NetworkPolicies, as it opens its engines' ports": (
        "oldObject != null",
        _may("create", "networking.k8s.io", "networkpolicies"),
    ),
}
_DEPENDENT_RULES = {
    # A gateway may get only its own.
    "spec.fleet needs the right to get that EngineFleet": (
        _kept("spec"),
        _may("get", GROUP, EngineFleet.plural, "object.spec.fleet"),
    ),
    "another spec.fleet needs the right to get the former EngineFleet too": (
        "oldObject == null",
        _kept("spec.fleet"),
        _may("get", GROUP, EngineFleet.plural, "oldObject.spec.fleet"),
    ),
}


def policies(prefix: str) -> list[Json]:
    """ValidatingAdmissionPolicies and their bindings."""
    return [
        *_policy(f"{prefix}.fleets.{GROUP}", [EngineFleet.plural], _FLEET_RULES),
        *_policy(f"{prefix}.dependents.{GROUP}", [ModelRollout.plural, WeightGroup.plural], _DEPENDENT_RULES),
    ]


def _policy(name: str, plurals: list[str], rules: Mapping[str, tuple[str, ...]]) -> list[Json]:
    """Each rule is a message, and conditions of which one must hold."""
    matched = {
        "apiGroups": [GROUP],
        "apiVersions": ["*"],
        "operations": ["CREATE", "UPDATE"],
        "resources": plurals,
    }
    checks = [
        {"expression": " || ".join(rule), "message": text, "reason": "Forbidden"}
        for text, rule in rules.items()
    ]
    specs = {
        "ValidatingAdmissionPolicy": {
            "matchConstraints": {"resourceRules": [matched]},
            "validations": checks,
        },
        "ValidatingAdmissionPolicyBinding": {"policyName": name, "validationActions": ["Deny"]},
    }
    return [
        {"apiVersion": _API, "kind": kind, "metadata": {"name": name}, "spec": spec}
        for kind, spec in specs.items()
    ]
