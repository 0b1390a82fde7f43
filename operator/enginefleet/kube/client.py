"""The official client's configuration and transport, with plain JSON in place of its slow typed models."""

import asyncio
import os
import re
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import quote
from urllib.request import getproxies

import aiohttp
import msgspec
import yaml
from kubernetes.aio import config
from kubernetes.aio.client.api_client import ApiClient
from kubernetes.aio.client.configuration import Configuration

from enginefleet.api.base import API_VERSION, Json, Resource, Status, timestamp
from enginefleet.api.sockets import probing_socket

PAGE_SIZE = 200
_REQUESTS_AT_ONCE = 48
_TIMEOUT_SECONDS = 30
_WATCH_SECONDS = 300
_LOGIN_SECONDS = 60
_MAX_EVENT_BYTES = 32 << 20
"""An object has up to 3 MiB, and JSON may take six bytes for one."""
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class Kind(NamedTuple):
    api_version: str
    plural: str

    @classmethod
    def of(cls, resource: type[Resource]) -> "Kind":
        return cls(API_VERSION, resource.plural)

    @classmethod
    def of_object(cls, body: Json) -> "Kind":
        return cls(body["apiVersion"], re.sub("y$", "ie", re.sub("s$", "se", body["kind"].lower())) + "s")

    def path(
        self, namespace: str | None = None, name: str | None = None, subresource: str | None = None
    ) -> str:
        root = "/apis/" if "/" in self.api_version else "/api/"
        parts = (*(("namespaces", namespace) if namespace else ()), self.plural, name, subresource)
        return "/".join([root + self.api_version, *(quote(part, safe="") for part in parts if part)])


PODS = Kind("v1", "pods")
SECRETS = Kind("v1", "secrets")
SERVICES = Kind("v1", "services")


class KubeError(Exception):
    """The API server refused a request or, with status 0, could not be reached."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def now() -> str:
    return timestamp(time.time())


def is_ready(pod: Json) -> bool:
    conditions = pod.get("status", {}).get("conditions", ())
    ready = any((each["type"], each["status"]) == ("Ready", "True") for each in conditions)
    return ready and "deletionTimestamp" not in pod["metadata"]


def oldest_first[R: Resource](resources: Iterable[R]) -> list[R]:
    """Without those that are being deleted."""
    return sorted(
        (each for each in resources if not each.metadata.deletion_timestamp),
        key=lambda each: (each.metadata.creation_timestamp, each.metadata.name),
    )


def in_cluster() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ


class Kube:
    def __init__(self, client: ApiClient, namespace: str) -> None:
        self._client = client
        client.user_agent = "enginefleet"  # Audit logs and `managedFields` show it.
        self._connector = aiohttp.TCPConnector(
            limit=0, ssl=client.rest_client.ssl_context, socket_factory=probing_socket
        )
        # Not the pool's limit, which watches would use up.
        self._turns = asyncio.Semaphore(_REQUESTS_AT_ONCE)
        # Trusting the environment costs a look for proxies and for ~/.netrc before each request, on a thread.
        client.configuration.client_session_kwargs = {
            "connector": self._connector,
            "trust_env": bool(getproxies()),
        }
        self._sockets: aiohttp.ClientSession | None = None
        self.server: str = client.configuration.host
        self.namespace = namespace
        """The namespace of the kubeconfig's context, or the pod's own."""

    @classmethod
    async def connect(cls, kubeconfig: str | Path | None = None, context: str | None = None) -> Self:
        settings, file = Configuration(), str(kubeconfig or os.environ.get("KUBECONFIG", "~/.kube/config"))
        try:
            if kubeconfig is None and context is None and in_cluster():
                config.load_incluster_config(client_configuration=settings)
                return cls(ApiClient(settings), _OWN_NAMESPACE.read_text().strip())
            loader = await config.load_kube_config(file, context, settings, persist_config=False)
        except (config.ConfigException, yaml.YAMLError, OSError) as error:
            raise KubeError(0, f"cannot load a kubeconfig: {error}") from error
        except (ValueError, TypeError, AttributeError) as error:  # The loader takes the shape for granted.
            raise KubeError(0, f"cannot load a kubeconfig: {file} is malformed ({error})") from error
        loaded = time.monotonic()

        async def refresh(current: Configuration) -> None:
            """The tokens of cloud providers' plug-ins expire within the hour."""
            nonlocal loaded
            if time.monotonic() - loaded > _LOGIN_SECONDS:
                loaded = time.monotonic()
                await loader.load_and_set(current)

        settings.refresh_api_key_hook = refresh  # type: ignore[assignment]
        return cls(ApiClient(settings), loader.current_context["context"].get("namespace", "default"))

    async def aclose(self) -> None:
        await self._client.close()
        await self._connector.close()
        if self._sockets:
            await self._sockets.close()

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        query: dict[str, str] | None = None,
        content_type: str = "application/json",
    ) -> Json:
        opening = self._open(method, path, query or {}, body, content_type)
        async with _expecting_answer(), asyncio.timeout(_TIMEOUT_SECONDS), self._turns, opening as response:
            return msgspec.json.decode(await response.read(), type=Json)

    async def get(self, path: str) -> Json | None:
        try:
            return await self.request("GET", path)
        except KubeError as error:
            if error.status != 404:
                raise
            return None

    async def items(self, path: str, **query: str) -> list[Json]:
        found: list[Json] = (await self.request("GET", path, query=query))["items"]
        return found

    async def version_of(self, path: str) -> str:
        """The resource version from which a watch shows all later changes."""
        return str((await self.request("GET", path, query={"limit": "1"}))["metadata"]["resourceVersion"])

    async def scan(self, path: str, take: Callable[[Json], None], **query: str) -> str:
        """A long list, a page at a time, which bounds the memory. Returns the list's resource version."""
        query["limit"] = str(PAGE_SIZE)
        while True:
            page = await self.request("GET", path, query=query)
            for item in page.pop("items"):
                take(item)
            if not page["metadata"].get("continue"):
                return str(page["metadata"]["resourceVersion"])
            query["continue"] = page["metadata"]["continue"]

    async def create(self, body: Json, **query: str) -> Json:
        """Unknown fields are refused, or a misspelt one in a user's pod template would be dropped."""
        path = Kind.of_object(body).path(body["metadata"].get("namespace"))
        return await self.request("POST", path, body, {"fieldValidation": "Strict", **query})

    async def apply(self, body: Json) -> Json:
        meta = body["metadata"]
        return await self.request(
            "PATCH",
            Kind.of_object(body).path(meta.get("namespace"), meta["name"]),
            body,
            query={"fieldManager": "enginefleet", "force": "true"},
            content_type="application/apply-patch+yaml",
        )

    async def apply_new(self, body: Json) -> Json:
        """Fails with 409 if it exists. Unlike after a POST, a later `apply` removes what it leaves out."""
        # No object has this version, and the API server ignores it when it creates one.
        return await self.apply(body | {"metadata": body["metadata"] | {"resourceVersion": "1"}})

    async def patch(self, path: str, operations: list[Json]) -> Json:
        """Apply a JSON patch. If one of its tests fails, that is a conflict like any other."""
        try:
            return await self.request("PATCH", path, operations, content_type="application/json-patch+json")
        except KubeError as error:
            # The API server answers 422 to both, but only for an invalid result does it name the object.
            if error.status == 422 and "is invalid" not in str(error):
                raise KubeError(409, f"{path} was changed meanwhile") from error
            raise

    async def delete(self, path: str, uid: str, **options: object) -> Json | None:
        """Delete exactly this object, never a newer one of the same name. None means that it was gone."""
        try:
            return await self.request("DELETE", path, {"preconditions": {"uid": uid}, **options})
        except KubeError as error:
            if error.status not in (404, 409):
                raise
            return None

    async def read[R: Resource](self, resource: type[R], namespace: str, name: str) -> R | None:
        body = await self.get(Kind.of(resource).path(namespace, name))
        return resource.model_validate(body) if body else None

    async def of_fleet[R: Resource](self, resource: type[R], namespace: str, fleet: str) -> list[R]:
        """The rollouts or groups that name a fleet. The first, which is the oldest, is the one in force."""
        bodies = await self.items(Kind.of(resource).path(namespace), fieldSelector=f"spec.fleet={fleet}")
        return oldest_first(map(resource.model_validate, bodies))

    async def write_status(self, resource: Resource, status: Status) -> str:
        """Returns the new resource version. Fails with 409 if the object has changed since it was read."""
        meta = resource.metadata
        body = {
            "apiVersion": API_VERSION,
            "kind": type(resource).__name__,
            "metadata": {"name": meta.name, "uid": meta.uid, "resourceVersion": meta.resource_version},
            "status": status.to_json(),
        }
        path = Kind.of(type(resource)).path(meta.namespace, meta.name, "status")
        return str((await self.request("PUT", path, body))["metadata"]["resourceVersion"])

    async def watch(self, path: str, **query: str) -> AsyncIterator[Json]:
        query |= {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(_WATCH_SECONDS)}
        async with _expecting_answer(), self._open("GET", path, query) as response:
            while (line := await response.content.readline(max_line_length=_MAX_EVENT_BYTES)).endswith(b"\n"):
                event = msgspec.json.decode(line, type=Json)
                if event["type"] == "ERROR":
                    raise KubeError(event["object"]["code"], event["object"]["message"])
                yield event

    async def websocket(self, path: str, protocol: str, **query: str) -> aiohttp.ClientWebSocketResponse:
        url, headers = await self._address("GET", path, query)
        settings = self._client.configuration
        self._sockets = self._sockets or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, socket_factory=probing_socket)
        )
        try:
            return await self._sockets.ws_connect(
                url,
                headers=headers,
                protocols=[protocol],
                ssl=self._client.rest_client.ssl_context,
                server_hostname=settings.tls_server_name,
                proxy=settings.proxy,
            )
        except aiohttp.ClientError as error:
            raise KubeError(getattr(error, "status", 0), f"cannot open {path}: {error}") from error

    async def _address(self, method: str, path: str, query: dict[str, str]) -> tuple[str, dict[str, str]]:
        _, url, headers, _, _ = await self._client.param_serialize(
            method, path, query_params=list(query.items()), auth_settings=["BearerToken"]
        )
        return url, headers

    @asynccontextmanager
    async def _open(
        self, method: str, path: str, query: dict[str, str], body: object = None, content_type: str = ""
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url, headers = await self._address(method, path, query)
        headers |= {"Accept": "application/json"} | ({"Content-Type": content_type} if body else {})
        timeout = aiohttp.ClientTimeout(total=_WATCH_SECONDS + _TIMEOUT_SECONDS)
        answer = await self._client.call_api(method, url, headers, body, _request_timeout=timeout)
        async with answer.response as response:
            if response.status >= 300:
                is_status = response.content_type == "application/json"
                message = (await response.json())["message"] if is_status else await response.text()
                raise KubeError(response.status, message)
            yield response


@asynccontextmanager
async def _expecting_answer() -> AsyncIterator[None]:
    try:
        yield
    except (aiohttp.ClientError, TimeoutError) as error:
        raise KubeError(0, f"no answer from the API server: {str(error) or 'timed out'}") from error
