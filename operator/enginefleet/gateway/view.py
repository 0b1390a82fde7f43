"""What the gateway knows about its fleet, and the lease under which it trusts that knowledge."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

import aiohttp

from enginefleet.api.agent import LEASE_SECONDS
from enginefleet.api.base import Json
from enginefleet.api.errors import FleetError, UnavailableError
from enginefleet.api.fleet import EngineFleet
from enginefleet.api.names import Names
from enginefleet.api.revision import Stamp
from enginefleet.kube.client import PODS, Kind, Kube, KubeError
from enginefleet.kube.mirror import mirror
from enginefleet.transport.agents import AgentLink, AgentLinks
from enginefleet.transport.waiting import Changes, Gathering, race

_GATHERING_SECONDS = 40e-6
"""For each agent."""


class View:
    def __init__(
        self, kube: Kube, session: aiohttp.ClientSession, token: Callable[[], str], namespace: str, name: str
    ) -> None:
        self.kube = kube
        self.token = token
        self.namespace = namespace
        self.name = name
        self.changes = Changes()
        self.agents = AgentLinks(session, token, self._learn)
        self.fleet: EngineFleet | None = None
        self.floor = 0
        self._pods: list[Json] | None = None
        self._is_followed = False
        self._telling = Gathering(self._tell)
        self._lease_ends = 0.0
        self._lease_wanted = asyncio.Event()

    @property
    def is_ready(self) -> bool:
        return self.fleet is not None and self._pods is not None

    async def run(self) -> None:
        fleets, pods = Kind.of(EngineFleet).path(self.namespace), PODS.path(self.namespace)
        try:
            await race(
                mirror(self.kube, fleets, self._on_fleets, fieldSelector=f"metadata.name={self.name}"),
                mirror(self.kube, pods, self._on_pods, labelSelector=Names(self.name).agent_selector),
                self._keep_lease(),
            )
        finally:
            await self.agents.close()

    async def read_fleet(self) -> EngineFleet:
        """The fleet as the API server has it now."""
        if fleet := await self.kube.read(EngineFleet, self.namespace, self.name):
            return fleet
        raise UnavailableError(f"fleet {self.name} has been deleted")

    def has_lease(self) -> bool:
        """Whether requests may go to the serving engines now. Asking keeps the lease alive."""
        left = self._lease_ends - time.monotonic()
        if left < LEASE_SECONDS / 2:
            self._lease_wanted.set()
        return left > 0

    def serving(self) -> list[AgentLink]:
        return [
            link
            for link in self.agents
            if (state := link.state) and state.serving and state.live and state.live.serial >= self.floor
        ]

    def stamps(self) -> list[Stamp]:
        """What the engines have loaded, in rotation or not."""
        return [link.state.live for link in self.agents if link.state and link.state.live]

    def why_not_serving(self) -> str:
        if self.serving():
            return (
                "the gateway reaches neither all engines nor the API server, so it cannot confirm the version"
            )
        ready = self.fleet and self.fleet.status.condition("Ready")
        return (
            f"{ready.reason}: {ready.message}"
            if ready and ready.status == "False"
            else "no engine is serving"
        )

    def _on_fleets(self, bodies: list[Json]) -> None:
        # When the fleet is deleted, its last state stays for the requests that are still running.
        if bodies:
            before, self.fleet = self.fleet, EngineFleet.model_validate(bodies[0])
            self.floor = max(self.floor, self.fleet.status.weights.floor)
            self._is_followed &= before is not None and before.metadata.uid == self.fleet.metadata.uid
            self._telling.now()

    def _on_pods(self, pods: list[Json]) -> None:
        self._pods, self._is_followed = pods, False
        self._tell_soon()

    def _learn(self, link: AgentLink) -> None:
        self.floor = max(self.floor, link.state.floor if link.state else 0)
        self._tell_soon()

    def _tell_soon(self) -> None:
        """Whoever is told looks at all agents, so the news of a large fleet is gathered for a moment."""
        self._telling.soon(len(self.agents) * _GATHERING_SECONDS)

    def _tell(self) -> None:
        if self.fleet and self._pods is not None and not self._is_followed:
            self._is_followed = True
            self.agents.follow([pod for pod in self._pods if self.fleet.owns(pod)])
        self.changes.notify()

    async def _keep_lease(self) -> None:
        while True:
            await self._lease_wanted.wait()
            asked = time.monotonic()
            # The agents' word is the weaker, since the operator may have lost all that this gateway knows.
            if (
                await self._hear_api_server(LEASE_SECONDS / 8)
                or await self._hear_all_agents()
                or await self._hear_api_server(LEASE_SECONDS)
            ):
                self._lease_ends = asked + LEASE_SECONDS
            else:
                await asyncio.sleep(0.2)
            self._lease_wanted.clear()
            self.changes.notify()

    async def _hear_all_agents(self) -> bool:
        links = list(self.agents)
        if not links or not all(link.state for link in links):
            return False
        answers = await asyncio.gather(
            *(link.refresh(LEASE_SECONDS / 4) for link in links), return_exceptions=True
        )
        return not any(isinstance(answer, BaseException) for answer in answers)

    async def _hear_api_server(self, seconds: float) -> bool:
        with suppress(KubeError, FleetError, TimeoutError):
            fleet = await asyncio.wait_for(self.read_fleet(), seconds)
            self.floor = max(self.floor, fleet.status.weights.floor)
            return True
        return False
