"""The inference routes. Each request becomes a job, whose handler does nothing but wait for its end."""

import asyncio
import itertools
import secrets
from collections import Counter
from contextlib import suppress

from aiohttp import web

from enginefleet.api import errors, scheduling
from enginefleet.api.generation import ENCODE_PATH, GENERATE_PATH, NATIVE_PATHS, OPENAI_PATHS, SCORE_PATH
from enginefleet.api.publishing import FLEET_PATH, FleetInfo
from enginefleet.gateway import intake
from enginefleet.gateway.bodies import Bodies
from enginefleet.gateway.dispatch import Dispatch, Job
from enginefleet.gateway.external import External
from enginefleet.gateway.metrics import Metrics
from enginefleet.gateway.prefixes import keys_of
from enginefleet.gateway.readers import Readers
from enginefleet.gateway.stock.facts import describe
from enginefleet.gateway.view import View
from enginefleet.transport import serving
from enginefleet.transport.waiting import deadline, race


class _Stream:
    __slots__ = ("_readers", "_request", "response")

    def __init__(self, request: web.Request, readers: Readers) -> None:
        self.response: web.StreamResponse | None = None
        self._request, self._readers = request, readers

    async def write(self, events: bytes) -> None:
        if (transport := self._request.transport) is None or transport.is_closing():
            return
        try:
            if self.response is None:
                transport.set_write_buffer_limits(1 << 30)  # Or aiohttp would wait here for a slow reader.
                self.response = await serving.begin_stream(self._request)
            await self.response.write(events)
        except ConnectionError:
            return  # The handler is about to be cancelled, and the channel must go on for all others.
        self._readers.wrote(transport, len(events))


class Inference:
    def __init__(self, view: View, external: External | None) -> None:
        self.dispatch = Dispatch(view)
        self.metrics = Metrics(view, self.dispatch)
        self._view = view
        self._external = external
        self._readers = Readers()
        self._ids = map(f"{secrets.token_hex(6)}-{{:x}}".format, itertools.count())
        self.bodies = Bodies(lambda: len(self.dispatch.scheduler.engines))
        self._aborts = Bodies(lambda: 0)  # Apart, since an abort is how a full gateway gets room.

    async def run(self) -> None:
        await race(self.dispatch.run(), self._readers.run())

    def routes(self) -> list[web.RouteDef]:
        forward = self._forward_outside if self._external else self._forward
        paths = (GENERATE_PATH, SCORE_PATH, ENCODE_PATH, *OPENAI_PATHS, *NATIVE_PATHS)
        return [
            web.get(FLEET_PATH, self._info),
            web.get(scheduling.PENDING_PATH, self._pending),
            web.post(scheduling.ABORT_PATH, self._abort),
            web.get("/v1/models", self._models),
            web.get("/v1/models/{name}", self._model),
            *(web.post(path, self.metrics.counting(path, forward)) for path in paths),
        ]

    async def _info(self, _: web.Request) -> web.Response:
        view = self._view
        active = view.fleet and view.fleet.status.weights.active
        stamp = dict(active.stamp) if active else {}
        return serving.reply(FleetInfo(name=view.name, engines=len(view.serving()), **stamp))

    async def _pending(self, _: web.Request) -> web.Response:
        scheduler = self.dispatch.scheduler
        active, waiting = (Counter(job.tag for job in jobs) for jobs in scheduler.pending())
        tags = {tag: scheduling.Counts(active=active[tag], waiting=waiting[tag]) for tag in active | waiting}
        engines = {engine.name: engine.load for engine in scheduler.engines}
        weights = {
            link.name: link.state.live for link in self._view.serving() if link.state and link.state.live
        }
        counts = {"active": active.total(), "waiting": waiting.total()}
        return serving.reply(scheduling.Pending(**counts, tags=tags, engines=engines, weights=weights))

    async def _abort(self, request: web.Request) -> web.Response:
        asked = serving.decode(await self._aborts.read(request), scheduling.AbortRequest)
        self.dispatch.abort(asked.ids, elsewhere=True)
        return web.Response(status=204)

    async def _models(self, _: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": list((await self._catalogue()).values())})

    async def _model(self, request: web.Request) -> web.Response:
        models, name = await self._catalogue(), request.match_info["name"]
        serving.check_model(name, list(models))
        return web.json_response(models[name])

    async def _catalogue(self) -> dict[str, object]:
        adapters = self._view.fleet.status.adapters if self._view.fleet else ()
        facts: dict[str, object] = {"object": "model", "created": 0, "owned_by": "enginefleet"}
        with suppress(errors.FleetError):  # The list is given with no engine serving too.
            facts["max_model_len"] = (await describe(self._view)).context_length
        names = (self._view.name, *(each.name for each in adapters if each.active))
        return {name: {"id": name, **facts} for name in names}

    async def _forward_outside(self, request: web.Request) -> web.StreamResponse:
        assert self._external
        seconds = intake.timeout(request.headers)
        message = f"the external model did not finish within {seconds:g} s"
        body, stream = await self.bodies.read(request), _Stream(request, self._readers)
        with self.bodies.holding(body):
            async with deadline(seconds, lambda: errors.DeadlineExceededError(message)):
                result = await self._external.forward(request.path, body, stream.write)
        if stream.response is not None:
            return stream.response
        return await self.bodies.reply(request, result, {}) if isinstance(result, bytes) else result

    async def _forward(self, request: web.Request) -> web.StreamResponse:
        given, loop = request.headers, asyncio.get_running_loop()
        name = intake.label(given, scheduling.ID_HEADER) or next(self._ids)
        headers = request[serving.HEADERS] = {scheduling.ID_HEADER: name}
        if tag := intake.label(given, scheduling.TAG_HEADER):
            headers[scheduling.TAG_HEADER] = tag
        seconds = intake.timeout(given)
        body = await self.bodies.read(request)
        outline = intake.outline_of(body)
        prompt = outline.prompt_bytes()
        samples, stream = outline.samples(prompt), _Stream(request, self._readers)
        job = Job(
            name,
            tag,
            samples,
            keys_of(prompt),
            intake.version(given, scheduling.MIN_VERSION_HEADER) or 0,
            intake.version(given, scheduling.VERSION_HEADER),
            path=request.path,
            body=body,
            has_adapter=outline.adapter is not None or outline.model not in (None, self._view.name),
            asked=samples,
            write=stream.write,
            result=loop.create_future(),
        )
        self.dispatch.scheduler.add(job)
        timer = loop.call_later(seconds, self._expire, job, seconds)
        try:
            with self.bodies.holding(body):
                result = await job.result
        except asyncio.CancelledError:
            self.dispatch.end(job, b"")
            raise
        finally:
            timer.cancel()
        if isinstance(result, errors.FleetError):
            raise type(result)(*result.args)  # Raising it itself would make a cycle that holds the body.
        if stream.response is not None:
            return stream.response
        return await self.bodies.reply(request, result, headers)

    def _expire(self, job: Job, seconds: float) -> None:
        scheduler = self.dispatch.scheduler
        if job.engine:
            late = errors.DeadlineExceededError(
                f"engine {job.engine.name} did not finish within {seconds:g} s"
            )
            return self.dispatch.end(job, late)
        if not scheduler.engines or not self._view.has_lease():
            cause = self._view.why_not_serving()
        elif not scheduler.fitting(job):
            cause = f"none serves version {job.min_version if job.version is None else job.version} yet"
        else:
            cause = f"all are full or refuse it, and {scheduler.waiting} requests wait"
        return self.dispatch.end(
            job, errors.UnavailableError(f"no engine took the request in {seconds:g} s: {cause}")
        )
