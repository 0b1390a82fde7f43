"""Publishes in the background. A source stands in for weights, and the gateway's answers are held back."""

import asyncio
from collections import defaultdict

import pytest

from enginefleet import Published
from enginefleet.api import errors, scheduling
from enginefleet.client.announcing import Announcer
from tests.unit.client.scripted import Gateway


class Fleet:
    def __init__(self, monkeypatch):
        self.gateway = Gateway()
        self.client = self.gateway.client()
        self.announced = []
        self._outcomes = defaultdict(asyncio.Future)
        monkeypatch.setattr(Announcer, "announce", self._announce)

    async def _announce(self, version, **_):
        self.announced.append(version)
        return await self._outcomes[version]

    def serve(self, version):
        self._outcomes[version].set_result(Published(version=version, serial=1, digest="d"))

    def refuse(self, version):
        self._outcomes[version].set_exception(errors.LoadFailedError(f"no {version}"))

    def begin(self, version, **options):
        return self.client.publish("/weights", version=version, wait=False, **options)

    async def least(self, **options):
        await self.client.generate(["a"], **options)
        return self.gateway.header(scheduling.MIN_VERSION_HEADER)[-1]


@pytest.fixture
async def fleet(monkeypatch):
    fleet = Fleet(monkeypatch)
    yield fleet
    await fleet.client.close(wait=False)


async def blocked(call):
    task = asyncio.ensure_future(call)
    for _ in range(100):
        await asyncio.sleep(0)
    assert not task.done()
    return task


async def test_the_next_publish_and_close_wait_their_turn(fleet):
    first = await fleet.begin(1)
    with pytest.raises(errors.InvalidRequestError, match="await it"):
        first.result()
    second = await blocked(fleet.begin(2))
    assert (fleet.announced, first.done()) == ([1], False)
    fleet.serve(1)
    second = await second
    closing = await blocked(fleet.client.close())
    fleet.serve(2)
    await closing
    assert (first.result().version, (await second).version) == (1, 2)


@pytest.mark.parametrize("asker", ["handle", "publish", "close", "generate"])
async def test_a_failure_is_raised_to_the_first_who_asks(fleet, asker, caplog):
    pending = await fleet.begin(1)
    fleet.refuse(1)
    ask = {
        "handle": lambda: pending,
        "publish": lambda: fleet.begin(2),
        "close": fleet.client.close,
        "generate": lambda: fleet.least(max_staleness=0),
    }
    with pytest.raises(errors.LoadFailedError, match="no 1"):
        await ask[asker]()
    assert "version 1 failed: no 1" in caplog.text
    fleet.serve(3)
    assert (await fleet.client.publish("/weights", version=3)).version == 3
    assert fleet.announced == [1, 3]


async def test_leaving_by_an_exception_does_not_wait(fleet, caplog):
    with pytest.raises(KeyError):
        async with fleet.client:
            pending = await fleet.begin(1)
            raise KeyError
    assert "closing before version 1 is served" in caplog.text
    with pytest.raises(errors.FleetError, match="given up"):
        await pending


async def test_a_waiter_that_gives_up_does_not_end_the_publish(fleet):
    pending = await fleet.begin(1)
    with pytest.raises(errors.DeadlineExceededError, match="publish that the call depends on"):
        await fleet.least(max_staleness=0, timeout=0.01)
    fleet.serve(1)
    assert (await pending).version == 1


async def test_staleness_counts_from_the_last_publish(fleet):
    assert await fleet.least(max_staleness=0) is None
    fleet.serve(10)
    await fleet.begin(10)
    await fleet.begin(12)
    assert [await fleet.least(), await fleet.least(max_staleness=2)] == [None, "10"]
    fresher = await blocked(fleet.least(max_staleness=1))
    fleet.serve(12)
    assert await fresher == "11"
    await fleet.least(version=12)
    assert fleet.gateway.header(scheduling.VERSION_HEADER)[-1] == "12"


@pytest.mark.parametrize("bound", [{"max_staleness": 100}, {"min_version": 120}])
async def test_a_higher_number_from_before_a_rewind_meets_no_bound(fleet, bound):
    fleet.serve(150)
    await fleet.begin(150)
    await fleet.begin(120, rewind=True)
    call = await blocked(fleet.least(**bound))
    fleet.serve(120)
    assert await call == "120"


async def test_after_a_failed_rewind_the_abandoned_run_meets_no_bound(fleet):
    fleet.refuse(120)
    with pytest.raises(errors.LoadFailedError):
        await (await fleet.begin(120, rewind=True))
    with pytest.raises(errors.LoadFailedError):
        await fleet.least(min_version=120)
