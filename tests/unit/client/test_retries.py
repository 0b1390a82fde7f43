import asyncio
import os
import pickle

import pytest

from enginefleet import Experience, HttpReply, IncompleteError, Retry
from enginefleet.api import errors, scheduling
from enginefleet.client.fallback import regroup
from enginefleet.client.pacing import Clock
from tests.unit.client.scripted import URL, Gateway, failed, marks, ok, sizes

DOWN = ConnectionRefusedError("refused")
BUSY = errors.UnavailableError("no engine")


def local(requests):
    return [[Experience.of([5], [6])] * request.n for request in requests]


async def test_only_missing_samples_are_asked_for_again():
    gateway = Gateway(3)
    fleet = gateway.client()
    assert marks(await fleet.generate(["a"], n=4, seed=10)) == [1000, 1001, 1002, 1003]
    assert [(body.get("n", 1), body["seed"] - (10 << 20)) for body in gateway.bodies] == [(4, 0), (1, 3)]
    assert (fleet.counters.retries, gateway.clock.pauses) == (1, [])


async def test_extra_samples_are_dropped_and_counted():
    fleet = Gateway(6).client()
    assert (sizes(await fleet.generate(["a"], n=4)), fleet.counters.excess) == ([4], 2)


async def test_one_bad_prompt_costs_only_its_own_samples():
    def judge(request):
        return errors.InvalidRequestError("bad token") if request.prompt == "f" else None

    gateway = Gateway(then=judge)
    fleet = gateway.client(tag="me", fallback=local)
    with pytest.raises(errors.InvalidRequestError, match="Prompt 5: bad token") as raised:
        await fleet.generate(list("abcdefgh"), n=2, request_id="step-7")
    error = pickle.loads(pickle.dumps(raised.value))
    assert isinstance(error, IncompleteError)
    assert (error.status, error.code()) == (400, "InvalidRequest")
    assert (sizes(error.groups), error.missing, list(error.causes)) == ([2] * 5 + [0, 2, 2], {5: 2}, [5])
    assert (error.url, error.tag, error.request_id, error.requests) == (URL, "me", "step-7", 8)

    groups = await fleet.generate(list("abcdefgh"), n=2, partial=True)
    assert (sizes(groups), groups.error.prompts_hash) == (sizes(error.groups), error.prompts_hash)
    assert (len(gateway.calls), fleet.counters.missing) == (16, 4)
    groups = await fleet.generate(["a", ""], partial=True)
    assert (sizes(groups), groups.error.missing) == ([1, 0], {1: 1})
    assert groups.error.prompts_hash != error.prompts_hash


async def test_pauses_grow_and_vary_and_the_id_stays():
    gateway = Gateway(BUSY, HttpReply(503, {}, b"<html>"), DOWN)
    await gateway.client().generate(["a"], timeout=100)
    shares = [pause / least for pause, least in zip(gateway.clock.pauses, (0.25, 0.5, 1), strict=True)]
    assert all(1 <= share <= 1.5 for share in shares)
    assert len(set(shares)) == 3
    assert len(set(gateway.header(scheduling.ID_HEADER))) == 1
    assert float(gateway.header(scheduling.TIMEOUT_HEADER)[-1]) == pytest.approx(
        100 - gateway.clock.time, abs=0.01
    )


async def test_a_full_gateway_is_waited_for_as_long_as_it_says():
    gateway = Gateway(*[failed(errors.OverloadedError("full"), **{"Retry-After": "20"})] * 10)
    assert sizes(await gateway.client().generate(["a"])) == [1]
    assert min(gateway.clock.pauses) >= 20


async def test_an_outage_costs_a_call_per_pause_and_lasts_until_the_deadline():
    gateway = Gateway(then=DOWN)
    with pytest.raises(errors.UnavailableError, match="200 of 200 prompts.*refused"):  # noqa: RUF043
        await gateway.client().generate([[each] for each in range(200)], n=4)
    assert gateway.clock.time >= 600
    assert len(gateway.calls) <= 200 + 600 / 5 + 5
    assert {count for _, count in gateway.asked} == {4}


async def test_after_an_outage_all_requests_go_ahead_before_any_has_ended():
    everyone = asyncio.Barrier(200)

    async def answer(_):
        if gateway.clock.time < 100:
            return DOWN
        await everyone.wait()
        return None

    gateway = Gateway(then=answer)
    assert sizes(await gateway.client().generate([[each] for each in range(200)])) == [1] * 200
    assert gateway.clock.time < 120


@pytest.mark.parametrize(
    ("step", "kind", "calls"),
    [
        (HttpReply(500, {}, b"oops"), errors.FleetError, 3),
        (HttpReply(200, {}, b"<html>"), errors.BadReplyError, 3),
        (0, errors.BadReplyError, 3),
        (HttpReply(404, {}, b"not here"), errors.NotFoundError, 1),
        (errors.EngineFailedError("died"), errors.EngineFailedError, 1),
        (errors.UnsupportedError("logits"), errors.UnsupportedError, 1),
        (errors.DuplicateRequestError("taken"), errors.DuplicateRequestError, 1),
    ],
)
async def test_other_failures_get_few_attempts_or_one(step, kind, calls):
    gateway = Gateway(then=step)
    with pytest.raises(kind):
        await gateway.client().generate(["a"])
    assert len(gateway.calls) == calls


async def test_an_attempt_that_the_gateway_still_runs_is_aborted():
    gateway = Gateway(DOWN, errors.DuplicateRequestError("taken"), HttpReply(204, {}, b""))
    assert sizes(await gateway.client().generate(["a"], request_id="r")) == [1]
    assert gateway.bodies[2] == {"ids": ["r"]}


async def test_a_reply_for_another_rank_is_never_used():
    def foreign(request):
        return ok(gateway.reply(request), **{scheduling.TAG_HEADER.lower(): "rank-1"})

    gateway = Gateway(foreign, foreign)
    with pytest.raises(errors.ForeignReplyError, match="rank-1"):
        await gateway.client(tag="rank-0").generate(["a"])
    assert len(gateway.calls) == 1
    fleet = gateway.client(tag="rank-0", retry=Retry(foreign=True))
    assert (marks(await fleet.generate(["a"])), fleet.counters.foreign_replies) == ([1002], 1)


@pytest.mark.parametrize("asynchronous", [False, True])
async def test_a_fallback_makes_exactly_what_is_missing(asynchronous):
    asked = []

    def fallback(requests):
        asked.extend((each.prompt, each.n, each.temperature) for each in requests)
        return local(requests)

    async def awaited(requests):
        return fallback(requests)

    gateway = Gateway(3, 1, then=DOWN)
    fleet = gateway.client(fallback=awaited if asynchronous else fallback, retry=Retry(patience=10))
    groups = await fleet.generate(["a", "b", "c"], n=3, temperature=0.5)
    assert asked == [("b", 2, 0.5), ("c", 3, 0.5)]
    assert [[each.fallback for each in group] for group in groups] == [[0, 0, 0], [0, 1, 1], [1, 1, 1]]
    assert [each.logprobs for each in groups[1]] == [[-1003, -1, -2, -3], None, None]
    assert (fleet.counters.backfilled, 10 <= gateway.clock.time < 20) == (5, True)


async def test_a_fallback_that_fails_loses_neither_its_error_nor_the_samples():
    fleet = Gateway(1, then=DOWN).client(fallback=lambda _: 1 / 0, retry=Retry(patience=0))
    with pytest.raises(IncompleteError, match=r"ZeroDivisionError.*refused") as raised:
        await fleet.generate(["a", "b"])
    assert sizes(raised.value.groups) == [1, 0]


def test_single_samples_are_regrouped():
    samples = [Experience.of([5], [each], logprobs=[-each]) for each in range(6)]
    singles = [[each] for each in samples]
    assert regroup(singles, [3, 3]) == regroup(samples, [3, 3]) == [samples[:3], samples[3:]]
    assert regroup([samples[:2], []], [3, 3]) == [samples[:2], []]
    for wrong in (singles[:5], samples[:2]):
        with pytest.raises(errors.BadReplyError, match="neither 2 prompts nor 6 samples"):
            regroup(wrong, [3, 3])


async def test_missing_logprobs_leave_a_gap_in_place():
    def without(request):
        return ok(gateway.reply(request, logprobs=[]))

    gateway = Gateway(without, without, None, lambda request: ok(gateway.reply(request, logprobs=[-1.0])))
    fleet = gateway.client()
    groups = await fleet.generate(["a", "b", "c"])
    assert [group[0].logprobs for group in groups] == [None, None, [-1002, -1, -2, -3]]
    counters = fleet.counters
    assert (counters.without_logprobs, counters.with_logprobs, counters.without_logprobs_streak) == (2, 1, 0)
    with pytest.raises(errors.BadReplyError, match="4 new tokens have 1 logprobs"):
        await fleet.generate(["a"])


async def test_an_abort_ends_sent_and_unsent_requests_and_keeps_finished_ones(monkeypatch):
    monkeypatch.setattr(os, "sysconf", lambda _: 8)
    gateway = Gateway(None, then=lambda _: asyncio.Event().wait())
    fleet = gateway.client()
    call = asyncio.create_task(fleet.generate([[each] for each in range(9)], request_id="r", partial=True))
    await asyncio.sleep(0.01)
    while len(gateway.calls) < 5:
        await asyncio.sleep(0)
    with pytest.raises(errors.DuplicateRequestError):
        await fleet.generate(["a"], request_id="r")
    await fleet.abort("r")
    groups = await call
    assert (sizes(groups), len(gateway.calls)) == ([1] + [0] * 8, 5)
    assert isinstance(groups.error, errors.GenerationAbortedError)
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_a_request_that_gets_no_turn_ends_at_its_deadline(monkeypatch):
    monkeypatch.setattr(os, "sysconf", lambda _: 2)
    gateway = Gateway(then=lambda _: asyncio.Event().wait())
    fleet = gateway.client(clock=Clock())
    first = asyncio.create_task(fleet.generate(["a"]))
    while not gateway.calls:
        await asyncio.sleep(0)
    with pytest.raises(errors.DeadlineExceededError, match="earlier requests"):
        await fleet.generate(["b"], timeout=0.05)
    await fleet.close()
    with pytest.raises(errors.InvalidRequestError, match="closed during the call"):
        await first
