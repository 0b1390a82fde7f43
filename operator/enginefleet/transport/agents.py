"""Following the state of a fleet's agents, as both the operator and the gateway do."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NoReturn

import aiohttp
from pydantic import ValidationError

from enginefleet.api.agent import HEARTBEAT, HEARTBEAT_SECONDS, LINK_PATH, STATE_PATH, AgentState, Goal
from enginefleet.api.base import Json
from enginefleet.api.errors import FleetError
from enginefleet.api.names import AGENT_PORT, NODE_RANK_LABEL
from enginefleet.transport.calls import ConnectionLost, Peer, http_url, limit
from enginefleet.transport.waiting import Changes, Requests, cancel

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 5.0
_FIRST_PAUSE_SECONDS = 0.1
_MAX_STATE_BYTES = 512 << 10
_BYTES_A_SECOND, _STATES_A_SECOND, _BURST_SECONDS = 256 << 10, 250, 5


def agent_url(pod: Json) -> str | None:
    status = pod.get("status", {})
    if pod.get("spec", {}).get("hostNetwork"):
        return None  # Not one of ours, and its address is a node's.
    if "podIP" not in status or status.get("phase") in ("Succeeded", "Failed"):
        return None
    return http_url(status["podIP"], AGENT_PORT)


class AgentLink:
    """One agent's latest state: None while it does not answer.

    Whoever may create pods can answer here, so an agent may take only so much memory and time.
    """

    def __init__(self, name: str, peer: Peer, on_change: "Callable[[AgentLink], None]") -> None:
        self.name = name
        self.peer = peer
        self.state: AgentState | None = None
        self.requests = Requests()
        self.tried = asyncio.Event()
        self._on_change = on_change
        self._changes = Changes()
        self._socket: aiohttp.ClientWebSocketResponse | None = None
        self._paid_until = 0.0
        self._task = asyncio.create_task(self._follow())

    async def refresh(self, seconds: float) -> None:
        """Hear the state as it is now."""
        async with self.peer.open(
            "GET", STATE_PATH, timeout=limit(seconds), most_bytes=_MAX_STATE_BYTES, auto_decompress=False
        ) as response:
            self._accept(self._decode(await response.read()))

    async def set_goal(self, goal: Goal) -> None:
        """Returns when the agent follows it, or counts as silent."""

        sent_on = None

        def is_settled() -> bool:
            return self.state is None or (self.state.goal, self.state.term) == (goal.id, goal.term)

        try:
            async with asyncio.timeout(_PATIENCE_SECONDS):
                while not is_settled():
                    # A link that is renewed meanwhile may have dropped it.
                    if self._socket and self._socket is not sent_on:
                        sent_on = self._socket
                        with suppress(ConnectionError):
                            await sent_on.send_bytes(goal.to_bytes())
                    else:
                        await self._changes.next()
        except TimeoutError:
            self._lose(ConnectionLost("it did not take its goal"))

    def close(self) -> asyncio.Task[None]:
        self._task.cancel()
        self.requests.interrupt(ConnectionLost(f"engine {self.name} is gone"))
        return self._task

    async def _follow(self) -> NoReturn:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            began = time.monotonic()
            try:
                await self._listen()
            except (FleetError, TimeoutError) as error:
                self._lose(error)
                pause = min(pause * 1.5, 1.0) if time.monotonic() < began + 1 else _FIRST_PAUSE_SECONDS
                await asyncio.sleep(pause)
            await asyncio.sleep(self._paid_until - _BURST_SECONDS / 2 - time.monotonic())

    async def _listen(self) -> None:
        """Returns when the token has been rotated, or the agent has said too much."""
        token, state, loop = self.peer.token(), None, asyncio.get_running_loop()
        async with (
            asyncio.timeout(_PATIENCE_SECONDS) as silence,
            self.peer.connect(LINK_PATH, max_msg_size=_MAX_STATE_BYTES, autoping=False) as socket,
        ):
            self._socket = socket
            self._changes.notify()
            try:
                while (frame := await socket.receive()).type is aiohttp.WSMsgType.BINARY:
                    # Moving a timer costs more than the rest, so it is not done for every frame.
                    if (due := loop.time() + HEARTBEAT_SECONDS + _PATIENCE_SECONDS) > (
                        silence.when() or 0
                    ) + 1:
                        silence.reschedule(due)
                    state = state if state and frame.data == HEARTBEAT else self._decode(frame.data)
                    self._accept(state)
                    if not self._pay(len(frame.data)) or self.peer.token() != token:
                        return
            finally:
                self._socket = None
        if self.peer.token() == token:
            raise ConnectionLost("it has ended the link")

    def _pay(self, size: int) -> bool:
        now = time.monotonic()
        self._paid_until = max(self._paid_until, now) + max(size / _BYTES_A_SECOND, 1 / _STATES_A_SECOND)
        return self._paid_until < now + _BURST_SECONDS

    def _decode(self, body: bytes) -> AgentState:
        try:
            return AgentState.model_validate_json(body)
        except ValidationError:
            raise FleetError(f"{self.peer.url} did not answer as an agent does") from None

    def _accept(self, state: AgentState) -> None:
        if self.state is None or state.run != self.state.run or state.sequence > self.state.sequence:
            self._show(state)

    def _lose(self, error: Exception) -> None:
        self.tried.set()
        if self.state is not None:
            log.info("engine %s: %.500s", self.name, str(error) or "no heartbeat")
            # An agent that stops gracefully has finished its replies, but their last bytes may be on the way.
            if not self.state.draining:
                self.requests.interrupt(ConnectionLost(f"engine {self.name} stopped answering"))
            self._show(None)

    def _show(self, state: AgentState | None) -> None:
        self.state = state
        self.tried.set()
        self._changes.notify()
        self._on_change(self)


class AgentLinks:
    """A link for the store and for each engine's leader, once they have an address."""

    def __init__(
        self, session: aiohttp.ClientSession, token: Callable[[], str], on_change: Callable[[AgentLink], None]
    ) -> None:
        self._session = session
        self._token = token
        self._on_change = on_change
        self._links: dict[str, AgentLink] = {}
        self._pods: dict[int, Json] = {}

    def __iter__(self) -> Iterator[AgentLink]:
        return iter(self._links.values())

    def __len__(self) -> int:
        return len(self._links)

    def get(self, uid: str) -> AgentLink | None:
        return self._links.get(uid)

    def follow(self, pods: list[Json]) -> None:
        """A pod that has changed must be a new object."""
        before, self._pods = self._pods, {id(pod): pod for pod in pods}
        changed = [pod for key, pod in self._pods.items() if key not in before]
        leaders = (pod for pod in changed if pod["metadata"]["labels"].get(NODE_RANK_LABEL, "0") == "0")
        wanted = {pod["metadata"]["uid"]: (pod["metadata"]["name"], agent_url(pod)) for pod in leaders}
        for uid in [pod["metadata"]["uid"] for key, pod in before.items() if key not in self._pods]:
            if (link := self._links.get(uid)) and wanted.get(uid) != (link.name, link.peer.url):
                self._links.pop(uid).close()
        for uid, (name, url) in wanted.items():
            if url and uid not in self._links:
                self._links[uid] = AgentLink(name, Peer(self._session, url, self._token), self._on_change)

    async def close(self) -> None:
        links, self._links, self._pods = self._links, {}, {}
        await cancel(*(link.close() for link in links.values()))
