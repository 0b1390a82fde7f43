"""Telling which engines are much slower than the others. Pure."""

from statistics import median_low

from enginefleet.gateway.scheduler import Engine

_FACTOR = 1.5
_REPORTS = 3
"""In a row. One or two might have met a commit or a long prompt."""
_FORGET_SECONDS = 30.0
"""After this long without work, a slow engine gets another chance."""
_MIN_ENGINES = 3


class Paces:
    """Each engine's last few times per token."""

    def __init__(self) -> None:
        self._heard: dict[Engine, tuple[float, tuple[float, ...]]] = {}

    def hear(self, engine: Engine, pace: float, now: float) -> None:
        _, earlier = self._heard.get(engine, (now, ()))
        self._heard[engine] = now, (pace, *earlier[: _REPORTS - 1])

    def slow(self, engines: list[Engine], now: float) -> set[Engine]:
        heard = self._heard = {
            engine: entry
            for engine in engines
            if (entry := self._heard.get(engine))
            and not (engine.is_slow and now - entry[0] > _FORGET_SECONDS)
        }
        if len(heard) < _MIN_ENGINES:
            return set()
        usual = median_low(paces[0] for _, paces in heard.values())
        return {
            engine
            for engine, (_, paces) in heard.items()
            if len(paces) == _REPORTS and min(paces) > _FACTOR * usual
        }
