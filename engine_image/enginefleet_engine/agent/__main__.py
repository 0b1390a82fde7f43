"""The command of an engine's container, and of the store's."""

import logging
import os
from collections.abc import Awaitable, Callable
from pathlib import Path

from aiohttp import web

from enginefleet.api import names
from enginefleet.api.agent import DRAIN_SECONDS, EngineConfig
from enginefleet.api.errors import UnauthorizedError, UnavailableError
from enginefleet.transport import serving
from enginefleet.transport.calls import new_session
from enginefleet.transport.waiting import race
from enginefleet_engine.agent.agent import Agent
from enginefleet_engine.agent.control import Control
from enginefleet_engine.agent.inference import Inference

log = logging.getLogger("enginefleet_engine.agent")


async def main(terminated: Callable[[], Awaitable[object]]) -> None:
    config = EngineConfig.model_validate_json(text) if (text := os.environ.get(names.ENGINE_ENV)) else None
    tokens = serving.Tokens.mounted()

    def authorize(request: web.Request) -> None:
        if not tokens.presented(request, "internal"):
            raise UnauthorizedError("an engine answers only its own fleet; send requests to the gateway")

    async with new_session() as session:
        staging = Path(os.environ[names.STAGING_ENV])
        agent = Agent(config, os.environ[names.POD_IP_ENV], staging, session, tokens.internal)

        async def drain_when_terminated() -> None:
            await terminated()
            log.info("stopping after %d running requests", len(agent.gate.requests))
            agent.gate.draining = True
            agent.context.changes.notify()
            await agent.gate.requests.drain(DRAIN_SECONDS, UnavailableError("the engine's pod was deleted"))

        app = serving.application(authorize, ready=lambda: agent.is_ready)
        app.add_routes(Control(agent).routes())
        if config:
            app.add_routes(Inference(agent.gate, config.model_name).routes())
        async with serving.listening(app, names.AGENT_PORT, grace_seconds=0.5):
            await race(agent.run(), drain_when_terminated())


if __name__ == "__main__":
    serving.run(main)
