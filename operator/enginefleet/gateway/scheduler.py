"""Which request goes to which engine, and when. Pure: it has neither a clock nor a socket."""

import heapq
import itertools
import random
from collections import OrderedDict
from collections.abc import Callable, Set
from dataclasses import dataclass, field
from operator import attrgetter

from enginefleet.api import errors
from enginefleet.api.gateway import GatewaySpec
from enginefleet.gateway.prefixes import Prefixes

_LOAD = attrgetter("load")
_MOVES = 2
_PREFIX_BYTES_PER_SAMPLE = 128
"""For this much of a cached prompt, an engine may be one sample busier than the least busy."""


@dataclass(eq=False, slots=True)
class Engine:
    name: str
    version: int = 0
    share: int | None = None
    """Set on a canary: the percentage of requests that all canaries get together."""
    is_slow: bool = False
    is_offered: bool = False
    load: int = 0
    """Its samples, those of other gateways included."""
    others: int = 0


@dataclass(eq=False, slots=True)
class Ticket:
    id: str
    tag: str = ""
    samples: int = 1
    """Those that have not ended."""
    keys: list[tuple[int, int]] = field(default_factory=list)
    min_version: int = 0
    version: int | None = None
    tried: frozenset[Engine] = frozenset()
    luck: float = field(default_factory=random.random)
    engine: Engine | None = None

    @property
    def lane(self) -> "_Lane":
        return self.tag, self.min_version, self.version


_Lane = tuple[str, int, int | None]


class Scheduler[T: Ticket]:
    """A ticket is active on an engine, waits in a lane, or is parked until its version is served.

    There is a lane for each tag and demand. Lanes take turns by the samples that they have had.
    `refuse` gets tickets that have been removed.
    """

    def __init__(
        self,
        start: Callable[[T, Engine], None],
        refuse: Callable[[T, errors.FleetError], None],
        may_start: Callable[[], bool],
    ) -> None:
        self.limits = GatewaySpec()
        self.tickets: dict[str, T] = {}
        self.engines: list[Engine] = []
        self.waiting = 0
        self._start = start
        self._refuse = refuse
        self._may_start = may_start
        self._offer: list[tuple[Engine, int, int | None, bool]] = []
        self._is_uniform = True
        self._lanes: dict[_Lane, OrderedDict[T, None]] = {}
        self._turns: list[tuple[int, int, _Lane]] = []
        """A heap with one entry for each lane, which may have emptied since."""
        self._turn = 0
        self._arrivals = itertools.count()
        self._parked: dict[T, None] = {}
        self._prefixes: Prefixes[Engine] = Prefixes()

    def offer(self, engines: list[Engine]) -> None:
        """These may take requests from now on. The others keep what they run."""
        offer = [(each, each.version, each.share, each.is_slow) for each in engines]
        if offer != self._offer:
            for engine in self.engines:
                engine.is_offered = False
            for engine in engines:
                engine.is_offered = True
            self._offer, self.engines = offer, list(engines)
            self._is_uniform = len({entry[1:] for entry in offer}) == 1
            parked, self._parked = self._parked, {}
            for ticket in reversed(parked):
                self._line_up(ticket, first=True)
        self.fill()

    def add(self, ticket: T) -> None:
        if ticket.id in self.tickets:
            raise errors.DuplicateRequestError(f"request {ticket.id} is still pending")
        if not self.waiting and self._may_start() and (engine := self.choose(ticket)):
            self.tickets[ticket.id] = ticket
            self._bind(ticket, engine)
            return
        self.tickets[ticket.id] = ticket
        self.waiting += 1
        self._line_up(ticket)
        self.fill()
        if self.waiting > self.limits.max_waiting:
            self._shed(ticket)

    def remove(self, ticket: T) -> None:
        """For whatever reason it ends. A second time is harmless."""
        if self.tickets.get(ticket.id) is not ticket:
            return
        del self.tickets[ticket.id]
        if ticket.engine:
            self._unbind(ticket)
        elif ticket in self._parked:
            del self._parked[ticket]
            self.waiting -= 1
        elif ticket in self._lanes.get(ticket.lane, ()):
            del self._lanes[ticket.lane][ticket]
            self.waiting -= 1
            self._drop_empty_lanes()
        self.fill()

    def finish(self, ticket: T, samples: int) -> None:
        """Some of an active ticket's samples have ended. It keeps one place until it is removed."""
        assert ticket.engine
        samples = min(samples, ticket.samples - 1)
        ticket.samples -= samples
        ticket.engine.load -= samples
        self.fill()

    def take_back(self, ticket: T) -> None:
        """From its engine, which it will avoid. It is in no pool until `again`."""
        assert ticket.engine
        ticket.tried |= {ticket.engine}
        self._unbind(ticket)

    def again(self, ticket: T) -> None:
        """It has been accepted, so it goes first in its lane, however full the pool is."""
        if self.tickets.get(ticket.id) is ticket:
            self.waiting += 1
            self._line_up(ticket, first=True)
        self.fill()

    def fill(self) -> None:
        if self.waiting == len(self._parked) or not self.engines or not self._may_start():
            return
        passed, hopeless = [], []
        # Engines are kept for the lane whose turn it is, or smaller requests would take each place for ever.
        kept: set[Engine] = set()
        stuck: set[tuple[int, int | None]] = set()
        while self._turns:
            turn, _, name = self._turns[0]
            if not (lane := self._lanes[name]):
                del self._lanes[heapq.heappop(self._turns)[2]]
                continue
            ticket = next(iter(lane))
            if name[1:] in stuck:
                passed.append(heapq.heappop(self._turns))
            elif engine := self.choose(ticket, kept):
                del lane[ticket]
                self.waiting -= 1
                self._turn = max(self._turn, turn)
                heapq.heapreplace(self._turns, (turn + ticket.samples, next(self._arrivals), name))
                self._bind(ticket, engine)
            elif not (fitting := self.fitting(ticket)):
                del lane[ticket]
                self._parked[ticket] = None
                hopeless += [ticket] if self._is_past(ticket) else []
            elif len(fitting) < len(self.engines):
                kept.update(fitting)
                stuck.add(name[1:])
            else:
                break
        for entry in passed:
            heapq.heappush(self._turns, entry)
        for ticket in hopeless:
            del self._parked[ticket], self.tickets[ticket.id]
            self.waiting -= 1
            cause = f"the request demands version {ticket.version}, and the fleet is past it"
            self._refuse(ticket, errors.VersionConflictError(cause))

    def pending(self) -> tuple[list[T], list[T]]:
        """The active tickets, and the others."""
        tickets = self.tickets.values()
        return [each for each in tickets if each.engine], [each for each in tickets if not each.engine]

    def fitting(self, ticket: Ticket) -> list[Engine]:
        """The engines that it may go to, with room or without."""
        engines = self.engines
        if self._is_uniform and engines:
            return engines if _meets(engines[0], ticket) else []
        engines = [each for each in engines if _meets(each, ticket)]
        stable = [each for each in engines if not each.share]
        if ticket.tried.issuperset(stable):
            return engines
        if _draws_canary(ticket, engines):
            return [each for each in engines if each.share and self._has_room(each, ticket)] or engines
        return stable

    def choose(self, ticket: Ticket, kept: Set[Engine] = frozenset()) -> Engine | None:
        """The least busy engine with room, unless one that is hardly busier has seen the prompt."""
        if not (engines := self.fitting(ticket)):
            return None
        least = min(engines, key=_LOAD)
        is_plain = not (kept or ticket.tried or least.is_slow)
        if not (is_plain and self._has_room(least, ticket)):
            if is_plain and self._is_uniform and self.limits.replicas == 1:
                return None  # If the least busy is full, all are.
            engines = [each for each in engines if each not in kept and self._has_room(each, ticket)]
            if not (engines := [each for each in engines if each not in ticket.tried] or engines):
                return None
            least = min(engines, key=lambda each: (each.is_slow, each.load))
        length, holders = self._prefixes.longest(ticket.keys)
        most = least.load + min(length // _PREFIX_BYTES_PER_SAMPLE, self.limits.max_active // 8)
        for holder in sorted(holders, key=_LOAD):
            if holder.load > most:
                break
            fits = holder.is_offered if engines is self.engines else holder in engines
            if fits and not holder.is_slow and self._has_room(holder, ticket):
                return holder
        return least

    def is_better_elsewhere(self, ticket: Ticket) -> bool:
        """Whether an active ticket should move, at the cost of a prefill. Not while others wait for room."""
        own = ticket.engine
        assert own
        if self.waiting > len(self._parked) or len(ticket.tried) >= _MOVES:
            return False
        if any(each.share or each.version != own.version for each in self.engines):
            return False  # Under other weights it might have to begin again.
        others = [each for each in self.fitting(ticket) if not each.is_slow and self._has_room(each, ticket)]
        others = [each for each in others if each is not own and each not in ticket.tried]
        least = min(map(_LOAD, others), default=None)
        return least is not None and (
            own.is_slow or is_uneven(own.load - ticket.samples, least + ticket.samples)
        )

    def _has_room(self, engine: Engine, ticket: Ticket) -> bool:
        """A request that is larger than the bound runs alone. No gateway can be kept from its own part."""
        most, own = self.limits.max_active, engine.load - engine.others
        return (
            engine.load + ticket.samples <= most
            or own == 0
            or (own + ticket.samples) * self.limits.replicas <= most
        )

    def _is_past(self, ticket: Ticket) -> bool:
        return ticket.version is not None and all(each.version > ticket.version for each in self.engines)

    def _bind(self, ticket: T, engine: Engine) -> None:
        ticket.engine = engine
        engine.load += ticket.samples
        self._prefixes.remember(ticket.keys, engine)
        if len(self.engines) > 1 and self.engines[0] is engine:
            self.engines.append(self.engines.pop(0))  # So that equally busy engines take turns.
        self._start(ticket, engine)

    def _unbind(self, ticket: T) -> None:
        assert ticket.engine
        ticket.engine.load -= ticket.samples
        ticket.engine = None

    def _line_up(self, ticket: T, *, first: bool = False) -> None:
        if (lane := self._lanes.get(ticket.lane)) is None:
            lane = self._lanes[ticket.lane] = OrderedDict()
            heapq.heappush(self._turns, (self._turn, next(self._arrivals), ticket.lane))
        lane[ticket] = None
        lane.move_to_end(ticket, last=not first)

    def _drop_empty_lanes(self) -> None:
        """`fill` does that too, but not while no engine serves."""
        if len(self._lanes) > 2 * self.waiting + 64:
            self._lanes = {name: lane for name, lane in self._lanes.items() if lane}
            self._turns = sorted(entry for entry in self._turns if entry[2] in self._lanes)

    def _shed(self, newcomer: T) -> None:
        """The newest of the longest queue, so that one tag cannot keep the others out."""
        own = self._lanes.get(newcomer.lane, ())
        longest = max(self._parked, *self._lanes.values(), {}, key=len)
        loser = next(reversed(longest)) if len(longest) > len(own) + 1 else newcomer
        if loser.tried or newcomer in self._parked:
            loser = newcomer
        if not loser.engine and self.tickets.get(loser.id) is loser:
            self.remove(loser)
            cause = f"{self.limits.max_waiting} requests wait for an engine, which is spec.gateway.maxWaiting"
            self._refuse(loser, errors.OverloadedError(cause))


def is_uneven(busier: int, other: int) -> bool:
    """Whether two loads differ by enough to be worth moving a request."""
    return busier - other >= max(4, busier // 16)


def _draws_canary(ticket: Ticket, engines: list[Engine]) -> bool:
    """A second try never does, since it may be the canary that it failed on."""
    return not ticket.tried and 100 * ticket.luck < max(each.share or 0 for each in engines)


def _meets(engine: Engine, ticket: Ticket) -> bool:
    return engine.version >= ticket.min_version and ticket.version in (None, engine.version)
