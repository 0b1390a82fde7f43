"""Keeping a fleet's tokens, gateway and Services in place."""

import asyncio
from dataclasses import dataclass

from enginefleet.api.base import Json
from enginefleet.api.errors import Failure, SpecClashError
from enginefleet.api.fleet import EngineFleet, Images
from enginefleet.api.names import Names
from enginefleet.controller.render.engine import engine_pods
from enginefleet.controller.render.gateway import engine_fence, gateway_objects
from enginefleet.controller.render.store import store_pod
from enginefleet.controller.tokens import Tokens, keep_tokens
from enginefleet.kube.client import SECRETS, Kind, Kube, KubeError

_LONG_LIST = 64


@dataclass(frozen=True)
class Children:
    tokens: Tokens = Tokens()  # noqa: RUF009 (immutable)
    gateway_ready: bool = False
    refusal: Failure | None = None
    pods_may_change: bool = True
    """Trouble around the gateway must not keep lost engines from being replaced."""
    lacks_fence: bool = False
    """A new fleet's pods come first."""


class _RefusedError(Exception):
    """With a Failure."""


async def ensure_basis(kube: Kube, fleet: EngineFleet, images: Images, tokens: Tokens) -> Children:
    """What has to be there before a pod is made or replaced. `tokens` are those known so far."""
    if fleet.is_new:
        try:  # A new fleet has nothing yet, as a rule, and no write goes over what exists.
            if not (children := await _ensure_basis(kube, fleet, images, tokens, looks=False)).refusal:
                return children
        except KubeError as error:
            if error.status != 409:
                raise
    return await _ensure_basis(kube, fleet, images, tokens, looks=True)


async def _ensure_basis(
    kube: Kube, fleet: EngineFleet, images: Images, tokens: Tokens, *, looks: bool
) -> Children:
    namespace, tls = fleet.metadata.namespace, fleet.spec.gateway.tls_secret
    try:
        secret = await kube.get(SECRETS.path(namespace, Names(fleet.metadata.name).tokens)) if looks else None
        certificate = await kube.get(SECRETS.path(namespace, tls)) if tls else None
        _check_owned(fleet, secret)
        tokens = await keep_tokens(kube, fleet, secret, certificate, tokens)
        store_pod(fleet, images)  # Rendering finds the clashes, before any pod is given up for a new one.
        next(engine_pods(fleet, images, 0, "trial"))
    except (_RefusedError, SpecClashError, KubeError) as error:
        return Children(tokens, refusal=_failure(error), pods_may_change=False)
    return await ensure_fence(kube, fleet, tokens) if looks else Children(tokens, lacks_fence=True)


async def ensure_fence(kube: Kube, fleet: EngineFleet, tokens: Tokens) -> Children:
    """The NetworkPolicy. It has to be there before any engine starts, since ranks ask for no token."""
    try:
        if fleet.spec.engine.type != "external":
            await _ensure(kube, fleet, [engine_fence(fleet)])
    except (_RefusedError, KubeError) as error:
        return Children(tokens, refusal=_failure(error), pods_may_change=False)
    return Children(tokens)


async def ensure_gateway(kube: Kube, fleet: EngineFleet, images: Images, tokens: Tokens) -> Children:
    """All the rest. Like `ensure_basis`, it writes only what is missing or has drifted."""
    try:
        wanted, external = gateway_objects(fleet, images), fleet.spec.engine.external
        if tls := fleet.spec.gateway.tls_secret:
            await _check_keys(kube, fleet, tls, "spec.gateway.tlsSecret", "tls.crt", "tls.key")
        if external and (key := external.key_secret):
            await _check_keys(kube, fleet, key.name, "spec.engine.external.keySecret", key.key)
        await _drop_unwanted(kube, fleet, wanted)
        found = await _ensure(kube, fleet, wanted)
    except (_RefusedError, SpecClashError, KubeError) as error:
        return Children(tokens, refusal=_failure(error))
    return Children(tokens, any(map(_is_available, wanted, found)), tokens.failure)


def _failure(error: _RefusedError | SpecClashError | KubeError) -> Failure:
    if isinstance(error, KubeError):
        return refusal(error)
    failure: Failure = error.to_failure() if isinstance(error, SpecClashError) else error.args[0]
    return failure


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


async def _check_keys(kube: Kube, fleet: EngineFleet, name: str, field: str, *keys: str) -> None:
    """The gateway's pod would wait for them with no word in any status."""
    secret = await kube.get(SECRETS.path(fleet.metadata.namespace, name))
    for key in keys:
        if key not in (secret or {}).get("data", {}):
            lack = f"Secret {name} has no key {key}" if secret else f"There is no Secret {name}"
            raise _RefusedError(Failure(reason="SecretMissing", message=f"{lack}; see {field}"))


async def _drop_unwanted(kube: Kube, fleet: EngineFleet, wanted: list[Json]) -> None:
    name, kept = (
        Names(fleet.metadata.name).gateway,
        {(Kind.of_object(e), e["metadata"]["name"]) for e in wanted},
    )
    for kind in (Kind("networking.k8s.io/v1", "ingresses"), Kind("policy/v1", "poddisruptionbudgets")):
        path = kind.path(fleet.metadata.namespace, name)
        if (kind, name) not in kept and (found := await kube.get(path)) and fleet.owns(found):
            await kube.delete(path, found["metadata"]["uid"])


async def _ensure(kube: Kube, fleet: EngineFleet, wanted: list[Json]) -> list[Json | None]:
    """Returns what was there before."""
    paths = (Kind.of_object(each).path(fleet.metadata.namespace, each["metadata"]["name"]) for each in wanted)
    found = await asyncio.gather(*map(kube.get, paths))
    for each, actual in zip(wanted, found, strict=True):
        _check_owned(fleet, actual)
        await write(kube, each, actual)
    return found


def _check_owned(fleet: EngineFleet, actual: Json | None) -> None:
    if actual and not fleet.owns(actual):
        raise _RefusedError(name_taken(actual))


def name_taken(body: Json) -> Failure:
    subject = f"{body['kind']} {body['metadata']['name']}"
    return Failure(
        reason="NameTaken", message=f"{subject} exists and is not this fleet's; delete it or rename the fleet"
    )


async def write(kube: Kube, wanted: Json, actual: Json | None) -> None:
    """Never over an object that somebody else has made since `actual` was read."""
    if actual is None:
        await kube.apply_new(wanted)
    elif not contains(actual, wanted):
        await kube.apply(wanted | {"metadata": wanted["metadata"] | {"uid": actual["metadata"]["uid"]}})


def contains(actual: object, wanted: object) -> bool:
    """Whether `actual` has all that is wanted. Defaults and other people's additions are no drift."""
    if actual is None:
        return not wanted  # The API server leaves empty values out.
    if isinstance(wanted, dict):
        keys = wanted.keys() - {"requests", "limits", "sizeLimit"}  # It spells quantities in its own way.
        return isinstance(actual, dict) and all(contains(actual.get(key), wanted[key]) for key in keys)
    if isinstance(wanted, list):
        if not isinstance(actual, list):
            return False
        # A long list must be in order, or one pod template could take all of the operator's time.
        rest = iter(actual) if len(wanted) > _LONG_LIST else actual
        return all(any(contains(a, w) for a in rest) for w in wanted)
    return actual == wanted
