"""Keeping a fleet's tokens, gateway and Services in place."""

import asyncio
import base64
import secrets
from dataclasses import dataclass
from typing import get_args

from enginefleet.api.base import Json
from enginefleet.api.errors import Failure
from enginefleet.api.fleet import EngineFleet, Images
from enginefleet.api.names import Names, Token
from enginefleet.controller.render.gateway import gateway_objects, token_secret
from enginefleet.kube.client import SECRETS, Kind, Kube, KubeError


@dataclass(frozen=True)
class Children:
    token: str = ""
    """The internal one."""
    gateway_ready: bool = False
    refusal: Failure | None = None


class _NameTakenError(Exception):
    pass


async def ensure_children(kube: Kube, fleet: EngineFleet, images: Images, token: str) -> Children:
    """Writes only what is missing or has drifted. `token` is the one known so far."""
    try:
        secret = await kube.get(SECRETS.path(fleet.metadata.namespace, Names(fleet.metadata.name).tokens))
        known = (secret or {}).get("data", {})
        tokens = {kind: known.get(kind) or _new_token() for kind in get_args(Token)}
        await _ensure(kube, fleet, token_secret(fleet, tokens), secret)
        token = base64.b64decode(tokens["internal"]).decode().strip()

        wanted = gateway_objects(fleet, images)
        paths = (
            Kind.of_object(each).path(fleet.metadata.namespace, each["metadata"]["name"]) for each in wanted
        )
        found = await asyncio.gather(*map(kube.get, paths))
        for each, actual in zip(wanted, found, strict=True):
            await _ensure(kube, fleet, each, actual)
    except _NameTakenError as error:
        return Children(token, refusal=Failure(reason="NameTaken", message=str(error)))
    except KubeError as error:
        return Children(token, refusal=refusal(error))
    return Children(token, any(each and each.get("status", {}).get("availableReplicas") for each in found))


def refusal(error: KubeError) -> Failure:
    """A quota, a policy, a broken webhook or RBAC said no. That must show, and must not stop the pass."""
    if error.status in (0, 404, 409):
        raise error
    return Failure(reason="CreateRefused", message=str(error))


async def _ensure(kube: Kube, fleet: EngineFleet, wanted: Json, actual: Json | None) -> None:
    if actual and not fleet.owns(actual):
        raise _NameTakenError(
            f"{wanted['kind']} {wanted['metadata']['name']} exists and is not this fleet's; "
            "delete it or rename the fleet"
        )
    if not _contains(actual, wanted):
        await kube.apply(wanted)


def _contains(actual: object, wanted: object) -> bool:
    """Whether `actual` has all that is wanted. Defaults and other people's additions are no drift."""
    if isinstance(wanted, dict):
        return isinstance(actual, dict) and all(_contains(actual.get(key), wanted[key]) for key in wanted)
    if isinstance(wanted, list):
        return isinstance(actual, list) and all(any(_contains(a, w) for a in actual) for w in wanted)
    return actual == wanted


def _new_token() -> str:
    return base64.b64encode(secrets.token_urlsafe(32).encode()).decode()
