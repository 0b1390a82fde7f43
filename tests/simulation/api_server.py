"""An API server in memory, for one namespace. test_api_server.py holds it to the real one's behaviour."""

import asyncio
import secrets
from collections import defaultdict, deque
from functools import reduce

import msgspec

from enginefleet.kube.client import Kube, KubeError, now
from tests.simulation.loop import CURRENT

_REMEMBERED_EVENTS = 100


class ApiServer:
    """Stored objects are never changed, only replaced, so readers need no copy."""

    def __init__(self):
        self.objects = defaultdict(dict)
        self.listeners = []
        """Each is called with the plural, the event's type and the object."""
        self.version = self.writes = 0
        self._events = defaultdict(lambda: deque(maxlen=_REMEMBERED_EVENTS))

    def handle(self, method, path, body=None, query=None, content_type=""):
        (plural, name, subresource), query = _parse(path), query or {}
        body, old = msgspec.json.decode(msgspec.json.encode(body)), self.objects[plural].get(name)
        self.writes += method != "GET"
        if method == "GET" and not name:
            items = [each for _, each in sorted(self.objects[plural].items()) if selects(query, each)]
            return {"items": items, "metadata": {"resourceVersion": str(self.version)}}
        if method == "POST" or ("apply" in content_type and not old and "uid" not in body["metadata"]):
            return body if "dryRun" in query or plural == "events" else self._create(plural, body)
        if old is None:
            raise KubeError(409 if "apply" in content_type else 404, f'{plural} "{name}" not found')
        if method == "GET":
            return old
        if "json-patch" in content_type:
            return self.store(plural, _patched(old, body))
        demands = body.get("preconditions" if method == "DELETE" else "metadata", {})
        if any(demands.get(key) not in (None, old["metadata"][key]) for key in ("uid", "resourceVersion")):
            raise KubeError(409, "the object has been modified")
        if method == "DELETE":
            return self._delete(plural, old, body.get("gracePeriodSeconds"))
        if subresource:
            return self.store(plural, old | {subresource: body[subresource]})
        if method == "PUT" or "apply" in content_type:
            return self.store(plural, old | body | {"metadata": _merged(old["metadata"], body["metadata"])})
        return self.store(plural, _merged(old, body))

    def store(self, plural, new):
        meta = new["metadata"]
        if (old := self.objects[plural].get(meta["name"])) == new:
            return old
        generation = meta["generation"] + bool(old and old.get("spec") != new.get("spec"))
        return self._announce(plural, "MODIFIED" if old else "ADDED", new, generation=generation)

    def remove(self, plural, name):
        return self._announce(plural, "DELETED", self.objects[plural][name])

    def since(self, plural, version):
        events = self._events[plural]
        if len(events) == events.maxlen and events[0][0] > version:
            raise KubeError(410, "too old resource version")
        return [event for number, event in events if number > version]

    def _create(self, plural, body):
        meta = body["metadata"]
        name = meta.get("name") or meta["generateName"] + secrets.token_hex(3)[:5]
        if name in self.objects[plural]:
            raise KubeError(409, f'{plural} "{name}" already exists')
        given = {"name": name, "uid": secrets.token_hex(8), "generation": 1, "creationTimestamp": now()}
        return self.store(plural, body | {"metadata": meta | given})

    def _delete(self, plural, old, grace):
        if plural == "pods" and grace != 0 and old["spec"].get("nodeName"):
            return self.store(plural, old | {"metadata": {"deletionTimestamp": now()} | old["metadata"]})
        return self.remove(plural, old["metadata"]["name"])

    def _announce(self, plural, kind, body, **meta):
        self.version += 1
        body = body | {"metadata": body["metadata"] | meta | {"resourceVersion": str(self.version)}}
        self.objects[plural][body["metadata"]["name"]] = body
        if kind == "DELETED":
            del self.objects[plural][body["metadata"]["name"]]
        self._events[plural].append((self.version, {"type": kind, "object": body}))
        for listener in list(self.listeners):
            listener(plural, kind, body)
        return body


class Client(Kube):
    """The product's client, with the simulated network for its transport."""

    def __init__(self, api, network):
        self.namespace = "default"
        self._api = api
        self._network = network
        self._watches = []
        self.deaf_until = 0

    async def request(self, method, path, body=None, query=None, content_type="application/json"):
        def serve(reply):
            try:
                reply(self._api.handle(method, path, body, query, content_type))
            except KubeError as error:
                reply(error)

        effect = None if method == "GET" else f"{method} {'/'.join(filter(None, _parse(path)))}"
        try:
            return await self._network.call("api", serve, 30, effect)
        except TimeoutError:
            raise KubeError(0, "no answer from the API server: timed out") from None

    def drop_events(self, seconds):
        """Its watches fall silent, and then end as they do when the server no longer has those events."""
        loop = asyncio.get_running_loop()
        self.deaf_until = loop.time() + seconds
        loop.call_later(seconds, lambda: [events.put_nowait(None) for events in self._watches])

    async def watch(self, path, **query):
        (wanted, _, _), events, loop = _parse(path), asyncio.Queue(), asyncio.get_running_loop()

        def listen(plural, kind, body):
            if plural == wanted and selects(query, body) and loop.time() >= self.deaf_until:
                events.put_nowait({"type": kind, "object": body})

        for event in self._api.since(wanted, int(query["resourceVersion"])):
            listen(wanted, event["type"], event["object"])
        self._api.listeners.append(listen)
        self._watches.append(events)
        try:
            while event := await events.get():
                if lag := self._network.lag("api", CURRENT.get().name):
                    await asyncio.sleep(lag)
                yield event
        finally:
            self._api.listeners.remove(listen)
            self._watches.remove(events)
        raise KubeError(410, "too old resource version")


def selects(query, body):
    if (labels := query.get("labelSelector")) is not None:
        own = body["metadata"].get("labels", {})
        terms = (each.partition("=") for each in labels.split(","))
        return all(own.get(key) == value if equals else key in own for key, equals, value in terms)
    field, _, value = query.get("fieldSelector", "").partition("=")
    return not field or reduce(dict.get, field.split("."), body) == value


def _parse(path):
    """The plural, the name and the subresource."""
    return [*path.partition("/namespaces/")[2].split("/")[1:], None, None][:3]


def _merged(old, patch):
    if not (isinstance(old, dict) and isinstance(patch, dict)):
        return patch
    merged = old | {key: _merged(old.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in merged.items() if value is not None}


def _patched(body, operations):
    for operation in operations:
        keys = operation["path"].split("/")[1:]
        if operation["op"] == "replace":
            (key,) = keys
            body = body | {key: operation["value"]}
        elif keys == ["metadata", "managedFields"]:
            continue  # This server keeps none.
        elif reduce(dict.get, keys, body) != operation["value"]:
            raise KubeError(422, "the server rejected our request due to an error in our request")
    return body
