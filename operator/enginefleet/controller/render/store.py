"""The store's pod: an agent without an engine."""

from enginefleet.api import names
from enginefleet.api.base import Json
from enginefleet.api.fleet import EngineFleet, Images
from enginefleet.controller.render.parts import (
    COMMON_ENV,
    STAGING_PATH,
    TOKENS_MOUNT,
    metadata,
    probes,
    tokens_volume,
)


def store_template(fleet: EngineFleet) -> str:
    """Nothing else replaces the store, since it may hold the only copy of the weights."""
    return fleet.spec.sync.store.fingerprint()


def store_pod(fleet: EngineFleet, images: Images) -> Json:
    stem, claim = names.Names(fleet.metadata.name).stem, fleet.spec.sync.store.claim_name
    container = {
        "name": "store",
        "image": images.gateway,
        "command": ["python3", "-m", "enginefleet_engine.agent"],
        # A folder for this very fleet, because a store removes whatever its fleet does not need.
        "env": [
            *COMMON_ENV,
            {"name": names.STAGING_ENV, "value": f"{STAGING_PATH}/{stem}-{fleet.metadata.uid}"},
        ],
        "ports": [{"name": "agent", "containerPort": names.AGENT_PORT}],
        "resources": {"requests": {"cpu": "50m", "memory": "128Mi"}},
        "volumeMounts": [TOKENS_MOUNT, {"name": "staging", "mountPath": STAGING_PATH}],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        **probes(names.AGENT_PORT, startup_seconds=1800),
    }
    volume: Json = {"persistentVolumeClaim": {"claimName": claim}} if claim else {"emptyDir": {}}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata(
            fleet,
            {names.STORE_LABEL: stem, names.AGENT_LABEL: stem},
            generateName=f"{stem}-store-",
            annotations={names.TEMPLATE_ANNOTATION: store_template(fleet)},
        ),
        "spec": {
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "containers": [container],
            "volumes": [tokens_volume(fleet, "internal"), {"name": "staging", **volume}],
        },
    }
