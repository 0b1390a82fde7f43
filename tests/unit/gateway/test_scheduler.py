import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from enginefleet.api import errors
from enginefleet.api.gateway import GatewaySpec
from enginefleet.gateway.pacing import Paces
from enginefleet.gateway.prefixes import keys_of
from enginefleet.gateway.scheduler import Engine, Scheduler, Ticket


class Pools(Scheduler):
    def __init__(self, engines=1, **limits):
        self.started, self.refused, self.has_lease = [], {}, True
        super().__init__(
            lambda ticket, _: self.started.append(ticket.id),
            lambda ticket, error: self.refused.update({ticket.id: type(error)}),
            lambda: self.has_lease,
        )
        self.limits = GatewaySpec(**limits)
        self.all = [Engine(str(number)) for number in range(engines)]
        self.offer(self.all)

    def ask(self, name, prompt="", **fields):
        self.add(ticket := Ticket(name, keys=keys_of(memoryview(prompt.encode())), **fields))
        return ticket

    def end(self, name):
        self.remove(self.tickets[name])

    @property
    def active(self):
        return "".join(name for name, ticket in self.tickets.items() if ticket.engine)


def test_the_oldest_waiting_request_takes_the_place_of_one_that_ends():
    pools = Pools(max_active=2)
    for name in "ABCD":
        pools.ask(name)
    assert (pools.active, pools.waiting, len(pools.tickets)) == ("AB", 2, 4)
    pools.fill()
    assert pools.active == "AB"
    pools.end("B")
    assert (pools.active, pools.waiting, len(pools.tickets)) == ("AC", 1, 3)


def test_a_removed_request_never_starts_and_removing_it_again_spares_its_namesake():
    pools = Pools(max_active=1)
    first, second, _ = map(pools.ask, "ABC")
    pools.remove(second)
    pools.remove(first)
    pools.ask("A")
    pools.remove(first)
    assert (pools.started, list(pools.tickets)) == (["A", "C"], ["C", "A"])
    with pytest.raises(errors.DuplicateRequestError):
        pools.ask("A")


def test_samples_that_end_free_their_places_before_their_request_does():
    pools = Pools(max_active=8)
    group, _, _ = pools.ask("A", samples=8), pools.ask("B", samples=4), pools.ask("C", tag="small")
    pools.finish(group, 3)
    assert pools.active == "A"
    pools.finish(group, 100)
    assert (pools.active, pools.all[0].load) == ("ABC", 6)


def test_a_request_larger_than_the_bound_runs_alone():
    pools = Pools(max_active=4)
    pools.ask("A"), pools.ask("B", samples=9), pools.ask("C")
    pools.end("A")
    assert pools.active == "B"


def test_tags_get_equal_numbers_of_samples_whoever_came_first():
    pools = Pools(engines=0, max_active=64)
    for tag, samples in (("flood", 8), ("late", 1)):
        for number in range(100):
            pools.ask(f"{tag} {number}", tag=tag, samples=samples)
    pools.offer([Engine("new")])
    assert Counter(name.split()[0] for name in pools.started) == {"flood": 4, "late": 32}


def test_a_full_pool_refuses_the_tag_that_fills_it():
    pools = Pools(engines=0, max_waiting=4)
    for name in "ABCDE":
        pools.ask(name, tag="flood")
    pools.ask("F", tag="other")
    assert pools.refused == dict.fromkeys("ED", errors.OverloadedError)
    assert list(pools.tickets) == list("ABCF")


def test_a_request_waits_for_its_version_and_holds_no_other_up():
    pools = Pools(engines=2)
    wanting, exact, _ = pools.ask("A", min_version=2), pools.ask("B", version=1), pools.ask("C")
    assert pools.active == "C"
    pools.all[1].version = 2
    pools.offer(pools.all)
    assert (wanting.engine, exact.engine, pools.refused) == (pools.all[1], None, {})
    pools.all[0].version = 2
    pools.offer(pools.all)
    assert (pools.refused, pools.waiting) == ({"B": errors.VersionConflictError}, 0)


def test_a_request_for_a_full_engine_holds_no_other_up_and_is_not_overtaken_there():
    pools = Pools(engines=2, max_active=4)
    pools.all[1].version = 2
    pools.offer(pools.all)
    pools.ask("A", min_version=2), pools.ask("B", min_version=2, samples=4)
    for name in "CDEFG":
        pools.ask(name)
    assert pools.active == "ACDEF"
    pools.end("A")
    assert pools.active == "BCDEF"


def test_a_request_returns_to_an_engine_that_it_left_only_if_no_other_has_room():
    pools = Pools(engines=2, max_active=1)
    ticket, _ = pools.ask("A"), pools.ask("B")
    left = ticket.engine
    pools.take_back(ticket)
    assert pools.choose(ticket) is left
    pools.end("B")
    assert pools.choose(ticket) not in (left, None)


def test_nothing_starts_without_a_lease():
    pools = Pools()
    pools.has_lease = False
    pools.ask("A")
    assert pools.active == ""
    pools.has_lease = True
    pools.fill()
    assert pools.active == "A"


def test_a_conversation_stays_on_its_engine_while_a_shared_system_prompt_spreads():
    pools, system = Pools(engines=8), "Be helpful. " * 170
    talks = [system + f"{number} asks. " * 100 for number in range(160)]
    homes = []
    for number, talk in enumerate(talks):
        homes.append(pools.ask(str(number), talk, samples=4).engine)
    assert max(each.load for each in pools.all) - min(each.load for each in pools.all) <= 16
    for number in random.Random(0).sample(range(160), 160):
        pools.end(str(number))
        assert pools.ask(str(number), talks[number] + "more " * 500, samples=4).engine is homes[number]


def test_canaries_get_their_share_of_requests_however_idle_they_are():
    random.seed(0)
    pools = Pools(engines=3)
    canary, *others = pools.all
    canary.share, others[0].load, others[1].load = 10, 5, 6
    pools.offer(pools.all)
    assert 60 < sum(pools.choose(Ticket("")) is canary for _ in range(1000)) < 140
    assert all(pools.choose(Ticket("", tried=frozenset([canary]))) is others[0] for _ in range(100))
    pools.offer([canary])
    assert pools.choose(Ticket("", luck=0.99)) is canary


def test_another_gateways_load_counts_but_cannot_keep_this_one_out():
    pools = Pools(max_active=8, replicas=2)
    pools.all[0].load = pools.all[0].others = 8
    for name in "ABCDEF":
        pools.ask(name)
    assert pools.active == "ABCD"


def test_nothing_is_kept_of_100_000_requests():
    pools = Pools(engines=0)
    for number in range(100_000):
        if number == 50_000:
            pools.offer([Engine("new")])
        pools.remove(pools.ask(str(number), tag=str(number)))
        assert len(pools._lanes) < 100
    assert (pools.tickets, pools.waiting, pools.engines[0].load) == ({}, 0, 0)


def test_an_engine_is_slow_after_three_reports_and_gets_another_chance():
    paces, (slow, *others) = Paces(), (engines := [Engine(name) for name in "abc"])
    for now in range(3):
        assert paces.slow(engines, now) == set()
        for engine in engines:
            paces.hear(engine, 0.04 if engine is slow else 0.01, now)
    assert paces.slow(engines, 3) == {slow}
    slow.is_slow = True
    assert paces.slow(engines, 60) == set()
    pools = Pools(engines=0, max_active=1)
    pools.offer(engines)
    assert [pools.ask(name).engine for name in "ABC"] == [*others, slow]


_STEP = st.tuples(st.sampled_from("aaarfbv"), st.integers(0, 50), st.integers(0, 5), st.integers(0, 2))


@given(st.lists(_STEP, max_size=80))
def test_the_books_balance_and_no_place_stays_free_whatever_happens(steps):
    pools = Pools(engines=3, max_active=4, max_waiting=6)
    for number, (kind, pick, size, version) in enumerate(steps):
        tickets = list(pools.tickets.values())
        ticket = tickets[pick % len(tickets)] if tickets else None
        if kind == "a":
            demand = [{}, {"min_version": version}, {"version": version}][pick % 3]
            pools.ask(str(number), tag=str(pick % 2), samples=1 + size, **demand)
        elif kind == "v":
            pools.all[pick % 3].version = version
            pools.offer(pools.all[: size % 4])
        elif kind == "r" and ticket:
            pools.remove(ticket)
        elif kind == "f" and ticket and ticket.engine:
            pools.finish(ticket, size)
        elif kind == "b" and ticket and ticket.engine:
            pools.take_back(ticket)
            pools.again(ticket)
        tickets = list(pools.tickets.values())
        assert pools.waiting == sum(not each.engine for each in tickets)
        for engine in pools.all:
            own = [each.samples for each in tickets if each.engine is engine]
            assert engine.load == sum(own)
            assert engine.load <= 4 or len(own) == 1
        if not pools.active:
            assert not any(map(pools.fitting, tickets))
