"""What gives way when there is much to do."""

import time
from collections.abc import Hashable

from enginefleet.transport.waiting import Changes

_ENGINE_SECONDS = 0.001
_RUSH_SECONDS = 10


class Pace:
    """News of many engines is followed by a pause, in which more of it gathers."""

    def __init__(self) -> None:
        self._quiet_until = 0.0

    def left(self) -> float:
        return max(self._quiet_until - time.monotonic(), 0)

    def note(self, engines: int) -> None:
        self._quiet_until = time.monotonic() + engines * _ENGINE_SECONDS


class Rush:
    """Fleets that arrive together all get their pods first, since engines take the longest to start."""

    def __init__(self) -> None:
        self._fleets = set[Hashable]()
        self._ended = Changes()

    def join(self, fleet: Hashable) -> None:
        self._fleets.add(fleet)

    def leave(self, fleet: Hashable) -> None:
        self._fleets.discard(fleet)
        if not self._fleets:
            self._ended.notify()

    async def give_way(self, fleet: Hashable) -> None:
        self.leave(fleet)
        await self._ended.within(_RUSH_SECONDS, lambda: not self._fleets)
