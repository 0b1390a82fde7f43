"""One request's time on this engine."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import xxhash

from enginefleet.api.agent import Goal
from enginefleet.api.channel import Call, Part, Report
from enginefleet.api.revision import Stamp
from enginefleet_engine.agent import progress
from enginefleet_engine.drivers.base import Driver
from enginefleet_engine.drivers.lexicon import Lexicon


@dataclass
class Visit:
    call: Call
    _report: Report
    driver: Driver
    lexicon: Lexicon
    stamps: list[Stamp]
    """The weights that were live at its start, and those of each commit since."""
    adapter: int | None
    goal: Goal
    stays: bool = False
    """Said in each of its parts."""
    _noted: int = 0

    def report(self, events: bytes = b"", progress: bytes = b"", finished: int = 0, steps: int = 0) -> None:
        self._report(Part(self.call.number, events, progress, finished, self.stays), steps)

    def salt(self, own: object = None) -> str:
        return salt_for(self.stamps[0], own, self.adapter)

    def earlier(self) -> Sequence[progress.Line]:
        """What other engines have done, if this one may go on from it."""
        call = self.call
        if not call.progress:
            return ()
        return progress.read(
            call.progress, self._leg(self.stamps[0]), self.goal, has_streamed=call.has_streamed
        )

    def note(self, lines: Sequence[progress.Line]) -> bytes:
        """As progress, with the weights that the gateway has not heard of."""
        if self._noted < len(self.stamps):
            lines = [*lines, *map(self._leg, self.stamps[self._noted :])]
            self._noted = len(self.stamps)
        return progress.write(lines)

    def _leg(self, stamp: Stamp) -> progress.Leg:
        facts = self.adapter, self.lexicon.fingerprint, bool(self.goal.canary)
        return progress.Leg(progress.FORMAT, stamp.serial, stamp.version, *facts)


def salt_for(stamp: Stamp, own: object = None, adapter: int | None = None) -> str:
    """Keeps the prefix cache of one serial from all others, and still keeps callers' own salts apart."""
    return f"{stamp.serial}-{xxhash.xxh3_128_hexdigest(msgspec.json.encode([own, adapter]))}"
