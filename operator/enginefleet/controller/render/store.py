"""The store's pod: an agent without an engine."""

from enginefleet.api import names
from enginefleet.api.base import Json
from enginefleet.api.fleet import EngineFleet, Images
from enginefleet.controller.render.agent import STAGING_PATH, agent_container, agent_pod
from enginefleet.controller.render.defaults import with_defaults
from enginefleet.controller.render.parts import resources_of
from enginefleet.controller.render.template import with_template


def store_template(fleet: EngineFleet) -> str:
    """Its claim and its settings. Nothing else replaces the store, which may hold the only copy."""
    store = fleet.spec.sync.store
    return f"{store.claim_name or ''}/{store.fingerprint()}"


def store_pod(fleet: EngineFleet, images: Images) -> Json:
    stem, claim = names.Names(fleet.metadata.name).stem, fleet.spec.sync.store.claim_name
    container = agent_container(
        name="store",
        image=images.gateway,
        env=[
            {"name": names.FLEET_ENV, "value": fleet.metadata.name},
            # A folder for this very fleet, because a store removes whatever its fleet does not need.
            {"name": names.STAGING_ENV, "value": f"{STAGING_PATH}/{stem}-{fleet.metadata.uid}"},
        ],
        resources=resources_of(fleet.spec.sync.store),
    )
    volume: Json = {"persistentVolumeClaim": {"claimName": claim}} if claim else {"emptyDir": {}}
    pod = agent_pod(
        fleet,
        container,
        role="store",
        labels={names.STORE_LABEL: stem},
        annotations={names.TEMPLATE_ANNOTATION: store_template(fleet)},
        volumes=[{"name": "staging", **volume}],
    )
    pod = with_template(pod, fleet.spec.sync.store.pod_template, "spec.sync.store.podTemplate")
    return with_defaults(pod, images, writes_claim=bool(claim))
