"""Reaching a fleet through kubeconfig: by its Service inside the cluster, by port-forward outside."""

import asyncio
import base64
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import aiohttp
from yarl import URL

from enginefleet.api.base import Json
from enginefleet.api.errors import ForbiddenError, NotFoundError, UnavailableError
from enginefleet.api.fleet import EngineFleet
from enginefleet.api.names import AUTHORITY_KEY, GATEWAY_PORT, Names, accepted_key
from enginefleet.kube import portforward
from enginefleet.kube.client import PODS, SECRETS, Kube, KubeError, in_cluster, is_ready
from enginefleet.transport.calls import http_url
from enginefleet.transport.waiting import cancel, deadline

_LOOPBACK = "127.0.0.1"
_RENEW_SECONDS = 60


class Access:
    """A gateway's URL, its admin token, and whom to trust for its certificate."""

    def __init__(self, url: str, fleet: EngineFleet, secret: Json) -> None:
        self.url, self.token = url, ""
        self.trust: ssl.SSLContext | None = None
        if fleet.spec.gateway.tls_secret:
            self.url, self.trust = str(URL(url).with_scheme("https")), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            # A tunnel's address is in no certificate. There the API server vouches for the pod.
            self.trust.check_hostname = not is_tunnel(url)
            self.trust.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # A Secret need not hold the root.
        self.learn(secret)

    def learn(self, secret: Json) -> None:
        def text(key: str) -> str:
            return base64.b64decode(secret.get("data", {}).get(key, "")).decode(errors="replace")

        # Not the key `admin`, which a user may have just set to what no gateway knows yet.
        self.token = next(iter(text(accepted_key("admin")).split()), self.token)
        if self.trust and (authority := text(AUTHORITY_KEY)):
            self.trust.load_verify_locations(cadata=authority)


async def locate(
    resources: AsyncExitStack,
    name: str,
    namespace: str | None,
    kubeconfig: str | Path | None,
    context: str | None,
    seconds: float,
) -> tuple[Access, str]:
    """An access that follows rotations, and a URL in the direction of the cluster."""
    names = Names(name)
    try:
        kube = await Kube.connect(kubeconfig, context)
        resources.push_async_callback(kube.aclose)
        namespace = namespace or kube.namespace
        if not (fleet := await kube.read(EngineFleet, namespace, name)):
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
    if kubeconfig is None and context is None and in_cluster():
        url = names.url(namespace)
    else:
        choose = partial(_ready_gateway, kube, namespace, names)
        url = await resources.enter_async_context(tunnel(kube, namespace, choose))
    access = Access(url, fleet, secret)
    period = min(fleet.spec.tokens.overlap_seconds / 4, _RENEW_SECONDS)
    renewing = _renew(access, kube, SECRETS.path(namespace, names.tokens), period)
    resources.push_async_callback(cancel, asyncio.create_task(renewing))
    return access, kube.server


async def _renew(access: Access, kube: Kube, path: str, seconds: float) -> NoReturn:
    while True:
        await asyncio.sleep(seconds)
        with suppress(KubeError, ssl.SSLError):
            access.learn(await kube.request("GET", path))


def is_tunnel(url: str) -> bool:
    """Of one that `locate` gave."""
    return URL(url).host == _LOOPBACK


async def _ready_gateway(kube: Kube, namespace: str, names: Names) -> str | None:
    """The oldest, so that a client keeps to one, as it would through the Service."""
    pods = await kube.items(PODS.path(namespace), labelSelector=names.gateway_selector)
    ready = sorted(
        (pod["metadata"]["creationTimestamp"], pod["metadata"]["name"]) for pod in pods if is_ready(pod)
    )
    return ready[0][1] if ready else None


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
