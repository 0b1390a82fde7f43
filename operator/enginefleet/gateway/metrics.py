"""Counting and logging requests. Each costs a few plain additions; metrics are built when they are read."""

import asyncio
import logging
from bisect import bisect_left
from collections import Counter
from itertools import accumulate
from time import monotonic

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric

from enginefleet.api import errors
from enginefleet.api.scheduling import ID_HEADER
from enginefleet.gateway.dispatch import Dispatch
from enginefleet.gateway.view import View
from enginefleet.transport import serving
from enginefleet.transport.logs import about
from enginefleet.transport.metrics import SECONDS, exposition, gauge

log = logging.getLogger(__name__)

_PREFIX = "enginefleet_gateway"
_CANCELLED = "Cancelled", 499
_FROM_THE_START = (
    errors.UnavailableError,
    errors.DeadlineExceededError,
    errors.EngineFailedError,
    errors.OverloadedError,
)
"""A rate would miss the first burst of a series that appears with it."""


class _Route:
    __slots__ = ("buckets", "seconds")

    def __init__(self) -> None:
        self.buckets, self.seconds = [0] * (len(SECONDS) + 1), 0.0


class Metrics:
    def __init__(self, view: View, dispatch: Dispatch) -> None:
        self._view = view
        self._dispatch = dispatch
        self._routes: dict[str, _Route] = {}
        self._failures = Counter({(kind.code(), kind.status): 0 for kind in _FROM_THE_START})

    def counting(self, path: str, handler: Handler) -> Handler:
        route = self._routes[path] = _Route()
        buckets, logs_all = route.buckets, log.isEnabledFor(logging.DEBUG)

        async def counted(request: web.Request) -> web.StreamResponse:
            began = monotonic()
            try:
                response = await handler(request)
            except asyncio.CancelledError:
                self._fail(request, *_CANCELLED, "the client has left")
                raise
            except Exception as error:
                kind = type(error) if isinstance(error, errors.FleetError) else errors.FleetError
                self._fail(request, kind.code(), kind.status, error)
                raise
            if response.status >= 400:
                self._fail(request, "External", response.status, "the external model refused")
                return response
            seconds = monotonic() - began
            buckets[bisect_left(SECONDS, seconds)] += 1
            route.seconds += seconds
            if logs_all:
                log.debug("%s took %.3f s", path, seconds, extra=self._about(request, "OK"))
            return response

        return counted

    def _fail(self, request: web.Request, code: str, status: int, cause: object) -> None:
        self._failures[code, status] += 1
        # Callers' own mistakes, and a storm of requests that are shed, must not fill the log.
        level = logging.WARNING if status >= 500 else logging.DEBUG
        if log.isEnabledFor(level):
            log.log(level, "%s failed: %s", request.path, cause, extra=self._about(request, code))

    def _about(self, request: web.Request, code: str) -> dict[str, object]:
        fleet, name = self._view.fleet, request.get(serving.HEADERS, {}).get(ID_HEADER)
        return {"request_id": name, "code": code, **about(fleet.status.weights.active if fleet else None)}

    async def scrape(self) -> bytes:
        scheduler = self._dispatch.scheduler
        slow = sum(engine.is_slow for engine in scheduler.engines)
        moves = "Requests that went on from where another engine had stopped."
        return exposition(
            [
                *self._ended(),
                *self._pending(),
                gauge("gateway_engines", "Engines that it may send requests to.", len(scheduler.engines)),
                gauge("gateway_slow_engines", "Those of them that it avoids for being slow.", slow),
                CounterMetricFamily(f"{_PREFIX}_moves", moves, self._dispatch.moves),
            ]
        )

    def _ended(self) -> list[Metric]:
        times = HistogramMetricFamily(
            f"{_PREFIX}_request_seconds", "Answered requests, to their last byte.", labels=["route"]
        )
        for path, route in self._routes.items():
            bounds = [*map(str, SECONDS), "+Inf"]
            times.add_metric([path], list(zip(bounds, accumulate(route.buckets), strict=True)), route.seconds)
        failures = CounterMetricFamily(
            f"{_PREFIX}_failures", "Requests that ended in an error.", labels=["code", "status"]
        )
        for (code, status), count in self._failures.items():
            failures.add_metric([code, str(status)], count)
        return [times, failures]

    def _pending(self) -> list[Metric]:
        requests, samples = (
            GaugeMetricFamily(f"{_PREFIX}_pending_{unit}", f"The {unit} not yet ended.", labels=["state"])
            for unit in ("requests", "samples")
        )
        for state, jobs in zip(("active", "waiting"), self._dispatch.scheduler.pending(), strict=True):
            requests.add_metric([state], len(jobs))
            samples.add_metric([state], sum(job.samples for job in jobs))
        return [requests, samples]
