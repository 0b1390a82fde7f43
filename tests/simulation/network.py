"""Calls between processes, in place of aiohttp's sockets. Links can be slow or cut."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial

import aiohttp
from multidict import MultiDict

from enginefleet.api.errors import FleetError, UnauthorizedError
from tests.simulation.loop import CURRENT


@dataclass
class Message:
    """As much of aiohttp's requests and responses as the product's handlers and calls use."""

    content: bytes | None
    status: int = 200
    headers: dict | None = None
    query: MultiDict | None = None
    match_info: dict | None = None

    @property
    def content_length(self):
        return len(self.content)

    async def read(self):
        return self.content


class Socket:
    """One end of a WebSocket, in place of both of aiohttp's classes."""

    def __init__(self, **_):
        self._frames = asyncio.Queue()

    def join(self, other, lag, go_on=lambda _: None):
        self._other, self._lag, self._go_on = other, lag, go_on

    async def prepare(self, request):
        request.content(self)

    async def send_bytes(self, data):
        self._go_on("before")
        self._send(data)
        self._go_on("after")

    def close(self):
        self._send(None)

    def _send(self, data):
        now = asyncio.get_running_loop().time()
        self._other._frames.put_nowait((now + self._lag(), data))

    async def receive(self):
        arrival, data = await self._frames.get()
        if (wait := arrival - asyncio.get_running_loop().time()) > 0:
            await asyncio.sleep(wait)
        return aiohttp.WSMessage(aiohttp.WSMsgType.BINARY if data else aiohttp.WSMsgType.CLOSED, data, None)


class Server:
    def __init__(self, process, routes, token):
        self.process = process
        self.token = token
        self._handlers = {(each.method, each.path.partition("{")[0]): each.handler for each in routes}

    async def handle(self, method, path, request):
        if (method, path) not in self._handlers:
            path, _, digest = path.rpartition("/")
            path, request.match_info = f"{path}/", {"digest": digest}
        try:
            if request.headers["Authorization"] != f"Bearer {self.token}":
                raise UnauthorizedError("not this fleet's token")
            response = await self._handlers[method, path](request)
        except FleetError as error:
            return Message(json.dumps(error.to_json()).encode(), error.status)
        return response if isinstance(response, Socket) else Message(response.body, response.status)


class Network:
    def __init__(self, chance, on_effect):
        self.servers = {}
        self.dark = set()
        """Hosts that neither answer nor refuse."""
        self._chance = chance
        self._on_effect = on_effect
        self._loop = asyncio.get_running_loop()
        self._cuts = {}
        self._delays = {}
        self._longest_delay = 0

    def cut(self, one, other, seconds):
        """What is sent meanwhile arrives when the cut ends, as over TCP. `other` may be "*"."""
        end = max(self._loop.time() + seconds, self._cuts.get((one, other), 0))
        self._cuts[one, other] = self._cuts[other, one] = end

    def slow(self, name, seconds):
        """Each message to or from it may be up to so long on its way: stale answers, and late orders."""
        self._delays[name] = seconds
        self._longest_delay = max(self._longest_delay, seconds)

    def heal(self):
        """Returns the seconds until nothing that a fault held up is on its way."""
        left = max([0, *(end - self._loop.time() for end in self._cuts.values())])
        left += 2 * self._longest_delay
        self._delays.clear()
        return left + 0.1  # It also takes its usual time, and so does the call that it leads to.

    def lag(self, source, destination):
        seconds = 0
        if cuts := self._cuts:
            ends = (cuts.get(each, 0) for each in ((source, destination), (source, "*"), ("*", destination)))
            seconds = max(max(ends) - self._loop.time(), 0)
        if (
            most := self._delays.get(source) or self._delays.get(destination)
        ) and self._chance.random() < 0.4:
            seconds += most * self._chance.random()
        return seconds

    def _flight(self, source, destination):
        return self.lag(source, destination) + 0.004 * self._chance.random()

    async def call(self, destination, serve, seconds, effect=None):
        """`serve` gets a function to answer with. A call with an `effect` arrives even if its caller left."""
        caller, answer = CURRENT.get(), self._loop.create_future()

        def settle(result):
            if not answer.done():
                (answer.set_exception if isinstance(result, Exception) else answer.set_result)(result)

        def reply(result):
            if lag := self.lag(destination, caller.name):
                self._loop.call_later(lag, settle, result)
            else:
                settle(result)

        def arrive():
            if (effect or not answer.done()) and (task := serve(reply)) and not effect:
                answer.add_done_callback(lambda _: task.cancel())

        self._go_on(caller, effect and f"before {effect}")
        self._loop.call_later(self._flight(caller.name, destination), arrive)
        timer = self._loop.call_later(seconds or 1e9, lambda: settle(TimeoutError()))
        try:
            result = await answer
        finally:
            timer.cancel()
        self._go_on(caller, effect and f"after {effect}")
        return result

    def _go_on(self, caller, moment):
        if moment and caller.alive:
            self._on_effect(caller, moment)
        if not caller.alive:
            raise asyncio.CancelledError

    @asynccontextmanager
    async def request(self, method, url, *, headers, data=None, params=(), timeout=None, **_):
        """As `aiohttp.ClientSession.request`."""
        host, path = _split(url)
        query = MultiDict((key, str(value)) for key, value in MultiDict(params).items())
        serve = partial(self._serve, host, method, path, Message(data, headers=headers, query=query))
        effect = f"PUT {path.split('/')[3]} to {host}" if method == "PUT" else None
        yield await self.call(host, serve, timeout and (timeout.total or timeout.sock_read), effect)

    @asynccontextmanager
    async def ws_connect(self, url, *, headers, **_):
        (host, path), caller, near, far = _split(url), CURRENT.get(), Socket(), []

        def go_on(moment):
            self._go_on(caller, f"{moment} a frame to {host}")

        def serve(reply):
            def accept(socket):
                near.join(socket, partial(self._flight, caller.name, host), go_on)
                socket.join(near, partial(self._flight, host, caller.name))
                far.append(socket)
                reply(near)

            def end(result):
                far[0].close() if far else reply(aiohttp.ClientConnectionError(result))

            self._serve(host, "GET", path, Message(accept, headers=headers), end)

        try:
            yield await self.call(host, serve, 5)
        finally:
            if far:
                near.close()

    def _serve(self, host, method, path, request, reply):
        def ended(task):
            if host not in self.dark:
                reply(aiohttp.ServerDisconnectedError() if task.cancelled() else task.result())

        if host in self.dark:
            return None
        if not ((server := self.servers.get(host)) and server.process.alive):
            return reply(aiohttp.ClientConnectionError("refused"))
        task = server.process.start(server.handle(method, path, request))
        task.add_done_callback(ended)
        return task


def _split(url):
    address, _, path = url.removeprefix("http://").partition("/")
    return address.partition(":")[0], f"/{path}"
