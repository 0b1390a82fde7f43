"""Whoever may create pods can put any program behind an agent's address. These are ours, on loopback."""

import asyncio
import gzip
import json
import time
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest
from aiohttp import web

from enginefleet.api.agent import HEARTBEAT, LINK_PATH, STATE_PATH, Goal
from enginefleet.api.errors import FleetError
from enginefleet.api.names import AGENT_PORT
from enginefleet.transport import agents, serving
from enginefleet.transport.calls import new_session
from tests.support.gateways import new_subnet
from tests.support.standins import StandIn, StandIns

STATE = b'{"run": "one"}'


@asynccontextmanager
async def linked(handler, token=lambda: "token", on_change=lambda _: None):
    address, app = f"{new_subnet()}.1", web.Application()
    app.router.add_route("*", "/{path:.*}", handler)
    async with serving.listening(app, AGENT_PORT, grace_seconds=0.1, host=address), new_session() as session:
        links = agents.AgentLinks(session, token, on_change)
        links.follow([{"metadata": {"name": "a", "uid": "a", "labels": {}}, "status": {"podIP": address}}])
        try:
            await links.get("a").tried.wait()
            yield links.get("a")
        finally:
            await links.close()


def saying(frames):
    async def answer(request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        for frame in frames:
            await socket.send_bytes(frame)
        return await asyncio.Future()

    return answer


@pytest.mark.parametrize(
    ("frame", "believed"),
    [
        (STATE, True),
        (STATE + b" " * (1 << 20), False),
        (b"[" * 100_000, False),
        (b'{"sequence": "many"}', False),
        (HEARTBEAT, False),
    ],
    ids=range(5),
)
async def test_an_odd_state_is_silence(frame, believed):
    async with linked(saying([frame])) as link:
        assert (link.state is not None) == believed


@pytest.mark.parametrize(
    "reply",
    [
        {"body": STATE + b" " * (1 << 20)},
        {"body": gzip.compress(STATE), "headers": {"Content-Encoding": "gzip"}},
        {"body": b"[" * 100_000, "status": 500},
        {"body": STATE, "status": 307, "headers": {"Location": "/elsewhere"}},
    ],
)
async def test_an_odd_reply_is_silence_and_no_redirect_is_followed(reply):
    paths = set()

    async def answer(request):
        paths.add(request.path)
        return web.Response(**reply)

    async with linked(answer) as link:
        with pytest.raises(FleetError):
            await link.refresh(30)
        assert link.state is None
    assert paths == {LINK_PATH, STATE_PATH}


async def test_an_agent_whose_state_never_rests_is_heard_at_a_pace(monkeypatch):
    monkeypatch.setattr(agents, "_BURST_SECONDS", 0)
    states = (json.dumps({"sequence": number, "holds": ["0" * 32] * 4000}).encode() for number in range(999))
    heard, began = [], time.monotonic()
    async with linked(saying(states), on_change=heard.append) as link:
        await asyncio.sleep(0.5)
        assert link.state
        assert len(heard) <= 2 * (time.monotonic() - began) + 1


async def test_an_agent_that_will_not_stop_talking_is_cut_off():
    cut_off = asyncio.Event()

    async def flood(request):
        await (socket := web.WebSocketResponse()).prepare(request)
        try:
            await socket.send_bytes(STATE)
            while True:
                await socket.send_bytes(STATE + b" " * 100_000)
                await asyncio.sleep(0.001)
        finally:
            cut_off.set()

    states = []
    async with linked(flood, on_change=lambda link: states.append(link.state)):
        await asyncio.wait_for(cut_off.wait(), 4)
        assert all(states)


async def test_an_agent_that_takes_no_goal_or_has_no_heartbeat_counts_as_silent(monkeypatch):
    async with linked(saying([STATE])) as link:
        monkeypatch.setattr(agents, "_PATIENCE_SECONDS", 0.1)
        await link.set_goal(Goal(id="next"))
        assert link.state is None
    monkeypatch.setattr(agents, "_PATIENCE_SECONDS", 1)
    monkeypatch.setattr(agents, "HEARTBEAT_SECONDS", 0)
    states = asyncio.Queue()
    async with linked(saying([STATE]), on_change=lambda link: states.put_nowait(link.state)):
        assert [bool(await asyncio.wait_for(states.get(), 30)) for _ in range(2)] == [True, False]


async def test_a_link_outlasts_a_rotation_of_its_token_but_not_a_revocation():
    sent, accepted, seen, states = ["old"], {"old", "new"}, set(), []
    agent = StandIn(StandIns(None), "", ranks=1)

    def accepts(token):
        seen.add(token)
        return token in accepted

    handler = replace(agent.link, accepts=accepts).connect
    async with linked(handler, lambda: sent[0], lambda link: states.append(link.state)) as link:
        sent[0] = "new"
        await link.set_goal(Goal(id="first"))
        accepted.remove("old")
        await link.set_goal(Goal(id="second"))
        assert (link.state.goal, seen, all(states)) == ("second", {"old", "new"}, True)
        sent[0], accepted = "newer", {"newer"}  # With no overlap.
        await link.set_goal(Goal(id="again"))
        assert (link.state.goal, all(states)) == ("again", True)
        accepted.clear()
        await link.set_goal(Goal(id="third"))
        assert (link.state, agent.state.goal) == (None, "again")


def test_a_pod_on_the_nodes_network_is_never_called():
    assert agents.agent_url({"spec": {"hostNetwork": True}, "status": {"podIP": "127.0.0.1"}}) is None
