"""Keeping a fleet's tokens, gateway and Services in place."""

import asyncio
import base64
import secrets
from dataclasses import dataclass
from typing import get_args

from enginefleet.api.base import Json
from enginefleet.api.errors import Failure, SpecClashError
from enginefleet.api.fleet import EngineFleet, Images
from enginefleet.api.names import Names, Token
from enginefleet.controller.render.engine import engine_pods
from enginefleet.controller.render.gateway import gateway_objects, token_secret
from enginefleet.controller.render.store import store_pod
from enginefleet.kube.client import SECRETS, Kind, Kube, KubeError


@dataclass(frozen=True)
class Children:
    token: str = ""
    """The internal one."""
    gateway_ready: bool = False
    refusal: Failure | None = None
    pods_may_change: bool = True
    """Trouble around the gateway must not keep lost engines from being replaced."""


class _RefusedError(Exception):
    """With a reason and a message."""


async def ensure_children(kube: Kube, fleet: EngineFleet, images: Images, token: str) -> Children:
    """Writes only what is missing or has drifted. `token` is the one known so far."""
    pods_may_change = False
    try:
        secret = await kube.get(SECRETS.path(fleet.metadata.namespace, Names(fleet.metadata.name).tokens))
        known = (secret or {}).get("data", {})
        tokens = {kind: known.get(kind) or _new_token() for kind in get_args(Token)}
        if secret is None:
            await kube.create(token_secret(fleet, tokens))
        else:
            await _ensure(kube, fleet, token_secret(fleet, tokens), secret)
        token = base64.b64decode(tokens["internal"]).decode().strip()
        store_pod(fleet, images)  # Rendering finds the clashes, before any pod is given up for a new one.
        engine_pods(fleet, images, 0, "trial")
        pods_may_change = True

        wanted = gateway_objects(fleet, images)
        await _check_key(kube, fleet)
        await _drop_unwanted(kube, fleet, wanted)
        paths = (
            Kind.of_object(each).path(fleet.metadata.namespace, each["metadata"]["name"]) for each in wanted
        )
        found = await asyncio.gather(*map(kube.get, paths))
        for each, actual in zip(wanted, found, strict=True):
            await _ensure(kube, fleet, each, actual)
        return Children(token, any(map(_is_available, wanted, found)))
    except _RefusedError as error:
        failure = Failure(reason=error.args[0], message=error.args[1])
    except SpecClashError as error:
        failure = error.to_failure()
    except KubeError as error:
        failure = refusal(error)
    return Children(token, refusal=failure, pods_may_change=pods_may_change)


def _is_available(wanted: Json, actual: Json | None) -> bool:
    """Whether this is the gateway's Deployment, and all its pods are of the present spec."""
    if actual is None or wanted["kind"] != "Deployment" or not contains(actual, wanted):
        return False
    status = actual.get("status", {})
    current = status.get("observedGeneration") == actual["metadata"]["generation"]
    enough = status.get("availableReplicas", 0) >= wanted["spec"]["replicas"]
    return bool(current and enough and status.get("updatedReplicas") == status["replicas"])


def refusal(error: KubeError) -> Failure:
    """A quota, a policy, a broken webhook or RBAC said no. That must show, and must not stop the pass."""
    if error.status in (0, 404, 409):
        raise error
    return Failure(reason="CreateRefused", message=str(error))


async def _check_key(kube: Kube, fleet: EngineFleet) -> None:
    """The gateway's pod would wait for it with no word in any status."""
    if (external := fleet.spec.engine.external) and (key := external.key_secret):
        secret = await kube.get(SECRETS.path(fleet.metadata.namespace, key.name))
        if key.key not in (secret or {}).get("data", {}):
            lack = f"Secret {key.name} has no key {key.key}" if secret else f"There is no Secret {key.name}"
            raise _RefusedError("SecretMissing", f"{lack}; see spec.engine.external.keySecret")


async def _drop_unwanted(kube: Kube, fleet: EngineFleet, wanted: list[Json]) -> None:
    name, kept = (
        Names(fleet.metadata.name).gateway,
        {(Kind.of_object(e), e["metadata"]["name"]) for e in wanted},
    )
    for kind in (Kind("networking.k8s.io/v1", "ingresses"), Kind("policy/v1", "poddisruptionbudgets")):
        path = kind.path(fleet.metadata.namespace, name)
        if (kind, name) not in kept and (found := await kube.get(path)) and fleet.owns(found):
            await kube.delete(path, found["metadata"]["uid"])


async def _ensure(kube: Kube, fleet: EngineFleet, wanted: Json, actual: Json | None) -> None:
    if actual and not fleet.owns(actual):
        raise _RefusedError(
            "NameTaken",
            f"{wanted['kind']} {wanted['metadata']['name']} exists and is not this fleet's; "
            "delete it or rename the fleet",
        )
    if not contains(actual, wanted):
        await kube.apply(wanted)


def contains(actual: object, wanted: object) -> bool:
    """Whether `actual` has all that is wanted. Defaults and other people's additions are no drift."""
    if actual is None:
        return not wanted  # The API server leaves empty values out.
    if isinstance(wanted, dict):
        keys = wanted.keys() - {"requests", "limits", "sizeLimit"}  # It spells quantities in its own way.
        return isinstance(actual, dict) and all(contains(actual.get(key), wanted[key]) for key in keys)
    if isinstance(wanted, list):
        return isinstance(actual, list) and all(any(contains(a, w) for a in actual) for w in wanted)
    return actual == wanted


def _new_token() -> str:
    return base64.b64encode(secrets.token_urlsafe(32).encode()).decode()
