"""The real gateway and channels over real sockets, with simulated engines for the faults."""

import asyncio
import json
from contextlib import AsyncExitStack
from dataclasses import replace

import aiohttp
import openai
import pytest

from enginefleet.api import errors, scheduling
from enginefleet.api.names import AGENT_PORT, GATEWAY_PORT
from enginefleet.api.revision import Stamp
from enginefleet.gateway import bodies, readers
from enginefleet.transport import serving
from enginefleet.transport.waiting import cancel
from tests.support.gateways import TOKEN, gateway, new_subnet, write_tokens
from tests.support.simulated import PATH, Costs, Simulated, text_of

FOREVER = 10**6


async def until(probe):
    async with asyncio.timeout(60):
        while not (value := probe()):
            await asyncio.sleep(0.01)
    return value


class Door:
    def __init__(self, address, view, inference, session):
        self.address, self.view, self.session = address, view, session
        self.scheduler, self.bodies = inference.dispatch.scheduler, inference.bodies
        self.url = f"http://{address}:{GATEWAY_PORT}"

    async def post(self, name=None, tokens=3, headers=(), **body):
        headers = dict(headers) | ({scheduling.ID_HEADER: name} if name else {})
        body = {"prompt": "Hi", "max_tokens": tokens, "user": name} | body
        return await self.session.post(self.url + PATH, json=body, headers=headers)

    async def begin(self, name, tokens=FOREVER, **options):
        task = asyncio.create_task(self.post(name, tokens, **options))
        await until(lambda: name in self.scheduler.tickets or task.done())
        return task

    async def abort(self, *names):
        assert (await self.session.post(self.url + scheduling.ABORT_PATH, json={"ids": names})).status == 204

    async def pending(self):
        return await (await self.session.get(self.url + scheduling.PENDING_PATH)).json()


async def refusal(reply):
    reply = await reply
    return reply.status, (await reply.json())["error"]["code"]


async def read(reply):
    """A stream's text, and its last event."""
    *events, last = (await reply.text()).removesuffix("\n\n").split("\n\n")
    return "".join(json.loads(each[6:])["choices"][0]["text"] for each in events), last[6:]


@pytest.fixture
async def fleet(tmp_path):
    async with AsyncExitStack() as stack:

        async def start(engines=1, costs=Costs(step=0.002, interval=4), **limits):  # noqa: B008
            subnet, doors = new_subnet(), []
            made = [Simulated(f"{subnet}.{10 + number}", costs) for number in range(engines)]
            for engine in made:
                await stack.enter_async_context(engine.listening())
            session = await stack.enter_async_context(
                aiohttp.ClientSession(headers={"Authorization": f"Bearer {TOKEN}"})
            )
            for number in range(limits.get("replicas", 1)):
                address, agents = f"{subnet}.{1 + number}", [each.address for each in made]
                view, inference = await stack.enter_async_context(
                    gateway(write_tokens(tmp_path), address, agents, gateway=limits)
                )
                stack.push_async_callback(cancel, *map(asyncio.create_task, (view.run(), inference.run())))
                doors.append(Door(address, view, inference, session))
            await until(lambda: all(len(door.scheduler.engines) == engines for door in doors))
            return *doors, *made

        yield start


async def test_an_abort_ends_a_waiting_request_unseen_and_an_active_one_on_its_engine(fleet):
    door, engine = await fleet(max_active=1)
    tag = {scheduling.TAG_HEADER: "rank-0"}
    first, second, third = [await door.begin(name, headers=tag) for name in "ABC"]
    await until(lambda: engine.running)
    counts = {"active": 1, "waiting": 2}
    expected = counts | {"tags": {"rank-0": counts}, "engines": {engine.address: 1}}
    assert expected.items() <= (await door.pending()).items()
    assert await refusal(door.post("B")) == (409, "DuplicateRequest")
    await door.abort("A", "B", "B", "unknown")
    assert await refusal(first) == await refusal(second) == (410, "GenerationAborted")
    assert [first.result().headers[name] for name in (scheduling.ID_HEADER, *tag)] == ["A", "rank-0"]
    await until(lambda: engine.calls == ["A", "C"] and len(engine.running) == 1)
    third.cancel()
    await until(lambda: not engine.running and not door.scheduler.tickets)


async def test_an_aborted_stream_has_its_tokens_and_then_the_error(fleet):
    door, engine = await fleet()
    stream = await door.post("A/0", FOREVER, stream=True)
    await door.abort("A")
    text, last = await read(stream)
    assert text == text_of(0, text.count(" ")) != ""
    assert json.loads(last)["error"]["code"] == "GenerationAborted"
    (await door.post("A", FOREVER, stream=True)).close()
    await until(lambda: not engine.running and not door.scheduler.tickets)


async def test_a_full_pool_says_when_to_come_back(fleet):
    door, _ = await fleet(max_active=1, max_waiting=1)
    await door.begin("A")
    await until(lambda: not door.scheduler.waiting)
    await door.begin("B")
    async with openai.AsyncOpenAI(base_url=f"{door.url}/v1", api_key=TOKEN, max_retries=0) as client:
        with pytest.raises(openai.RateLimitError, match="maxWaiting") as caught:
            await client.completions.create(model="policy", prompt="Hi", max_tokens=1)
        assert (await client.models.retrieve("policy")).id == "policy"
        with pytest.raises(openai.NotFoundError):
            await client.models.retrieve("other")
    assert caught.value.response.headers["Retry-After"] == "1"
    assert caught.value.request_id


async def test_requests_wait_for_a_fleet_that_starts_from_zero_until_their_deadline(fleet):
    door, engine = await fleet()
    door.view.show([])
    await until(lambda: not door.scheduler.engines)
    patient = await door.begin("A", 3)
    late = await door.post(headers={scheduling.TIMEOUT_HEADER: "0.05"})
    assert (late.status, "no engine is serving" in await late.text()) == (503, True)
    door.view.show([engine.address])
    assert (await patient).status == 200
    assert await refusal(door.post("B", FOREVER, {scheduling.TIMEOUT_HEADER: "1"})) == (
        504,
        "DeadlineExceeded",
    )
    await until(lambda: not engine.running)


async def test_a_request_gets_the_version_that_it_demands(fleet):
    door, _, ahead = await fleet(2)
    waiting = await door.begin("A", 3, headers={scheduling.MIN_VERSION_HEADER: "5"})
    ahead.change(live=Stamp(version=5, serial=2))
    assert (await (await waiting).json())["id"] == ahead.address
    ahead.change(floor=2)
    await until(lambda: len(door.scheduler.engines) == 1)
    assert await refusal(door.post(headers={scheduling.VERSION_HEADER: "0"})) == (409, "VersionConflict")


@pytest.mark.parametrize("fault", ["dies", "drains"])
async def test_a_stream_goes_on_elsewhere_with_no_token_lost_or_repeated(fleet, fault):
    door, *engines = await fleet(2)
    for engine in engines:
        engine.costs = Costs(step=0.02)
    stream = await door.post("A", 1000, stream=True)
    first, second = sorted(engines, key=lambda each: not each.running)
    second.costs = Costs(step=0.0002)
    await first.die() if fault == "dies" else first.change(draining=True, serving=False)
    assert await read(stream) == (text_of(0, 1000), "[DONE]")
    assert second.calls == ["A"]
    await until(lambda: not first.running)


async def test_a_stream_that_no_other_engine_can_go_on_with_ends_in_an_error(fleet):
    door, *engines = await fleet(2)
    for engine in engines:
        engine.gives_progress = False
    stream = await door.post("A", FOREVER, stream=True)
    await next(each for each in engines if each.running).die()
    assert json.loads((await read(stream))[1])["error"]["code"] == "EngineFailed"


async def test_work_leaves_a_slow_engine(fleet):
    door, slow, *_ = await fleet(3, Costs(step=0.005, interval=2))
    slow.costs = replace(slow.costs, step=0.05)
    for name in "ABC":
        await door.begin(name)
    await until(lambda: slow.calls and not slow.running)
    assert (await door.pending())["active"] == 3


async def test_an_engine_that_joins_takes_over_part_of_the_running_work(fleet):
    door, old, new = await fleet(2)
    door.view.show([old.address])
    await until(lambda: len(door.scheduler.engines) == 1)
    for number in range(20):
        await door.begin(str(number))
    door.view.show([old.address, new.address])
    await until(lambda: (len(old.running), len(new.running)) == (12, 8))


async def test_a_request_that_fails_three_engines_is_given_up_and_frees_its_place(fleet, caplog):
    door, *engines = await fleet(4)
    for engine in engines:
        engine.error = errors.EngineFailedError("out of memory")
    assert await refusal(door.post("A")) == (502, "EngineFailed")
    assert sorted(len(each.calls) for each in engines) == [0, 1, 1, 1]
    lines = [each for each in caplog.records if "failed a request" in each.message]
    assert [(each.request_id, each.code, each.serial) for each in lines] == [("A", "EngineFailed", 1)] * 3
    assert set((await door.pending())["engines"].values()) == {0}


async def test_replicas_share_each_engines_bound_and_their_aborts(fleet):
    first, second, engine = await fleet(max_active=4, replicas=2)
    asked = [await first.begin(name) for name in "ABCDE"]
    await until(lambda: second.scheduler.engines[0].load == 4)
    await second.abort("E", "A")
    assert await refusal(asked[0]) == await refusal(asked[4]) == (410, "GenerationAborted")
    assert (await second.post()).status == 200
    await until(lambda: len(engine.running) == 3)


@pytest.mark.parametrize(
    ("body", "headers", "cause"),
    [
        (b"\xff", {}, "JSON"),
        (b'{"prompt": ' + b"[" * 100_000, {}, "JSON"),
        (b'{"n": "8"}', {}, "$.n"),
        (b'{"n": 4097}', {}, "<= 4096"),
        (b'{"n": 2000, "prompt": ["a", "b", "c"]}', {}, "4096 samples"),
        (b"{}", {scheduling.TAG_HEADER: "a b"}, scheduling.TAG_HEADER),
        (b"{}", {scheduling.VERSION_HEADER: "9" * 19}, scheduling.VERSION_HEADER),
        (b"{}", {scheduling.TIMEOUT_HEADER: "nan"}, scheduling.TIMEOUT_HEADER),
    ],
    ids=["bytes", "nested", "type", "samples", "batch", "tag", "version", "timeout"],
)
async def test_a_bad_request_is_refused_with_no_engine(fleet, body, headers, cause):
    (door,) = await fleet(0)
    reply = await door.session.post(door.url + PATH, data=body, headers=headers)
    assert reply.status == 400
    assert cause in (await reply.json())["error"]["message"]


async def test_bodies_are_bounded_singly_and_together(fleet, monkeypatch):
    async def endless():
        while True:
            yield b" " * (1 << 20)

    (door,) = await fleet(0)
    assert await refusal(door.session.post(door.url + PATH, data=endless())) == (413, "TooLarge")
    monkeypatch.setattr(bodies, "HELD_BYTES", 1 << 20)
    await door.begin("A", prompt="x" * 600_000)
    assert await refusal(door.post(prompt="x" * 600_000)) == (429, "Overloaded")
    await door.abort("A")
    assert not (await door.begin("B", prompt="x" * 600_000)).done()


async def test_aborts_have_a_bound_of_their_own(fleet, monkeypatch):
    (door,) = await fleet(0)
    monkeypatch.setattr(bodies, "HELD_BYTES", 1 << 20)
    too_many = door.session.post(door.url + scheduling.ABORT_PATH, json={"ids": ["A"] * 300_000})
    assert await refusal(too_many) == (429, "Overloaded")
    waiting = await door.begin("A", prompt="x" * 600_000)
    monkeypatch.setattr(bodies, "HELD_BYTES", 1000)
    await door.abort("A")
    assert await refusal(waiting) == (410, "GenerationAborted")


async def test_an_external_fleet_has_the_same_bounds(tmp_path, monkeypatch):
    monkeypatch.setattr(bodies, "HELD_BYTES", 1 << 20)
    monkeypatch.setattr(readers, "STALL_SECONDS", 0.5)
    subnet = new_subnet()
    async with AsyncExitStack() as stack:
        provider = Simulated(f"{subnet}.10", Costs(step=2e-6))
        await stack.enter_async_context(provider.listening())
        url = f"http://{provider.address}:{AGENT_PORT}/v1"
        view, inference = await stack.enter_async_context(
            gateway(write_tokens(tmp_path), f"{subnet}.1", [], url)
        )
        stack.push_async_callback(cancel, asyncio.create_task(inference.run()))
        session = await stack.enter_async_context(
            aiohttp.ClientSession(headers={"Authorization": f"Bearer {TOKEN}"})
        )
        door = Door(f"{subnet}.1", view, inference, session)
        stalled = await door.post("A", 10**9, stream=True, prompt="x" * 600_000)
        assert await refusal(door.post(prompt="x" * 600_000)) == (429, "Overloaded")
        await until(lambda: not provider.running and not door.bodies.held)
        with pytest.raises(aiohttp.ClientError):
            await stalled.read()


async def test_an_agent_logs_its_own_fault_with_the_id_of_the_request(fleet, caplog):
    door, engine = await fleet()
    engine.error = KeyError()
    assert (await door.post("A")).status == 500
    assert [each.request_id for each in caplog.records if each.exc_info] == ["A"]


async def test_a_reader_that_stalls_is_cut_off_and_holds_no_other_up(fleet, monkeypatch):
    monkeypatch.setattr(readers, "STALL_SECONDS", 0.5)
    door, engine = await fleet(costs=Costs(step=2e-6))
    stalled = await door.post("A", 10**9, stream=True)
    assert await read(await door.post("B", 1000, stream=True)) == (text_of(0, 1000), "[DONE]")
    await until(lambda: not engine.running and not door.scheduler.tickets)
    with pytest.raises(aiohttp.ClientError):
        await stalled.read()


async def test_a_large_reply_arrives_whole_or_is_dropped_if_nobody_reads_it(fleet, monkeypatch):
    door, _ = await fleet(costs=Costs(step=1e-9, interval=10**8))
    assert len((await (await door.post("A", 30 << 20)).json())["choices"][0]["text"]) == 30 << 20
    monkeypatch.setattr(readers, "STALL_SECONDS", 0.5)
    stalled = await door.post("B", 30 << 20)
    await until(lambda: not door.bodies.held)
    with pytest.raises(aiohttp.ClientError):
        await stalled.read()


async def test_a_client_that_is_gone_at_its_first_event_harms_no_other(fleet, monkeypatch):
    async def reset(request):
        monkeypatch.undo()
        request.transport.abort()
        raise ConnectionResetError

    door, engine = await fleet()
    await door.begin("A")
    monkeypatch.setattr(serving, "begin_stream", reset)
    with pytest.raises(aiohttp.ClientError):
        await door.post("B", FOREVER, stream=True)
    assert (await door.post("C")).status == 200
    assert engine.calls == ["A", "B", "C"]


async def test_a_request_under_which_three_pods_die_in_turn_is_given_up(fleet):
    door, *engines = await fleet(4)
    asked = await door.begin("A")
    for _ in range(3):
        victim = await until(lambda: next((each for each in engines if each.running), None))
        await asyncio.sleep(1.5)
        await victim.die()
        engines.remove(victim)
    assert await refusal(asked) == (502, "EngineFailed")


async def test_a_link_that_breaks_again_and_again_is_not_held_against_a_request(fleet):
    door, engine = await fleet()
    asked = await door.begin("A")
    for count in (2, 3, 4):
        await asyncio.sleep(0.8)
        door.scheduler.engines[0].link.requests.interrupt(errors.UnavailableError("no heartbeat"))
        await until(lambda: len(engine.calls) == count or asked.done())  # noqa: B023
    assert (engine.calls, asked.done()) == (["A"] * 4, False)
    await door.abort("A")
    assert await refusal(asked) == (410, "GenerationAborted")


async def test_a_channel_outlasts_a_rotation_of_its_token_but_not_a_revocation(fleet, tmp_path):
    door, engine = await fleet()
    await door.begin("A")
    (tmp_path / "internal").write_text("next")
    await until(lambda: door.scheduler.engines[0].token == "next")
    assert (await door.post("B")).status == 200
    engine.revoked = {"internal-token"}
    await asyncio.sleep(0.6)
    assert engine.calls == ["A", "B"]
    engine.revoked = {"next"}
    await until(lambda: not engine.running)
