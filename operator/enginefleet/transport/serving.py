"""What the gateway's and the agent's HTTP servers share: tokens, errors, streams, start and stop."""

import asyncio
import base64
import hmac
import os
import resource
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp
import msgspec
import uvloop
from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ValidationError

from enginefleet.api import errors
from enginefleet.api.base import Json, Model, describe
from enginefleet.api.names import POD_IP_ENV, TLS_ENV, TOKENS_ENV, Token
from enginefleet.transport import logs, metrics, tls

MAX_BODY_BYTES = 32 << 20
HEADERS = web.RequestKey("headers", dict[str, str])
"""For the reply, even if that is an error."""
_STREAM = web.RequestKey("stream", web.StreamResponse)
EVENT_STREAM = "text/event-stream"
_terminated = asyncio.Event()


class Tokens:
    """The mounted token Secret. It is read again every second, because the kubelet updates it in place."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._read: dict[Token, tuple[float, list[bytes]]] = {}

    @classmethod
    def mounted(cls) -> "Tokens":
        return cls(Path(os.environ[TOKENS_ENV]))

    def _accepted(self, kind: Token) -> list[bytes]:
        """Several during a rotation. The first is the one to send."""
        now = time.monotonic()
        if kind not in self._read or now - self._read[kind][0] > 1:
            self._read[kind] = now, (self._folder / kind).read_bytes().split()
        return self._read[kind][1]

    def internal(self) -> str:
        return self._accepted("internal")[0].decode()

    def presented(self, request: web.Request, kind: Token) -> bool:
        return self.accepts(credentials(request)[1], kind)

    def accepts(self, text: str, kind: Token) -> bool:
        given = text.encode(errors="surrogatepass")
        for token in self._accepted(kind):  # noqa: SIM110 (a generator would cost more than the rest)
            if hmac.compare_digest(given, token):
                return True
        return False


def credentials(request: web.Request) -> tuple[str, str]:
    """The user and the token. A client with no setting for a token takes it as the password in its URL."""
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            user, _, password = base64.b64decode(given).decode().partition(":")
            return user, password
    return "", given.strip() if scheme.lower() == "bearer" else ""


def application(
    authorize: Callable[[web.Request], None],
    ready: Callable[[], bool],
    scrape: Callable[[], Awaitable[bytes]] = metrics.registered,
) -> web.Application:
    """An application in which everything but the probes and the metrics passes through `authorize`."""

    async def measures(_: web.Request) -> web.Response:
        return web.Response(body=await scrape(), headers={"Content-Type": metrics.CONTENT_TYPE})

    async def livez(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def readyz(_: web.Request) -> web.Response:
        return web.Response(text="ok") if ready() else web.Response(status=503, text="not ready")

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.match_info.handler not in (livez, readyz, measures):
                authorize(request)
            return await handler(request)
        except errors.FleetError as error:
            return await _report(request, error)
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed):
            return await _report(request, errors.NotFoundError(f"no route {request.method} {request.path}"))
        except web.HTTPRequestEntityTooLarge:
            return await _report(request, errors.TooLargeError(f"the body is over {MAX_BODY_BYTES} bytes"))
        except ConnectionResetError:
            if request.transport and not request.transport.is_closing():
                raise
            return web.Response(status=499)  # The caller has given up, as on a process that was frozen.

    app = web.Application(middlewares=[guard], client_max_size=MAX_BODY_BYTES)
    app.add_routes([web.get("/livez", livez), web.get("/readyz", readyz), web.get(metrics.PATH, measures)])
    return app


async def _report(request: web.Request, error: errors.FleetError) -> web.StreamResponse:
    if _STREAM not in request:
        headers = {"Retry-After": f"{error.retry_after:.0f}"} if error.retry_after else {}
        headers |= request.get(HEADERS, {})
        return web.json_response(error.to_json(), status=error.status, headers=headers)
    stream = request[_STREAM]
    with suppress(ConnectionError):
        await stream.write(b"data: " + msgspec.json.encode(error.to_json()) + b"\n\n")
    return stream


async def parse[M: Model](request: web.Request, kind: type[M]) -> M:
    return decode(await request.read(), kind)


def decode[M: Model](body: bytes, kind: type[M]) -> M:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        raise errors.InvalidRequestError(describe(error)) from None


def decode_openai(body: bytes, models: Sequence[str]) -> Json:
    """A request for one of these models; by default, for the first."""
    try:
        fields = msgspec.json.decode(body, type=Json)
    except (ValueError, RecursionError) as error:
        raise errors.InvalidRequestError(f"the body is not a JSON object: {error}") from None
    check_model(fields.setdefault("model", models[0]), models)
    return fields


def check_model(model: object, models: Sequence[str]) -> None:
    if model not in models:
        raise errors.NotFoundError(
            f"there is no model {str(model)[:200]!r}; this fleet serves {', '.join(map(repr, models))}"
        )


def reply(body: Model) -> web.Response:
    return web.Response(body=body.to_bytes(), content_type="application/json")


async def begin_stream(request: web.Request) -> web.StreamResponse:
    # The last asks nginx, the usual ingress, to pass each event on at once.
    headers = {"Content-Type": EVENT_STREAM, "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    stream = request[_STREAM] = web.StreamResponse(headers=headers | request.get(HEADERS, {}))
    await stream.prepare(request)
    return stream


async def events_of(upstream: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """One or more whole server-sent events at a time."""
    partial = b""
    async for chunk in upstream.content.iter_any():
        events, separator, partial = (partial + chunk).replace(b"\r\n", b"\n").rpartition(b"\n\n")
        if separator:
            yield events + separator


@asynccontextmanager
async def listening(
    app: web.Application, port: int, *, grace_seconds: float, host: str | None = None
) -> AsyncIterator[None]:
    """Serve, by default on the pod's address. A client that disconnects cancels its handler and its work."""
    host = os.environ[POD_IP_ENV] if host is None else host
    context = tls.server_context(Path(folder)) if (folder := os.environ.get(TLS_ENV)) else None
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=grace_seconds)
    await runner.setup()
    try:
        await web.TCPSite(runner, host or None, port, backlog=4096, ssl_context=context).start()
        yield
    finally:
        await runner.cleanup()


def heed_signals() -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, _terminated.set)


def run(main: Callable[[Callable[[], Awaitable[object]]], Coroutine[object, object, None]]) -> None:
    """Run a process's `main`, giving it a way to wait for SIGTERM."""
    logs.log_as_json()
    # Each engine and each stream takes a socket, and a container may start with a soft limit of 1,024.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)

    async def start() -> None:
        heed_signals()
        await main(_terminated.wait)

    uvloop.run(start())
