"""A gateway that follows a script, and a clock that takes no time."""

import asyncio
import itertools
import json

from enginefleet import AsyncFleet, HttpReply
from enginefleet.api import scheduling
from enginefleet.api.generation import GENERATE_PATH, GenerateReply, GenerateRequest, Sample, Span

URL = "http://127.0.0.1:1"
BOS = 1


class Clock:
    def __init__(self):
        self.time = 0.0
        self.pauses = []

    def now(self):
        return self.time

    async def sleep(self, seconds):
        self.pauses.append(seconds)
        for _ in range(5):  # All that could happen meanwhile.
            await asyncio.sleep(0)
        self.time += seconds


def failed(error, **headers):
    return HttpReply(error.status, headers, json.dumps(error.to_json()).encode())


def ok(reply, **headers):
    return HttpReply(200, headers, reply.model_dump_json().encode())


class Gateway:
    """A step is a number of samples, a reply, an error, or a function that gives one. Then all goes well."""

    def __init__(self, *steps, then=None):
        self.steps = itertools.chain(steps, itertools.repeat(then))
        self.calls = []
        self.clock = Clock()
        self._marks = itertools.count(1000)

    def client(self, **options):
        return AsyncFleet(URL, token="t", transport=self, **{"clock": self.clock, "tag": None} | options)

    @property
    def bodies(self):
        return [json.loads(call.body) for call in self.calls]

    @property
    def asked(self):
        return [(body["prompt"], body.get("n", 1)) for body in self.bodies]

    def header(self, name):
        return [call.headers.get(name) for call in self.calls]

    async def __call__(self, call):
        self.calls.append(call)
        step = next(self.steps)
        await asyncio.sleep(0)
        request = GenerateRequest.model_validate_json(call.body) if call.url.endswith(GENERATE_PATH) else None
        step = step(request) if callable(step) else step
        step = await step if asyncio.iscoroutine(step) else step
        if isinstance(step, OSError):
            raise step
        if isinstance(step, Exception):
            return failed(step)
        if isinstance(step, HttpReply):
            return step
        echoed = {name: call.headers[name] for name in {scheduling.TAG_HEADER} & call.headers.keys()}
        return ok(self.reply(request, step), **echoed)

    def reply(self, request, count=None, **changes):
        """No two samples are equal. Text has a token for each character, after a BOS."""
        prompt = [BOS, *request.prompt.encode()] if isinstance(request.prompt, str) else request.prompt
        fits = len(prompt) <= (request.max_prompt_tokens or len(prompt))
        samples = [
            Sample(
                tokens=[mark, 7, 8, 9],
                logprobs=[-mark, -1, -2, -3],
                spans=[Span(version=3, serial=5, length=1), Span(version=4, serial=6, length=3)],
                text="text",
                finish_reason="length",
            ).replace(**changes)
            for mark in itertools.islice(self._marks, (request.n if count is None else count) * fits)
        ]
        return GenerateReply(prompt=prompt, samples=samples)


def marks(groups):
    return [sample.reply[0] for group in groups for sample in group]


def sizes(groups):
    return [len(group) for group in groups]
