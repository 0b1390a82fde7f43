"""Calling another part of the fleet."""

import asyncio
import functools
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import aiohttp
import msgspec
from yarl import URL

from enginefleet.api.base import Model
from enginefleet.api.errors import Failure, FleetError, UnavailableError
from enginefleet.api.sockets import probing_socket

_CONNECT_SECONDS = 5
_PARTING_SECONDS = 0.1
TRANSFER = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=60)
"""For bodies of any size: there is no limit on the whole, only on silence."""


def new_session(trust: ssl.SSLContext | None = None) -> aiohttp.ClientSession:
    """A session with no limit on connections or duration. Callers bring their own deadline."""
    return aiohttp.ClientSession(
        # Shorter than the engines' own keep-alive of 5 s, or a request could meet a closing socket.
        connector=aiohttp.TCPConnector(
            limit=0, keepalive_timeout=3, ssl=trust or True, socket_factory=probing_socket
        ),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        read_bufsize=1 << 20,
        middlewares=[_refuse_redirects],
    )


async def _refuse_redirects(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Of WebSockets, for which aiohttp has no such option. No peer may choose whom we call."""
    response = await send(request)
    if "Upgrade" in request.headers and 300 <= response.status < 400:
        response.close()
        raise aiohttp.ClientConnectionError("redirected")
    return response


@functools.lru_cache(maxsize=1 << 14)
def http_url(host: str, port: int) -> str:
    return str(URL.build(scheme="http", host=host, port=port))


def limit(seconds: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(total=seconds)


class ConnectionLost(UnavailableError):  # noqa: N818
    """Nobody answered, or the answer broke off. Whether the request had any effect is unknown."""

    @classmethod
    def code(cls) -> str:
        return UnavailableError.code()


class Peer:
    """An agent or a gateway."""

    def __init__(self, session: aiohttp.ClientSession, url: str, token: Callable[[], str]) -> None:
        self.url = url
        self._session = session
        self.token = token

    @asynccontextmanager
    async def open(
        self,
        method: str,
        path: str,
        *,
        headers: dict[str, str] | None = None,
        most_bytes: int = 0,
        **options: Any,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A successful response, still unread. Anything else raises the error that the peer raised."""
        headers = {"Authorization": f"Bearer {self.token()}"} | (headers or {})
        try:
            async with self._session.request(
                method, self.url + path, headers=headers, allow_redirects=False, **options
            ) as response:
                if most_bytes and not 0 < (response.content_length or 0) <= most_bytes:
                    raise FleetError(f"{self.url} sent a reply that is not of 1 to {most_bytes} bytes")
                if response.status >= 300:
                    raise error_in(self.url, response.status, await response.read())
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ConnectionLost(f"no answer from {self.url}: {str(error) or 'timed out'}") from error

    @asynccontextmanager
    async def connect(self, path: str, **options: Any) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
        headers = {"Authorization": f"Bearer {self.token()}"}
        stack = AsyncExitStack()
        try:
            yield await stack.enter_async_context(
                self._session.ws_connect(self.url + path, headers=headers, **options)
            )
        except (aiohttp.ClientError, TimeoutError) as error:
            # The error's own words could quote the request's headers.
            raise ConnectionLost(f"no channel to {self.url}: {type(error).__name__}") from None
        finally:
            with suppress(TimeoutError):  # aiohttp would wait for as long as the peer goes on sending.
                async with asyncio.timeout(_PARTING_SECONDS):
                    await stack.aclose()

    async def call[M: Model](
        self, method: str, path: str, reply: type[M], body: Model | None = None, **options: Any
    ) -> M:
        data = body.to_bytes() if body else None
        async with self.open(method, path, data=data, **options) as response:
            return reply.model_validate_json(await response.read())


def error_in(url: str, status: int, body: bytes) -> FleetError:
    """The error that a failed reply stands for."""
    try:
        error = msgspec.json.decode(body)["error"]
        return Failure(reason=error["code"], message=error["message"]).to_error()
    except (ValueError, LookupError, TypeError, RecursionError):
        # Not one of ours: an ingress with nothing behind it, or a wrong URL.
        kind = ConnectionLost if status in (502, 503, 504) else FleetError
        return kind(f"{url} answered {status}: {body[:200].decode(errors='replace')}")
