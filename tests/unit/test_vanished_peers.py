"""A host that vanishes closes no connection. Whoever waits for its reply must find out, and ask again."""

import asyncio
import ctypes
import json
import socket
import struct
from contextlib import aclosing

import pytest
from aiohttp import ClientError, web
from aiohttp.test_utils import TestClient, TestServer

from enginefleet import AsyncFleet
from enginefleet.api import errors, sockets
from enginefleet.client.sending import HttpReply
from enginefleet.kube.client import Kube
from enginefleet.kube.mirror import mirror
from enginefleet.transport import serving
from enginefleet.transport.waiting import race

SO_ATTACH_FILTER, BPF_RETURN = 26, 0x06
DROP_ALL = ctypes.create_string_buffer(struct.pack("HBBI", BPF_RETURN, 0, 0, 0))


async def vanish(request):
    """From now on the kernel drops whatever comes on this connection, and sends nothing."""
    program = struct.pack("HP", 1, ctypes.addressof(DROP_ALL))
    request.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, program)
    await asyncio.Future()


async def test_a_call_outlasts_a_vanished_gateway_and_a_watch_a_vanished_api_server(monkeypatch, tmp_path):
    monkeypatch.setattr(sockets, "SILENCE_SECONDS", 3)
    asked, listings, listed_again = [], [], asyncio.Event()

    async def encode(request):
        asked.append(prompts := (await request.json())["prompts"])
        if prompts == ["slow"]:
            await asyncio.sleep(sockets.SILENCE_SECONDS + 1)
        elif asked.count(prompts) == 1:
            await vanish(request)
        return web.json_response({"tokens": [[7]], "eos": [], "contextLength": 9})

    async def pods(request):
        if "watch" in request.query:
            await vanish(request)
        return web.json_response({"items": [], "metadata": {"resourceVersion": "1"}})

    def on_pods(found):
        listings.append(found)
        if len(listings) > 1:
            listed_again.set()

    app = web.Application()
    app.add_routes([web.post("/enginefleet/v1/encode", encode), web.get("/pods", pods)])
    await (runner := web.AppRunner(app, shutdown_timeout=0.01)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    config = {
        "current-context": "it",
        "contexts": [{"name": "it", "context": {"cluster": "it"}}],
        "clusters": [{"name": "it", "cluster": {"server": url}}],
    }
    (tmp_path / "kubeconfig").write_text(json.dumps(config))
    try:
        async with (
            asyncio.timeout(60),
            AsyncFleet(url, token="t") as fleet,
            aclosing(await Kube.connect(tmp_path / "kubeconfig")) as kube,
        ):
            watching = race(mirror(kube, "/pods", on_pods), listed_again.wait())
            lost, slow, _ = await asyncio.gather(fleet.encode(["lost"]), fleet.encode(["slow"]), watching)
    finally:
        await runner.cleanup()
    assert (lost, slow, sorted(asked)) == ([[7]], [[7]], [["lost"], ["lost"], ["slow"]])


async def test_a_caller_that_has_given_up_is_no_error(caplog):
    ended = asyncio.Event()

    async def connect(request):
        request.transport.close()  # As when a frozen process wakes to a request and its end at once.
        try:
            await web.WebSocketResponse().prepare(request)
        finally:
            ended.set()

    app = serving.application(lambda _: None, ready=lambda: True)
    app.add_routes([web.get("/link", connect)])
    async with TestClient(TestServer(app)) as client:
        with pytest.raises(ClientError):
            await client.ws_connect("/link")
    assert (ended.is_set(), caplog.messages) == (True, [])


async def test_the_late_abort_of_a_lost_attempt_does_not_end_the_call():
    refusals = [
        errors.DuplicateRequestError("pending"),
        errors.GenerationAbortedError("request it was aborted"),
    ]
    replies = [
        None,
        *(HttpReply(each.status, {}, json.dumps(each.to_json()).encode()) for each in refusals),
        HttpReply(200, {}, b'{"tokens": [[7]], "eos": [], "contextLength": 9}'),
    ]

    async def transport(request):
        if request.url.endswith("/abort"):
            return HttpReply(204, {}, b"")
        if reply := replies.pop(0):
            return reply
        raise TimeoutError

    async with AsyncFleet("http://gateway", token="t", transport=transport) as fleet:
        assert (await fleet._encode(["a"], {"request_id": "it"})).tokens == [[7]]
