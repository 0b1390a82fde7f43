"""Following the state of a fleet's agents, as both the operator and the gateway do."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from typing import Any

import aiohttp
from pydantic import ValidationError

from enginefleet.api.agent import GOAL_PATH, HEARTBEAT_SECONDS, STATE_PATH, AgentState, Goal
from enginefleet.api.base import Json
from enginefleet.api.errors import FleetError
from enginefleet.api.names import AGENT_PORT, NODE_RANK_LABEL
from enginefleet.transport.calls import ConnectionLost, Peer, http_url, limit
from enginefleet.transport.waiting import Requests, cancel

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 5.0
_MAX_STATE_BYTES = 512 << 10
_BYTES_A_SECOND, _STATES_A_SECOND, _BURST_SECONDS = 256 << 10, 100, 5


def agent_url(pod: Json) -> str | None:
    status = pod.get("status", {})
    if pod.get("spec", {}).get("hostNetwork"):
        return None  # Not one of ours, and its address is a node's.
    if "podIP" not in status or status.get("phase") in ("Succeeded", "Failed"):
        return None
    return http_url(status["podIP"], AGENT_PORT)


class AgentLink:
    """One agent's latest state: None while it does not answer."""

    def __init__(self, name: str, peer: Peer, on_change: Callable[[], None]) -> None:
        self.name = name
        self.peer = peer
        self.state: AgentState | None = None
        self.requests = Requests()
        self.tried = asyncio.Event()
        self._on_change = on_change
        self._cost = 0.0
        self._task = asyncio.create_task(self._follow())

    async def refresh(self, seconds: float) -> AgentState:
        state = await self._ask("GET", STATE_PATH, seconds)
        self._accept(state)
        return state

    async def set_goal(self, goal: Goal) -> None:
        try:
            state = await self._ask(
                "PUT", GOAL_PATH, _PATIENCE_SECONDS, data=goal.model_dump_json(exclude_none=True).encode()
            )
        except FleetError as error:
            self._lose(error)
        else:
            self._accept(state)

    def close(self) -> asyncio.Task[None]:
        self._task.cancel()
        self.requests.interrupt(ConnectionLost(f"engine {self.name} is gone"))
        return self._task

    async def _ask(self, method: str, path: str, seconds: float, **options: Any) -> AgentState:
        """Whoever may create pods can answer here, so an answer may take only so much memory and time."""
        async with self.peer.open(
            method,
            path,
            timeout=limit(seconds),
            most_bytes=_MAX_STATE_BYTES,
            auto_decompress=False,
            **options,
        ) as response:
            body = await response.read()
        self._cost = max(len(body) / _BYTES_A_SECOND, 1 / _STATES_A_SECOND)
        try:
            return AgentState.model_validate_json(body)
        except ValidationError:
            raise FleetError(f"{self.peer.url} did not answer as an agent does") from None

    async def _follow(self) -> None:
        pause, paid_until = 0.1, 0.0
        while True:
            paid_until = max(paid_until, time.monotonic()) + self._cost
            if (early := paid_until - _BURST_SECONDS - time.monotonic()) > 0:
                await asyncio.sleep(early)
            known = {"run": self.state.run, "after": self.state.sequence} if self.state else {}
            seconds = _PATIENCE_SECONDS + (HEARTBEAT_SECONDS if known else 0)
            try:
                state = await self._ask("GET", STATE_PATH, seconds, params=known)
            except FleetError as error:
                self._lose(error)
                await asyncio.sleep(pause)
                pause = min(pause * 1.5, 1.0)
            else:
                self._accept(state)
                pause = 0.1

    def _accept(self, state: AgentState) -> None:
        self.tried.set()
        if self.state is None or state.run != self.state.run or state.sequence > self.state.sequence:
            self.state = state
            self._on_change()

    def _lose(self, error: Exception) -> None:
        self.tried.set()
        if self.state is not None:
            log.info("engine %s: %.500s", self.name, error)
            # An agent that stops gracefully has finished its replies, but their last bytes may be on the way.
            if not self.state.draining:
                self.requests.interrupt(ConnectionLost(f"engine {self.name} stopped answering"))
            self.state = None
            self._on_change()


class AgentLinks:
    """A link for the store and for each engine's leader, once they have an address."""

    def __init__(
        self, session: aiohttp.ClientSession, token: Callable[[], str], on_change: Callable[[], None]
    ) -> None:
        self._session = session
        self._token = token
        self._on_change = on_change
        self._links: dict[str, AgentLink] = {}

    def __iter__(self) -> Iterator[AgentLink]:
        return iter(self._links.values())

    def get(self, uid: str) -> AgentLink | None:
        return self._links.get(uid)

    def follow(self, pods: list[Json]) -> None:
        leaders = (pod for pod in pods if pod["metadata"]["labels"].get(NODE_RANK_LABEL, "0") == "0")
        wanted = {pod["metadata"]["uid"]: (pod["metadata"]["name"], agent_url(pod)) for pod in leaders}
        for uid, link in list(self._links.items()):
            if wanted.get(uid) != (link.name, link.peer.url):
                self._links.pop(uid).close()
        for uid, (name, url) in wanted.items():
            if url and uid not in self._links:
                self._links[uid] = AgentLink(name, Peer(self._session, url, self._token), self._on_change)

    async def close(self) -> None:
        links, self._links = self._links, {}
        await cancel(*(link.close() for link in links.values()))
