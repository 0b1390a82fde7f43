"""An engine that computes nothing and takes the time that a cost model gives, for scale and for faults.

It answers /v1/completions over HTTP, and behind the real agent's channel. Four characters are a token, and
token k of every sample is " k".
"""

import asyncio
import heapq
import itertools
import logging
from collections import deque
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import msgspec
from aiohttp import web

from enginefleet.api import errors
from enginefleet.api.agent import AgentState
from enginefleet.api.channel import Part
from enginefleet.api.names import AGENT_PORT
from enginefleet.api.revision import Stamp
from enginefleet.transport import serving
from enginefleet.transport.waiting import Changes
from enginefleet_engine.agent.channel import Channels
from enginefleet_engine.agent.link import Link

PATH = "/v1/completions"
_BLOCK_TOKENS = 16
_QUIET = logging.Logger("simulated", logging.CRITICAL)  # sglang-router first tries gRPC on each engine.


@dataclass(frozen=True)
class Costs:
    """In seconds. A step gives each running sample a token. Prefill holds all of them up."""

    step: float
    step_per_sample: float = 0
    prefill_per_token: float = 0
    batch: int = 256
    interval: int = 32
    """The steps between two reports of a request that is not streamed."""


@dataclass(eq=False)
class _Sample:
    prompt: str
    length: int
    made: int
    since: int | None = None
    is_over: bool = False
    wake: asyncio.Event = field(default_factory=asyncio.Event)


def text_of(start, end):
    return "".join(f" {number}" for number in range(start, end))


class Simulated:
    def __init__(self, address, costs, length=lambda prompt, seed, most: most):
        self.address, self.costs, self._length = address, costs, length
        self.state = AgentState(run="a", serving=True, live=Stamp(version=0, serial=1))
        self.calls, self.prefilled = [], 0
        self.error, self.gives_progress, self.is_held = None, True, False
        self.running, self._waiting, self._ends = set(), deque(), []
        self._steps, self._clock, self._timer = 0, 0.0, None
        self._cache, self._order, self._changes = set(), itertools.count(), Changes()
        self._listeners, self.revoked = {}, set()

    def change(self, **fields):
        self.state = self.state.replace(sequence=self.state.sequence + 1, **fields)
        self._changes.notify()

    def release(self):
        self.is_held = False
        self._update()

    @asynccontextmanager
    async def listening(self):
        app = serving.application(lambda _: None, ready=lambda: True)
        facts = {"model_path": "policy", "served_model_name": "policy", "is_generation": True, "dp_size": 1}

        async def describe(_):
            return web.json_response(facts | {"data": [{"id": "policy"}]})

        async def load(_):
            count = len(self.running) + len(self._waiting)
            return web.json_response([{"num_reqs": count, "num_tokens": count, "load": count}])

        described = "health health_generate server_info get_server_info model_info get_model_info v1/models"
        link = Link(lambda: self.state, None, self._changes, self._accepts)
        app.add_routes(Channels({PATH: self._answer}, self._accepts).routes())
        app.add_routes([web.get(f"/{path}", describe) for path in described.split()])
        app.add_routes([*link.routes(), web.get("/get_load", load)])
        self._runner = web.AppRunner(
            app, access_log=None, logger=_QUIET, handler_cancellation=True, shutdown_timeout=0.1
        )
        await self._runner.setup()
        self._site = web.TCPSite(self._runner, self.address, AGENT_PORT, backlog=4096)
        await self._site.start()
        try:
            yield self
        finally:
            await self.die()
            await self._runner.cleanup()

    async def die(self):
        if self._runner.sites:
            await self._site.stop()
        for connection in self._runner.server.connections:
            if connection.transport:
                connection.transport.abort()

    def _accepts(self, token):
        return token not in self.revoked

    async def _answer(self, call, report):
        body = serving.decode_openai(call.body, ["policy"])
        self.calls.append(body.get("user"))
        if self.error:
            raise self.error
        if not self.state.serving or self.state.live.serial < call.min_serial:
            raise errors.UnavailableError("behind")
        prompt, seed, streams = body["prompt"], body.get("seed") or 0, body.get("stream")
        lengths = [self._length(prompt, seed + i, body["max_tokens"]) for i in range(body.get("n") or 1)]
        told = msgspec.json.decode(call.progress.splitlines()[-1]) if call.progress else [0] * len(lengths)
        wake = asyncio.Event()
        samples = [_Sample(prompt, end, made, wake=wake) for end, made in zip(lengths, told, strict=True)]
        self._listeners[wake] = 1 if streams else self.costs.interval
        self._update(arriving=[each for each in samples if each.made < each.length])
        try:
            while told != lengths:
                await wake.wait()
                wake.clear()
                made = [self._made(each) for each in samples]
                grown = [(i, a, b) for i, (a, b) in enumerate(zip(told, made, strict=True)) if b > a]
                if grown:
                    events = (b"data: %s\n\n" % self._reply([(i, text_of(a, b))]) for i, a, b in grown)
                    part = Part(
                        call.number,
                        b"".join(events) if streams else b"",
                        msgspec.json.encode(made) + b"\n" if self.gives_progress else b"",
                        sum(b == lengths[i] for i, _, b in grown),
                    )
                    report(part, max(b - a for _, a, b in grown))
                told = made
        finally:
            del self._listeners[wake]
            if told != lengths:
                self._update(leaving=samples)
        if streams:
            report(Part(call.number, b"data: [DONE]\n\n"), 0)
            return b""
        return self._reply([(i, "x" * length) for i, length in enumerate(lengths)])

    def _reply(self, texts):
        choices = [{"index": index, "text": text} for index, text in texts]
        return msgspec.json.encode({"id": self.address, "object": "text_completion", "choices": choices})

    def _made(self, sample):
        return min(sample.length, sample.made + (0 if sample.since is None else self._steps - sample.since))

    @property
    def _step_seconds(self):
        return self.costs.step + self.costs.step_per_sample * len(self.running)

    def _update(self, arriving=(), leaving=()):
        """Catch up with the present, one end of a sample at a time, so that a late timer costs nothing."""
        loop = asyncio.get_running_loop()
        now, before = loop.time(), self._steps
        while self.running and (due := int((now - self._clock) / self._step_seconds)) > 0:
            steps = min(due, self._ends[0][0] - self._steps)
            self._clock += steps * self._step_seconds
            self._steps += steps
            while self._ends and self._ends[0][0] <= self._steps:
                self.running.discard(sample := heapq.heappop(self._ends)[2])
                sample.wake.set()
            self._admit()
        if not self.running:
            self._clock, self._ends = now, []
        for sample in leaving:
            sample.is_over = True
            self.running.discard(sample)
        self._waiting += arriving
        self._admit()
        for wake, interval in self._listeners.items() if self._steps > before else ():
            if self._steps // interval > before // interval:
                wake.set()
        if self._timer:
            self._timer.cancel()
        if self.running:
            interval = min(self._listeners.values())
            steps = min(self._ends[0][0] - self._steps, interval - self._steps % interval)
            self._timer = loop.call_at(self._clock + steps * self._step_seconds + 1e-3, self._update)

    def _admit(self):
        while not self.is_held and self._waiting and len(self.running) < self.costs.batch:
            if (sample := self._waiting.popleft()).is_over:
                continue
            key, tokens, size = 0, sample.made, 4 * _BLOCK_TOKENS
            for start in range(0, len(sample.prompt), size):
                key = hash((key, sample.prompt[start : start + size]))
                tokens += _BLOCK_TOKENS * (key not in self._cache)
                self._cache.add(key)
            self.prefilled += tokens
            self._clock += tokens * self.costs.prefill_per_token
            sample.since = self._steps
            self.running.add(sample)
            heapq.heappush(self._ends, (self._steps + sample.length - sample.made, next(self._order), sample))
