"""When faults strike. Those that cost an engine's start come in a few rounds, and the others in bursts."""

import asyncio
import time
from collections import Counter
from math import inf

from benchmarks.chaos.journal import Period
from enginefleet.transport.waiting import race

_PARTS = ("gateway", "store", "operator", "apiserver", "trainer")
_LINKS = (
    "gateway agent",
    "operator agent",
    "gateway apiserver",
    "operator apiserver",
    "clients service",
    "trainer service",
)
CHEAP = (
    *(f"kill {part}" for part in _PARTS),
    *(f"freeze {part}" for part in ("engine", "agent", *_PARTS)),
    *(f"isolate {part}" for part in ("agent", "store")),
    *(f"cut {link}" for link in _LINKS),
    *(f"sever {link}" for link in ("clients service", "trainer service", "gateway apiserver")),
)
VANISHING = ("vanish half the engines", "vanish all engines")
COSTLY = ("kill engine", "kill agent", *VANISHING)
ROUND_SECONDS = 400
_BURST, _CALM_SECONDS = 4, 15


class Schedule:
    def __init__(self, faults, trainer, clients, journal, random):
        self._faults, self._trainer, self._clients = faults, trainer, clients
        self._journal, self._random = journal, random

    async def run(self, seconds):
        """Returns when the time is up, all rounds are done and the last fault has ended."""
        async with asyncio.TaskGroup() as group:
            rounds = group.create_task(self._rounds(seconds))
            ends = time.monotonic() + seconds
            while time.monotonic() < ends or not rounds.done():
                await self._burst(group)

    async def _rounds(self, seconds):
        kinds, began = COSTLY * max(seconds // ROUND_SECONDS, 1), time.monotonic()
        for place, kind in enumerate(kinds):
            if kind != VANISHING[1]:  # All go while the first half's successors are still starting.
                await asyncio.sleep(began + (place + 0.3) * seconds / len(kinds) - time.monotonic())
            await self._mid_publish()
            while not await self._faults.strike(kind):
                await self._mid_publish()

    async def _burst(self, group):
        """The kinds that have hit least, overlapping. Then the fleet gets some time to publish."""
        hits = Counter(fault.kind for fault in self._journal.faults)
        kinds = sorted(CHEAP, key=lambda kind: hits[kind] + 2 * self._random.random())
        await race(self._mid_publish(), asyncio.sleep(5))
        strikes = []
        for kind in kinds:
            strike = group.create_task(self._faults.strike(kind))
            await asyncio.sleep(0)
            if strike.done():  # It found no target.
                continue
            strikes.append(strike)
            if len(strikes) == _BURST:
                break
            await asyncio.sleep(self._random.uniform(0, 2.5))
            self._clients.wave()
            await asyncio.sleep(self._random.uniform(0.05, 0.3))
        await asyncio.wait(strikes, timeout=_CALM_SECONDS)
        calm = Period(began=time.monotonic())

        def has_published():
            return sum(bool(each.serial and each.overlaps(calm)) for each in self._journal.publishes[-5:]) > 1

        await self._trainer.changes.within(_CALM_SECONDS, has_published)

    async def _mid_publish(self):
        while True:
            publish = await self._trainer.next_publish()
            await asyncio.sleep(self._random.uniform(0.02, 0.4))
            if publish.ended == inf:
                return
