"""The agent's end of the link that the operator and each gateway hold: goals come in, and states go out."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from aiohttp import WSMsgType, web

from enginefleet.api import agent as protocol
from enginefleet.api.errors import FleetError
from enginefleet.transport import serving
from enginefleet.transport.waiting import Changes, race

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Link:
    state: Callable[[], protocol.AgentState]
    """The same object for as long as nothing has changed."""
    set_goal: Callable[[protocol.Goal], None]
    changes: Changes
    accepts: Callable[[str], bool]
    """A link outlasts a rotation, so its token is checked again and again."""

    def routes(self) -> list[web.RouteDef]:
        return [web.get(protocol.LINK_PATH, self.connect), web.get(protocol.STATE_PATH, self.tell_once)]

    async def tell_once(self, _: web.Request) -> web.Response:
        return serving.reply(self.state())

    async def connect(self, request: web.Request) -> web.WebSocketResponse:
        socket, token = web.WebSocketResponse(compress=False), serving.credentials(request)[1]
        await socket.prepare(request)
        with suppress(ConnectionError):
            await race(self._take_goals(socket, token), self._tell_states(socket, token))
        return socket

    async def _take_goals(self, socket: web.WebSocketResponse, token: str) -> None:
        try:
            while (frame := await socket.receive()).type is WSMsgType.BINARY and self.accepts(token):
                self.set_goal(serving.decode(frame.data, protocol.Goal))
        except FleetError as error:
            log.warning("a goal is refused: %s", error)

    async def _tell_states(self, socket: web.WebSocketResponse, token: str) -> None:
        told = None

        def news() -> protocol.AgentState | None:
            return None if (state := self.state()) is told else state

        while True:
            # All agents beat at once by the clock, so that an operator wakes once for many of them.
            pause = protocol.HEARTBEAT_SECONDS - time.time() % protocol.HEARTBEAT_SECONDS
            state = await self.changes.within(max(pause, 0.01), news)
            if not self.accepts(token):
                return
            told = state or told
            await socket.send_bytes(state.to_bytes() if state else protocol.HEARTBEAT)
