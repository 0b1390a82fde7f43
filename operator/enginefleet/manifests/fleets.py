"""The fleets among a file's objects, refused wherever the API server or the operator would refuse them."""

from collections.abc import Sequence

from pydantic import ValidationError

from enginefleet.api.base import API_VERSION, GROUP, Json, describe
from enginefleet.api.crd import RESOURCES
from enginefleet.api.errors import SpecClashError
from enginefleet.api.fleet import EngineFleet
from enginefleet.controller.render.engine import choose_images, engine_pods
from enginefleet.controller.render.gateway import gateway_objects
from enginefleet.controller.render.images import ImageSource
from enginefleet.controller.render.store import store_pod
from enginefleet.manifests.errors import ManifestError
from enginefleet.manifests.schema import problems

_SHOWN = 3


def fleets_in(objects: Sequence[Json]) -> list[EngineFleet]:
    kinds = [resource.__name__ for resource in RESOURCES]
    for each in objects:
        if str(each.get("apiVersion")).startswith(f"{GROUP}/") and each["kind"] not in kinds:
            raise ManifestError(f"{GROUP} has no kind {each['kind']}, only {', '.join(kinds)}")
    fleets = [checked_fleet(each) for each in objects if each["kind"] == EngineFleet.__name__]
    if not fleets:
        raise ManifestError("the file has no EngineFleet")
    return fleets


def checked_fleet(body: Json) -> EngineFleet:
    metadata = body.get("metadata")
    name = metadata.get("name") if isinstance(metadata, dict) else None
    try:
        fleet = _admitted(body)
        _render(fleet)
    except (ManifestError, SpecClashError) as error:
        raise ManifestError(f"fleet {str(name or 'without a name')[:253]}: {error}") from None
    return fleet


def _admitted(body: Json) -> EngineFleet:
    if body.get("apiVersion") != API_VERSION:
        raise ManifestError(f"apiVersion: must be {API_VERSION}")
    if found := problems(EngineFleet, body):
        more = [f"and {len(found) - _SHOWN} more"] if len(found) > _SHOWN else []
        raise ManifestError("; ".join(found[:_SHOWN] + more))
    metadata = {key: value for key in ("name", "namespace") if (value := body["metadata"].get(key))}
    try:
        return EngineFleet.model_validate({"metadata": metadata, "spec": body["spec"]})
    except ValidationError as error:
        raise ManifestError(describe(error)) from None


def _render(fleet: EngineFleet) -> None:
    """Rendering is how the operator finds clashes."""
    images = choose_images(fleet, ImageSource())
    gateway_objects(fleet, images)
    store_pod(fleet, images)
    next(engine_pods(fleet, images, 0, "trial"))
