"""Whoever may create pods can put any program behind an agent's address. These are ours, on loopback."""

import asyncio
import gzip
import json
from contextlib import asynccontextmanager
from itertools import count

import pytest
from aiohttp import web

from enginefleet.api.agent import STATE_PATH, Goal
from enginefleet.api.names import AGENT_PORT
from enginefleet.transport import agents, serving
from enginefleet.transport.calls import new_session
from tests.support.gateways import new_subnet

STATE = b'{"run": "one"}'


@asynccontextmanager
async def linked(handler):
    address, app = f"{new_subnet()}.1", web.Application()
    app.router.add_route("*", "/{path:.*}", handler)
    async with serving.listening(app, AGENT_PORT, grace_seconds=0.1, host=address), new_session() as session:
        links = agents.AgentLinks(session, lambda: "token", lambda: None)
        links.follow([{"metadata": {"name": "a", "uid": "a", "labels": {}}, "status": {"podIP": address}}])
        try:
            await links.get("a").tried.wait()
            yield links.get("a")
        finally:
            await links.close()


@pytest.mark.parametrize(
    ("reply", "believed"),
    [
        ({"body": STATE}, True),
        ({"body": STATE + b" " * (1 << 20)}, False),
        ({"body": gzip.compress(STATE), "headers": {"Content-Encoding": "gzip"}}, False),
        ({"body": b"[" * 100_000}, False),
        ({"body": b"[" * 100_000, "status": 500}, False),
        ({"body": b'{"sequence": "many"}'}, False),
        ({"body": STATE, "status": 307, "headers": {"Location": "/elsewhere"}}, False),
    ],
)
async def test_an_odd_answer_is_silence(reply, believed):
    paths = []

    async def answer(request):
        paths.append(request.path)
        return web.Response(**reply)

    async with linked(answer) as link:
        await link.set_goal(Goal())
        assert (link.state is not None) == believed
    assert STATE_PATH in paths
    assert "/elsewhere" not in paths


async def test_an_agent_whose_state_never_rests_is_heard_at_a_pace(monkeypatch):
    monkeypatch.setattr(agents, "_BURST_SECONDS", 0)
    numbers = count()

    async def answer(_):
        return web.Response(text=json.dumps({"sequence": next(numbers), "holds": ["0" * 32] * 4000}))

    async with linked(answer) as link:
        began = asyncio.get_running_loop().time()
        await asyncio.sleep(0.5)
        assert link.state.sequence <= 2 * (asyncio.get_running_loop().time() - began) + 1


def test_a_pod_on_the_nodes_network_is_never_called():
    assert agents.agent_url({"spec": {"hostNetwork": True}, "status": {"podIP": "127.0.0.1"}}) is None
