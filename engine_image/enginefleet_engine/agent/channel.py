"""Where requests come in: over each gateway's channel, or singly over HTTP, to try one engine."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import msgspec
from aiohttp import web

from enginefleet.api import channel as wire
from enginefleet.api.agent import MIN_SERIAL_HEADER
from enginefleet.api.errors import FleetError, NotFoundError
from enginefleet.transport import serving
from enginefleet.transport.channel import SOCKET_OPTIONS, Channel
from enginefleet.transport.waiting import cancel, race

log = logging.getLogger(__name__)

_DECODE = msgspec.msgpack.Decoder(list[wire.ToAgent]).decode
_LOAD_SECONDS = 0.25


@dataclass(eq=False)
class _Gateway:
    channel: Channel[wire.ToAgent, wire.ToGateway]
    token: str
    tasks: dict[int, asyncio.Task[None]] = field(default_factory=dict)
    samples: int = 0
    waited: float = 0
    steps: int = 0


class Channels:
    def __init__(self, answers: Mapping[str, wire.Answer], accepts: Callable[[str], bool]) -> None:
        self._accepts = accepts
        self._answers = answers
        self._gateways: set[_Gateway] = set()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get(wire.CHANNEL_PATH, self._connect),
            *(web.post(path, self._answer_one) for path in self._answers),
        ]

    async def _connect(self, request: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse(compress=False, **SOCKET_OPTIONS)
        await socket.prepare(request)
        gateway = _Gateway(Channel(socket, _DECODE), serving.credentials(request)[1])

        async def receive(messages: list[wire.ToAgent]) -> None:
            for message in messages:
                self._receive(gateway, message)

        self._gateways.add(gateway)
        try:
            await race(gateway.channel.run(receive), self._tell_load(gateway))
        finally:
            self._gateways.remove(gateway)
            await cancel(*gateway.tasks.values())
        return socket

    def _receive(self, gateway: _Gateway, message: wire.ToAgent) -> None:
        match message:
            case wire.Call():
                gateway.tasks[message.number] = asyncio.create_task(self._answer(gateway, message))
            case wire.Cancel():
                if task := gateway.tasks.pop(message.number, None):
                    task.cancel()
            case wire.Running():
                gateway.samples = message.samples
            case wire.Renew():
                gateway.token = message.token
            case wire.Abort():
                for other in self._gateways - {gateway}:
                    other.channel.send(message)

    async def _answer(self, gateway: _Gateway, call: wire.Call) -> None:
        send, last = gateway.channel.send, 0.0

        def report(part: wire.Part, steps: int) -> None:
            nonlocal last
            if part.events or part.progress or part.finished:
                send(part)
            if steps:
                now = time.monotonic()
                if last:  # The first part has waited for the prompt too.
                    gateway.waited += now - last
                    gateway.steps += steps
                last = now

        try:
            if call.path not in self._answers:
                raise NotFoundError(f"this engine's image has no route {call.path}")
            send(wire.Done(call.number, await self._answers[call.path](call, report)))
        except FleetError as error:
            send(wire.Failed(call.number, **dict(error.to_failure())))
        except Exception as error:
            log.exception("%s failed", call.path, extra={"request_id": call.id})
            send(wire.Failed(call.number, FleetError.code(), f"the agent failed: {type(error).__name__}"))
        finally:
            gateway.tasks.pop(call.number, None)

    async def _tell_load(self, gateway: _Gateway) -> None:
        """Until its token is revoked."""
        told = 0
        while self._accepts(gateway.token):
            await asyncio.sleep(_LOAD_SECONDS)
            others = sum(other.samples for other in self._gateways if other is not gateway)
            if gateway.steps or others != told:
                gateway.channel.send(
                    wire.Load(others, gateway.waited / gateway.steps if gateway.steps else None)
                )
                told, gateway.waited, gateway.steps = others, 0, 0

    async def _answer_one(self, request: web.Request) -> web.StreamResponse:
        call = wire.Call(
            0, request.path, await request.read(), int(request.headers.get(MIN_SERIAL_HEADER, 0))
        )
        parts: asyncio.Queue[bytes | None] = asyncio.Queue()

        def report(part: wire.Part, _: int) -> None:
            if part.events:
                parts.put_nowait(part.events)

        answering = asyncio.ensure_future(self._answers[call.path](call, report))
        answering.add_done_callback(lambda _: parts.put_nowait(None))
        stream = None
        try:
            while events := await parts.get():
                stream = await serving.begin_stream(request) if stream is None else stream
                await stream.write(events)
            body = answering.result()
        finally:
            await cancel(answering)
        return web.Response(body=body, content_type="application/json") if stream is None else stream
