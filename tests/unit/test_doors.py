"""Every route that a gateway, an agent, a follower or a store has, with every token but the right one."""

import asyncio
import base64
import re

import pytest
from aiohttp import web

from enginefleet.api import names
from enginefleet.api.agent import EngineConfig
from enginefleet.transport import serving
from enginefleet.transport.calls import http_url, new_session
from enginefleet.transport.waiting import cancel
from enginefleet_engine.agent.__main__ import main
from tests.support.gateways import gateway, new_subnet, write_tokens

OPEN = {"/livez", "/readyz", "/metrics"}
FOR_INFERENCE = re.compile(
    r"/v1/(models(/x)?|completions|chat/completions(/render)?)|/health|/generate|/inference/v1/generate|/(de)?tokenize"
    r"|/enginefleet/v1/(fleet|generate|score|encode|pending|abort)"
)
"""Any other route that is added must be the admin's, or be added here."""


@pytest.fixture
def routes(monkeypatch):
    """Of the application that was made last."""
    made, application = [], serving.application
    monkeypatch.setattr(serving, "application", lambda *a, **k: made.append(application(*a, **k)) or made[-1])
    return lambda: [
        (route.method, re.sub(r"\{.*?\}", "x", route.resource.canonical))
        for app in made[-1:]
        for route in app.router.routes()
    ]


def ways_to_send(*tokens):
    basic = (base64.b64encode(f"user:{token}".encode()).decode() for token in tokens)
    return [f"Bearer {token}" for token in tokens] + [f"Basic {each}" for each in basic]


async def statuses(url, routes, authorizations):
    async with new_session() as session:

        async def ask(method, path, authorization):
            headers = {} if authorization is None else {"Authorization": authorization}
            async with session.request(method, url + path, headers=headers) as response:
                return response.status

        return {route: {await ask(*route, each) for each in authorizations} for route in routes}


async def assert_closed(url, routes, *wrong):
    strangers = [None, "", "Bearer", *ways_to_send("", "wrong", "tökén", *wrong)]
    for (_, path), seen in (await statuses(url, [*routes, ("GET", "/unknown")], strangers)).items():
        assert seen <= {200, 503} if path in OPEN else seen == {401}, path


async def test_the_gateway(tmp_path, routes):
    address = f"{new_subnet()}.1"
    url = http_url(address, names.GATEWAY_PORT)
    async with gateway(write_tokens(tmp_path), address, []):
        await assert_closed(url, routes(), "internal-token")
        control = [each for each in routes() if each[1] not in OPEN and not FOR_INFERENCE.fullmatch(each[1])]
        assert {("POST", "/enginefleet/v1/publish"), ("HEAD", "/enginefleet/v1/needs")} < set(control)
        assert await statuses(url, control, ways_to_send("inference-token")) == {
            each: {403} for each in control
        }
        info = ("GET", "/v1/models")
        assert await statuses(url, [info], ways_to_send("inference-token", "admin-token")) == {info: {200}}


@pytest.mark.parametrize(("engine", "rank"), [("vllm", 0), ("sglang", 0), ("sglang", 1), (None, 0)])
async def test_an_agent_a_follower_and_the_store(tmp_path, monkeypatch, routes, engine, rank):
    address, listens, start = f"{new_subnet()}.1", asyncio.Event(), web.TCPSite.start

    async def started(site):
        await start(site)
        listens.set()

    monkeypatch.setattr(web.TCPSite, "start", started)
    for name, value in {
        names.POD_IP_ENV: address,
        names.TOKENS_ENV: write_tokens(tmp_path),
        names.STAGING_ENV: tmp_path,
        names.SHARED_MEMORY_ENV: tmp_path / "shm",
        names.NODE_RANK_ENV: rank,
        names.ENGINE_ENV: EngineConfig(model_name="policy", type=engine).model_dump_json() if engine else "",
    }.items():
        monkeypatch.setenv(name, str(value))
    url, running = http_url(address, names.AGENT_PORT), asyncio.create_task(main(asyncio.Event().wait))
    try:
        await asyncio.wait_for(listens.wait(), 60)
        assert any(path.startswith("/agent/v1/") for _, path in routes())
        await assert_closed(url, routes(), "inference-token", "admin-token")
        unknown = ("GET", "/unknown")
        assert await statuses(url, [unknown], ways_to_send("internal-token")) == {unknown: {404}}
    finally:
        await cancel(running)
