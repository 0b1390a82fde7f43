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
    while True:
        try:
            listing = await kube.request("GET", path, query=selectors)
            objects = {item["metadata"]["uid"]: item for item in listing["items"]}
            on_change(list(objects.values()))
            version = listing["metadata"]["resourceVersion"]
            async for event in kube.watch(path, resourceVersion=version, **selectors):
                if event["type"] == "BOOKMARK":
                    continue
                uid = event["object"]["metadata"]["uid"]
                if event["type"] == "DELETED":
                    objects.pop(uid, None)
                else:
                    objects[uid] = event["object"]
                on_change(list(objects.values()))
        except KubeError as error:
            log.warning("watching %s: %s", path, error)
            await asyncio.sleep(1)
