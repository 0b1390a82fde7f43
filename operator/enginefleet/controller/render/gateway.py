"""The objects around the engines: the gateway and its permissions, Services, tokens and a budget."""

import msgspec
import xxhash

from enginefleet.api import names
from enginefleet.api.agent import DRAIN_SECONDS, ExternalConfig
from enginefleet.api.base import GROUP, Json
from enginefleet.api.engine import External
from enginefleet.api.fleet import EngineFleet, Images
from enginefleet.api.gateway import Ingress
from enginefleet.api.group import WeightGroup
from enginefleet.api.rollout import ModelRollout
from enginefleet.controller.render.defaults import with_defaults
from enginefleet.controller.render.network import network_policy
from enginefleet.controller.render.parts import (
    COMMON_ENV,
    TOKENS_MOUNT,
    literal,
    metadata,
    probes,
    resources_of,
    tokens_volume,
)
from enginefleet.controller.render.template import with_template

_RBAC = "rbac.authorization.k8s.io"
_PARTING_SECONDS = 5
_TLS_PATH = "/var/run/enginefleet/tls"
_KEY_PATH = "/var/run/enginefleet/external"


def token_secret(fleet: EngineFleet, tokens: dict[str, str]) -> Json:
    """`tokens` are in base64, as a Secret stores them."""
    meta = metadata(fleet, {}, name=names.Names(fleet.metadata.name).tokens)
    return {"apiVersion": "v1", "kind": "Secret", "metadata": meta, "data": tokens}


def gateway_objects(fleet: EngineFleet, images: Images) -> list[Json]:
    own = names.Names(fleet.metadata.name)
    name, selector = own.gateway, {names.GATEWAY_LABEL: own.stem}
    settings = fleet.spec.gateway
    scraping = {names.TLS_LABEL: "true"} if settings.tls_secret else {}
    template = with_template(
        {"metadata": {"labels": selector | scraping}, "spec": _pod(fleet, images)},
        settings.pod_template,
        "spec.gateway.podTemplate",
    )
    template = with_defaults(template, images)
    spread = {"labelSelector": {"matchLabels": selector}, "topologyKey": "kubernetes.io/hostname"}
    template["spec"].setdefault(
        "topologySpreadConstraints",
        [
            spread
            | {"maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway", "matchLabelKeys": ["pod-template-hash"]}
        ],
    )
    several = settings.replicas > 1
    budget = {
        "selector": {"matchLabels": selector},
        "maxUnavailable": 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    gateway = {
        "type": settings.service.type,
        "selector": selector,
        "sessionAffinity": "ClientIP" if several else "None",
        "ports": [
            {
                "name": "http",
                "port": names.GATEWAY_PORT,
                "appProtocol": "https" if settings.tls_secret else "http",
            }
        ],
    }
    return [
        _object(fleet, "v1", "ServiceAccount", name),
        _object(fleet, f"{_RBAC}/v1", "Role", name, rules=_rules(fleet)),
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
            spec={"replicas": settings.replicas, "selector": {"matchLabels": selector}, "template": template},
        ),
        _object(fleet, "v1", "Service", name, settings.service.annotations, spec=gateway),
        *([_object(fleet, "policy/v1", "PodDisruptionBudget", name, spec=budget)] if several else []),
        *([_ingress(fleet, settings.ingress)] if settings.ingress else []),
        *([] if fleet.spec.engine.type == "external" else _around_engines(fleet)),
    ]


def _around_engines(fleet: EngineFleet) -> list[Json]:
    own, spec = names.Names(fleet.metadata.name), fleet.spec
    leaders = {
        "clusterIP": "None",
        "selector": {names.FLEET_LABEL: own.stem, names.NODE_RANK_LABEL: "0"},
        "ports": [{"name": "agent", "port": names.AGENT_PORT}],
    }
    budget = {
        "selector": {"matchLabels": {names.FLEET_LABEL: own.stem}},
        # Counted in pods, since evicting any one of them takes a whole engine away.
        "minAvailable": max(spec.replicas * spec.shape.pods - spec.lifecycle.max_unavailable, 0),
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return [
        _object(fleet, "v1", "Service", own.engines, spec=leaders),
        _object(fleet, "policy/v1", "PodDisruptionBudget", own.engines, spec=budget),
    ]


def engine_fence(fleet: EngineFleet) -> Json:
    own = names.Names(fleet.metadata.name)
    return _object(fleet, "networking.k8s.io/v1", "NetworkPolicy", own.engines, spec=network_policy(own.stem))


def _ingress(fleet: EngineFleet, ingress: Ingress) -> Json:
    name = names.Names(fleet.metadata.name).gateway
    path = {
        "path": "/",
        "pathType": "Prefix",
        "backend": {"service": {"name": name, "port": {"name": "http"}}},
    }
    spec: Json = {"rules": [{"host": ingress.host, "http": {"paths": [path]}}]}
    if ingress.class_name:
        spec["ingressClassName"] = ingress.class_name
    if ingress.tls_secret:
        spec["tls"] = [{"hosts": [ingress.host], "secretName": ingress.tls_secret}]
    return _object(fleet, "networking.k8s.io/v1", "Ingress", name, ingress.annotations, spec=spec)


def _object(
    fleet: EngineFleet,
    api_version: str,
    kind: str,
    name: str,
    notes: dict[str, str] | None = None,
    **fields: object,
) -> Json:
    # Comparing with the live object finds what is missing from it. This finds what the user has taken out.
    notes = notes or {}
    notes = notes | {
        names.TEMPLATE_ANNOTATION: xxhash.xxh3_64_hexdigest(msgspec.json.encode([notes, fields]))
    }
    return {
        "apiVersion": api_version,
        "kind": kind,
        "metadata": metadata(fleet, {}, name=name, annotations=notes),
        **fields,
    }


def _rules(fleet: EngineFleet) -> list[Json]:
    def rule(plural: str, subjects: tuple[str, ...], *verbs: str) -> Json:
        return {
            "apiGroups": [GROUP],
            "resources": [plural],
            "resourceNames": list(subjects),
            "verbs": list(verbs),
        }

    own = (fleet.metadata.name,)
    others = {ModelRollout.plural: fleet.status.rollouts, WeightGroup.plural: fleet.status.groups}
    return [
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]},
        rule(EngineFleet.plural, own, "get", "list", "watch"),
        # With a name, `create` allows server-side apply and no POST.
        *(rule(plural, own, "get", "create", "patch") for plural in others),
        *(rule(plural, subjects, "get") for plural, subjects in others.items() if subjects),
    ]


def _pod(fleet: EngineFleet, images: Images) -> Json:
    container: Json = {
        "name": "gateway",
        "image": images.gateway,
        "command": ["python3", "-m", "enginefleet.gateway"],
        "env": [
            *COMMON_ENV,
            {"name": names.FLEET_ENV, "value": fleet.metadata.name},
            {"name": names.NAMESPACE_ENV, "value": fleet.metadata.namespace},
        ],
        "ports": [{"name": "http", "containerPort": names.GATEWAY_PORT}],
        "resources": resources_of(fleet.spec.gateway),
        "volumeMounts": [TOKENS_MOUNT],
        # Every node must have stopped sending it connections before it stops taking them.
        "lifecycle": {"preStop": {"sleep": {"seconds": _PARTING_SECONDS}}},
        **probes(names.GATEWAY_PORT, startup_seconds=120, tls=bool(fleet.spec.gateway.tls_secret)),
    }
    volumes = [tokens_volume(fleet, "inference", "admin", "internal")]
    if certificate := fleet.spec.gateway.tls_secret:
        container["env"].append(literal(names.TLS_ENV, _TLS_PATH))
        container["volumeMounts"].append({"name": "tls", "mountPath": _TLS_PATH, "readOnly": True})
        volumes.append({"name": "tls", "secret": {"secretName": certificate}})
    if fleet.spec.engine.type == "external":
        external = fleet.spec.engine.external or External()
        config = ExternalConfig(url=fleet.spec.model.source, model=external.model or fleet.metadata.name)
        container["env"].append(literal(names.EXTERNAL_ENV, config.model_dump_json()))
        if key := external.key_secret:
            container["env"].append(literal(names.EXTERNAL_KEY_ENV, f"{_KEY_PATH}/key"))
            container["volumeMounts"].append({"name": "external", "mountPath": _KEY_PATH, "readOnly": True})
            secret = {"secretName": key.name, "items": [{"key": key.key, "path": "key"}]}
            volumes.append({"name": "external", "secret": secret})
    return {
        "serviceAccountName": names.Names(fleet.metadata.name).gateway,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": DRAIN_SECONDS + 15,
        "containers": [container],
        "volumes": volumes,
    }
