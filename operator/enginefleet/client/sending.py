"""The one step of a request that touches the network, which users can replace."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import aiohttp

from enginefleet.transport.calls import limit


class HttpRequest(NamedTuple):
    method: str
    url: str
    headers: Mapping[str, str]
    body: bytes | None
    timeout: float


class HttpReply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


class Transport(Protocol):
    async def __call__(self, request: HttpRequest, /) -> HttpReply:
        """Raises OSError, which TimeoutError is one of, if no whole reply comes."""


async def send(session: aiohttp.ClientSession, request: HttpRequest) -> HttpReply:
    method, url, headers, body, seconds = request
    try:
        async with session.request(
            method, url, headers=headers, data=body, allow_redirects=False, timeout=limit(seconds)
        ) as response:
            return HttpReply(response.status, response.headers, await response.read())
    except aiohttp.ClientError as error:
        raise ConnectionError(str(error)) from error
