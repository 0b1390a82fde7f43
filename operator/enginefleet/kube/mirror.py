"""Keeping up with some objects: as a copy, or change by change."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NoReturn

from enginefleet.api.base import Json
from enginefleet.kube.client import Kube, KubeError

log = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 8


async def mirror(kube: Kube, path: str, on_change: Callable[[list[Json]], None], **selectors: str) -> None:
    """Call `on_change` with all matching objects, now and after each change, for ever.

    After any gap in the watch the copy is replaced by a new list, so it keeps nothing that was deleted.
    """
    objects: dict[str, Json] = {}

    def keep(body: Json) -> None:
        body["metadata"].pop("managedFields", None)  # They are half of an object.
        objects[body["metadata"]["uid"]] = body

    async def begin() -> str:
        objects.clear()
        version = await kube.scan(path, keep, **selectors)
        on_change(list(objects.values()))
        return version

    def hear(body: Json, kind: str) -> None:
        if kind == "DELETED":
            objects.pop(body["metadata"]["uid"], None)
        else:
            keep(body)
        on_change(list(objects.values()))

    await follow(kube, path, begin, hear, **selectors)


async def follow(
    kube: Kube,
    path: str,
    begin: Callable[[], Awaitable[str]],
    hear: Callable[[Json, str], None],
    **selectors: str,
) -> NoReturn:
    """`begin` gives the resource version to start from: at first, and again after each gap."""
    pause = _FIRST_PAUSE_SECONDS
    while True:
        began = time.monotonic()
        try:
            version = await begin()
            # Each beginning costs a list, which a server that refuses watches has no time for.
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            async for body, kind in changes_since(kube, path, version, **selectors):
                hear(body, kind)
        except KubeError as error:
            log.warning("watching %s: %s", path, error)
        if time.monotonic() > began + _LONGEST_PAUSE_SECONDS:
            pause = _FIRST_PAUSE_SECONDS
        await asyncio.sleep(pause)


async def changes_since(
    kube: Kube, path: str, version: str, **selectors: str
) -> AsyncIterator[tuple[Json, str]]:
    """Each object with the kind of its change, until an error. The API server ends every watch in time."""
    while True:
        first, began = version, time.monotonic()
        async for event in kube.watch(path, resourceVersion=version, **selectors):
            version = event["object"]["metadata"]["resourceVersion"]
            if event["type"] != "BOOKMARK":
                yield event["object"], event["type"]
        if version == first and time.monotonic() < began + 1:
            raise KubeError(0, "the watch ended at once")
