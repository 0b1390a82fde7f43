"""Whether the cluster has the CRDs and grants the rights that this release needs."""

import asyncio
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

from enginefleet.api import crd
from enginefleet.api.base import VERSION, Json
from enginefleet.controller import permissions
from enginefleet.kube.client import Kind, Kube
from enginefleet.transport.waiting import together

_CRDS = Kind("apiextensions.k8s.io/v1", "customresourcedefinitions")
_REVIEWS = Kind("authorization.k8s.io/v1", "selfsubjectaccessreviews")
_NAMED = 5


class Fitness(NamedTuple):
    problem: str | None
    namespaces: tuple[str, ...] = ()
    """Those that can be served, since one tenant's missing Role must not stop the rest. "" is all."""


async def examine(kube: Kube, namespaces: Sequence[str], lease: tuple[str, str] | None) -> Fitness:
    problem = await _lacking_rights(kube, permissions.CLUSTER, "") or await _unfit_definition(kube)
    if lease and not problem:
        problem = await _lacking_rights(kube, permissions.lease_rules(lease[1]), lease[0])
    if problem:
        return Fitness(problem)
    problems = {
        each: await _lacking_rights(kube, permissions.NAMESPACED, each) for each in namespaces or [""]
    }
    usable = tuple(namespace for namespace, problem in problems.items() if not problem)
    return Fitness(next(filter(None, problems.values()), None), usable)


async def _lacking_rights(kube: Kube, rules: list[Json], namespace: str) -> str | None:
    turns = asyncio.Semaphore(4)  # The Lease is renewed over the same connections.

    async def lacking(group: str, resource: str, verb: str, name: str) -> str | None:
        plural, _, part = resource.partition("/")
        asked = {"group": group, "resource": plural, "subresource": part, "verb": verb, "name": name}
        review = {"spec": {"resourceAttributes": asked | {"namespace": namespace}}}
        async with turns:
            allowed = (await kube.request("POST", _REVIEWS.path(), review))["status"]["allowed"]
        return None if allowed else f"{verb} {resource} {name}".strip()

    rights = (
        right
        for rule in rules
        for right in product(
            rule["apiGroups"], rule["resources"], rule["verbs"], rule.get("resourceNames", [""])
        )
    )
    if missing := list(filter(None, await together(*(lacking(*right) for right in rights)))):
        where = f"in namespace {namespace}" if namespace else "cluster-wide"
        return f"RBAC does not let the operator {_some(missing)} {where}; apply this release's roles"
    return None


async def _unfit_definition(kube: Kube) -> str | None:
    for wanted in _definitions():
        name = wanted["metadata"]["name"]
        found = await kube.get(_CRDS.path(name=name)) or {}
        conditions = found.get("status", {}).get("conditions") or ()
        if not any((each["type"], each["status"]) == ("Established", "True") for each in conditions):
            return f"the CRD {name} is not installed; apply this release's CRDs"
        served = (each for each in found["spec"]["versions"] if each["name"] == VERSION and each["served"])
        if missing := list(_lacking_parts(next(served, None), wanted["spec"]["versions"][0])):
            return f"the CRD {name} is too old: it lacks {_some(missing)}; apply this release's CRDs"
    return None


@cache
def _definitions() -> list[Json]:
    return [crd.definition(resource) for resource in crd.RESOURCES]


def _lacking_parts(actual: Json | None, wanted: Json) -> Iterator[str]:
    """A newer CRD lacks nothing, so the old operator goes on during an upgrade."""
    if actual is None:
        yield f"version {VERSION}"
        return
    yield from (f"/{each}" for each in wanted["subresources"] if each not in actual.get("subresources", {}))
    for field in wanted.get("selectableFields", ()):
        if field not in actual.get("selectableFields", ()):
            yield f"selection by {field['jsonPath']}"
    yield from _lacking_fields(actual["schema"]["openAPIV3Schema"], wanted["schema"]["openAPIV3Schema"], "")


def _lacking_fields(actual: Json | None, wanted: Json, path: str) -> Iterator[str]:
    """The API server would drop them without a word, from a status too."""
    if actual is None or actual.get("type") != wanted["type"]:
        yield path
        return
    if "enum" in actual:
        yield from (f"{path}={value}" for value in wanted.get("enum", ()) if value not in actual["enum"])
    for name, child in wanted.get("properties", {}).items():
        yield from _lacking_fields(
            actual.get("properties", {}).get(name), child, f"{path}.{name}".lstrip(".")
        )
    for key in ("items", "additionalProperties"):
        if key in wanted:
            yield from _lacking_fields(actual.get(key), wanted[key], f"{path}[]")


def _some(items: list[str]) -> str:
    return ", ".join(items[:_NAMED]) + (f" and {len(items) - _NAMED} more" if len(items) > _NAMED else "")
