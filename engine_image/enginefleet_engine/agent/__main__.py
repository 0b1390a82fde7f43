"""The command of an engine's container, and of the store's."""

import os
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from aiohttp import web

from enginefleet.api import names
from enginefleet.api.agent import EngineConfig
from enginefleet.api.channel import Answer
from enginefleet.api.errors import UnauthorizedError
from enginefleet.transport import serving
from enginefleet.transport.calls import Peer, new_session
from enginefleet.transport.waiting import race
from enginefleet.weights.store import Store
from enginefleet_engine.agent import metrics
from enginefleet_engine.agent.agent import Agent
from enginefleet_engine.agent.channel import Channels
from enginefleet_engine.agent.context import Context
from enginefleet_engine.agent.control import Control
from enginefleet_engine.agent.follower import Follower
from enginefleet_engine.agent.inference import Inference
from enginefleet_engine.agent.native import Native
from enginefleet_engine.agent.stock import Stock


async def main(terminated: Callable[[], Awaitable[object]]) -> None:
    config = EngineConfig.model_validate_json(text) if (text := os.environ.get(names.ENGINE_ENV)) else None
    tokens = serving.Tokens.mounted()
    accepts = partial(tokens.accepts, kind="internal")

    def authorize(request: web.Request) -> None:
        if not tokens.presented(request, "internal"):
            raise UnauthorizedError("an engine answers only its own fleet; send requests to the gateway")

    async with new_session() as session:
        store = Store(Path(os.environ[names.STAGING_ENV]))
        context = Context(
            os.environ[names.POD_IP_ENV], store, lambda url: Peer(session, url, tokens.internal)
        )
        agent: Agent | Follower
        if config and os.environ[names.NODE_RANK_ENV] != "0":
            agent = Follower(config, context, session)
            routes, scrape = agent.routes(), partial(metrics.scrape, store)
        else:
            agent = Agent(config, context, session)
            answers: dict[str, Answer] = {}
            routes, scrape = Control(agent, accepts).routes(), partial(metrics.scrape, store, agent)
            if config and agent.supervisor:
                answers = (
                    Inference(agent.gate, config, context).answers() | Native(agent.gate, config).answers()
                )
                routes += Stock(agent.supervisor, context).routes()
            routes += Channels(answers, accepts).routes()

        async def drain_when_terminated() -> None:
            await terminated()
            await agent.drain()

        app = serving.application(authorize, ready=lambda: agent.is_ready, scrape=scrape)
        app.add_routes(routes)
        async with serving.listening(app, names.AGENT_PORT, grace_seconds=0.5):
            await race(agent.run(), drain_when_terminated())


if __name__ == "__main__":
    # The agent reads tokenizers with transformers, which would import torch: 7 s and 230 MiB.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    serving.run(main)
