"""The real gateway in front of agents at given addresses, with no API server.

As a program: FOLDER_OF_TOKENS ADDRESS MAX_ACTIVE AGENT_ADDRESS...
"""

import random
import sys
from contextlib import asynccontextmanager
from pathlib import Path

from aiohttp import web

from enginefleet.api import names
from enginefleet.api.agent import ExternalConfig
from enginefleet.gateway.__main__ import application
from enginefleet.gateway.external import External
from enginefleet.gateway.inference import Inference
from enginefleet.gateway.view import View
from enginefleet.transport import serving
from enginefleet.transport.calls import new_session
from enginefleet.transport.waiting import race

TOKEN = "inference-token"


def new_subnet():
    """The first three numbers of loopback addresses that no local cluster uses."""
    chance = random.SystemRandom()
    return f"127.{chance.randrange(1, 16)}.{chance.randrange(1, 255)}"


def write_tokens(folder):
    for kind in ("inference", "admin", "internal"):
        (folder / kind).write_text(f"{kind}-token")
    return folder


class FixedView(View):
    def __init__(self, session, tokens, **spec):
        super().__init__(None, session, tokens.internal, "default", "policy")
        spec = {"model": {"source": "hf://a/b"}, "engine": {"type": "vllm"}} | spec
        self._on_fleets([{"metadata": {"name": "policy", "uid": "u"}, "spec": spec}])

    def show(self, addresses):
        owned = {"labels": {}, "ownerReferences": [{"uid": "u"}]}
        self._on_pods(
            [
                {"metadata": {"name": each, "uid": each} | owned, "status": {"podIP": each}}
                for each in addresses
            ]
        )

    async def run(self):
        try:
            await self._keep_lease()
        finally:
            await self.agents.close()

    async def read_fleet(self):
        return self.fleet


@asynccontextmanager
async def gateway(folder, address, agents, provider=None, **spec):
    """Gives the view and the routes. The caller runs both."""
    tokens = serving.Tokens(folder)
    async with new_session() as session:
        view = FixedView(session, tokens, **spec)
        view.show(agents)
        external = provider and External(ExternalConfig(url=provider, model="policy"), "policy", session)
        inference = Inference(view, external)
        runner = web.AppRunner(
            application(view, tokens, inference),
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=0.1,
        )
        await runner.setup()
        try:
            await web.TCPSite(runner, address, names.GATEWAY_PORT, backlog=4096).start()
            yield view, inference
        finally:
            await runner.cleanup()


async def main(terminated):
    folder, address, max_active, *agents = sys.argv[1:]
    async with gateway(Path(folder), address, agents, gateway={"maxActive": int(max_active)}) as (
        view,
        inference,
    ):
        await race(view.run(), inference.run(), terminated())


if __name__ == "__main__":
    serving.run(main)
