"""An up-to-date copy of some objects."""

import asyncio
import logging
from collections.abc import Callable

from enginefleet.api.base import Json
from enginefleet.kube.client import Kube, KubeError

log = logging.getLogger(__name__)


async def mirror(kube: Kube, path: str, on_change: Callable[[list[Json]], None], **selectors: str) -> None:
    """Call `on_change` with all matching objects, now and after each change, for ever.

    After any gap in the watch the copy is replaced by a new list, so it keeps nothing that was deleted.
    """
    objects: dict[str, Json] = {}

    def keep(body: Json) -> None:
        body["metadata"].pop("managedFields", None)  # They are half of an object.
        objects[body["metadata"]["uid"]] = body

    while True:
        try:
            objects.clear()
            version = await kube.scan(path, keep, **selectors)
            on_change(list(objects.values()))
            async for event in kube.watch(path, resourceVersion=version, **selectors):
                if event["type"] == "BOOKMARK":
                    continue
                if event["type"] == "DELETED":
                    objects.pop(event["object"]["metadata"]["uid"], None)
                else:
                    keep(event["object"])
                on_change(list(objects.values()))
        except KubeError as error:
            log.warning("watching %s: %s", path, error)
            await asyncio.sleep(1)
