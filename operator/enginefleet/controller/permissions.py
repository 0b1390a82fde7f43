"""The least that the operator must be allowed, as RBAC rules. The chart and the check at start use them."""

from enginefleet.api.base import GROUP, Json
from enginefleet.api.crd import RESOURCES
from enginefleet.api.fleet import EngineFleet
from enginefleet.api.group import WeightGroup
from enginefleet.api.rollout import ModelRollout

_READ = "get list watch"
_KEEP = f"{_READ} create patch"


def _rule(group: str, resources: str, verbs: str, *names: str) -> Json:
    named = {"resourceNames": list(names)} if names else {}
    return {"apiGroups": [group], "resources": resources.split(), **named, "verbs": verbs.split()}


NAMESPACED: list[Json] = [
    _rule(GROUP, EngineFleet.plural, _READ),
    # It writes neither, but Kubernetes lets it grant a gateway only what it holds itself.
    _rule(GROUP, f"{ModelRollout.plural} {WeightGroup.plural}", _KEEP),
    _rule(GROUP, " ".join(f"{resource.plural}/status" for resource in RESOURCES), "update"),
    _rule("", "pods", "list watch create delete"),
    _rule("", "secrets", f"{_READ} create update"),
    _rule("", "services serviceaccounts", _KEEP),
    _rule("", "events", "create"),
    _rule("apps", "deployments", _KEEP),
    _rule("networking.k8s.io", "ingresses networkpolicies", f"{_KEEP} delete"),
    _rule("policy", "poddisruptionbudgets", f"{_KEEP} delete"),
    _rule("rbac.authorization.k8s.io", "roles rolebindings", _KEEP),
    _rule("scheduling.volcano.sh", "podgroups", "get create patch"),
]
"""In each namespace that it serves, or in the whole cluster."""

CLUSTER: list[Json] = [
    _rule(
        "apiextensions.k8s.io",
        "customresourcedefinitions",
        "get",
        *(f"{resource.plural}.{GROUP}" for resource in RESOURCES),
    )
]
"""In a ClusterRole, whichever namespaces it serves."""


def lease_rules(name: str) -> list[Json]:
    """In the Lease's namespace."""
    return [
        _rule("coordination.k8s.io", "leases", "create"),
        _rule("coordination.k8s.io", "leases", "get update", name),
    ]
