"""The objects around the engines: the gateway with its permissions, the Services and the tokens."""

from enginefleet.api import names
from enginefleet.api.agent import DRAIN_SECONDS
from enginefleet.api.base import GROUP, Json
from enginefleet.api.fleet import EngineFleet, Images
from enginefleet.api.group import WeightGroup
from enginefleet.api.rollout import ModelRollout
from enginefleet.controller.render.parts import COMMON_ENV, TOKENS_MOUNT, metadata, probes, tokens_volume

_RBAC = "rbac.authorization.k8s.io"


def token_secret(fleet: EngineFleet, tokens: dict[str, str]) -> Json:
    """`tokens` are in base64, as a Secret stores them."""
    return _object(fleet, "v1", "Secret", names.Names(fleet.metadata.name).tokens, data=tokens)


def gateway_objects(fleet: EngineFleet, images: Images) -> list[Json]:
    own = names.Names(fleet.metadata.name)
    name, selector = own.gateway, {names.GATEWAY_LABEL: own.stem}
    template = {"metadata": {"labels": selector}, "spec": _pod(fleet, images)}
    gateway = {"selector": selector, "ports": [{"name": "http", "port": names.GATEWAY_PORT}]}
    engines = {
        "clusterIP": "None",
        "selector": {names.FLEET_LABEL: own.stem},
        "ports": [{"name": "agent", "port": names.AGENT_PORT}],
    }
    return [
        _object(fleet, "v1", "ServiceAccount", name),
        _object(fleet, f"{_RBAC}/v1", "Role", name, rules=_rules(fleet.metadata.name)),
        _object(
            fleet,
            f"{_RBAC}/v1",
            "RoleBinding",
            name,
            roleRef={"apiGroup": _RBAC, "kind": "Role", "name": name},
            subjects=[{"kind": "ServiceAccount", "name": name, "namespace": fleet.metadata.namespace}],
        ),
        _object(
            fleet,
            "apps/v1",
            "Deployment",
            name,
            spec={"selector": {"matchLabels": selector}, "template": template},
        ),
        _object(fleet, "v1", "Service", name, spec=gateway),
        _object(fleet, "v1", "Service", own.engines, spec=engines),
    ]


def _object(fleet: EngineFleet, api_version: str, kind: str, name: str, **fields: object) -> Json:
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata(fleet, {}, name=name), **fields}


def _rules(fleet: str) -> list[Json]:
    published = [ModelRollout.plural, WeightGroup.plural]
    return [
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]},
        {
            "apiGroups": [GROUP],
            "resources": [EngineFleet.plural],
            "resourceNames": [fleet],
            "verbs": ["get", "list", "watch"],
        },
        # Kubernetes cannot limit these two verbs by name.
        {"apiGroups": [GROUP], "resources": published, "verbs": ["list", "create"]},
        {"apiGroups": [GROUP], "resources": published, "resourceNames": [fleet], "verbs": ["patch"]},
    ]


def _pod(fleet: EngineFleet, images: Images) -> Json:
    container = {
        "name": "gateway",
        "image": images.gateway,
        "command": ["python3", "-m", "enginefleet.gateway"],
        "env": [
            *COMMON_ENV,
            {"name": names.FLEET_ENV, "value": fleet.metadata.name},
            {"name": names.NAMESPACE_ENV, "value": fleet.metadata.namespace},
        ],
        "ports": [{"name": "http", "containerPort": names.GATEWAY_PORT}],
        "resources": {"requests": {"cpu": "50m", "memory": "128Mi"}},
        "volumeMounts": [TOKENS_MOUNT],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        **probes(names.GATEWAY_PORT, startup_seconds=120),
    }
    return {
        "serviceAccountName": names.Names(fleet.metadata.name).gateway,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": DRAIN_SECONDS + 15,
        "containers": [container],
        "volumes": [tokens_volume(fleet, "inference", "admin", "internal")],
    }
