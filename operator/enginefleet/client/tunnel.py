"""Reaching a fleet through kubeconfig: by its Service inside the cluster, by port-forward outside."""

import asyncio
import base64
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path

import aiohttp
from yarl import URL

from enginefleet.api.errors import ForbiddenError, NotFoundError, UnavailableError
from enginefleet.api.fleet import EngineFleet
from enginefleet.api.names import GATEWAY_PORT, Names
from enginefleet.kube import portforward
from enginefleet.kube.client import PODS, SECRETS, Kube, KubeError, in_cluster, is_ready
from enginefleet.transport.calls import http_url
from enginefleet.transport.waiting import cancel, deadline

_LOOPBACK = "127.0.0.1"


async def locate(
    resources: AsyncExitStack,
    name: str,
    namespace: str | None,
    kubeconfig: str | Path | None,
    context: str | None,
    seconds: float,
) -> tuple[str, str, str]:
    """The gateway's URL, the admin token, and a URL in the direction of the cluster."""
    names = Names(name)
    try:
        kube = await Kube.connect(kubeconfig, context)
        resources.push_async_callback(kube.aclose)
        namespace = namespace or kube.namespace
        if not await kube.read(EngineFleet, namespace, name):
            raise NotFoundError(f"there is no EngineFleet {name} in namespace {namespace}")
        late = UnavailableError(
            f"fleet {name} has no ready gateway after {seconds:g} s; is the operator running?"
        )
        async with deadline(seconds, lambda: late):
            while not (
                await _ready_gateway(kube, namespace, names)
                and (secret := await kube.get(SECRETS.path(namespace, names.tokens)))
            ):
                await asyncio.sleep(0.25)
    except KubeError as error:
        kind = ForbiddenError if error.status in (401, 403) else UnavailableError
        raise kind(f"cannot look up fleet {name}: {error}") from error
    token = base64.b64decode(secret["data"]["admin"]).decode().strip()
    if kubeconfig is None and context is None and in_cluster():
        return names.url(namespace), token, kube.server
    choose = partial(_ready_gateway, kube, namespace, names)
    return await resources.enter_async_context(tunnel(kube, namespace, choose)), token, kube.server


def is_tunnel(url: str) -> bool:
    """Of one that `locate` gave."""
    return URL(url).host == _LOOPBACK


async def _ready_gateway(kube: Kube, namespace: str, names: Names) -> str | None:
    pods = await kube.items(PODS.path(namespace), labelSelector=names.gateway_selector)
    return next((pod["metadata"]["name"] for pod in pods if is_ready(pod)), None)


@asynccontextmanager
async def tunnel(
    kube: Kube, namespace: str, choose: Callable[[], Awaitable[str | None]]
) -> AsyncIterator[str]:
    """A loopback URL. Each connection chooses a gateway's pod anew, so the tunnel outlasts that pod."""
    connections: set[asyncio.Task[None]] = set()

    async def forward(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # On any failure the connection just closes, which the client reports and retries.
        with closing(writer), suppress(KubeError, OSError, aiohttp.ClientError):
            if pod := await choose():
                await portforward.forward(kube, namespace, pod, GATEWAY_PORT, reader, writer)

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(forward(reader, writer))
        connections.add(task)
        task.add_done_callback(connections.discard)

    server = await asyncio.start_server(accept, _LOOPBACK, 0, backlog=4096)
    try:
        yield http_url(*server.sockets[0].getsockname())
    finally:
        server.close()
        await cancel(*connections)
