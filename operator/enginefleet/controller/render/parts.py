"""What the objects of a fleet have in common."""

from enginefleet.api import names
from enginefleet.api.base import Json
from enginefleet.api.fleet import EngineFleet
from enginefleet.api.placement import Placed

_TOKENS_PATH = "/var/run/enginefleet/tokens"

TOKENS_MOUNT = {"name": "tokens", "mountPath": _TOKENS_PATH, "readOnly": True}
COMMON_ENV = (
    {"name": names.POD_IP_ENV, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
    {"name": names.TOKENS_ENV, "value": _TOKENS_PATH},
)


def literal(name: str, value: str) -> Json:
    """A variable that keeps its value, in which the kubelet would otherwise replace `$(NAME)`."""
    return {"name": name, "value": value.replace("$", "$$")}


def resources_of(pod: Placed) -> Json:
    return {"requests": {"cpu": "50m", "memory": "128Mi"}} if pod.resources is None else pod.resources


def metadata(fleet: EngineFleet, labels: dict[str, str], **fields: object) -> Json:
    return {
        "namespace": fleet.metadata.namespace,
        "labels": names.MANAGED_BY | labels,
        "ownerReferences": [fleet.as_owner().to_json()],
        **fields,
    }


def tokens_volume(fleet: EngineFleet, *kinds: names.Token) -> Json:
    items = [{"key": names.accepted_key(kind), "path": kind} for kind in kinds]
    return {
        "name": "tokens",
        "secret": {"secretName": names.Names(fleet.metadata.name).tokens, "items": items},
    }


def probes(port: int, *, startup_seconds: int, tls: bool = False) -> Json:
    """Liveness asks only whether our own process answers, so no slow load or update can trip it."""

    def probe(path: str, period: int, failures: int) -> Json:
        return {
            "httpGet": {"path": path, "port": port} | ({"scheme": "HTTPS"} if tls else {}),
            "periodSeconds": period,
            "timeoutSeconds": 5,
            "failureThreshold": failures,
        }

    return {
        "startupProbe": probe("/livez", 1, startup_seconds),
        "livenessProbe": probe("/livez", 10, 6),
        "readinessProbe": probe("/readyz", 1, 3),
    }
