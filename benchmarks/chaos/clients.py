"""Requests of every kind, in waves, and all that comes back."""

import asyncio
import json
import time
from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp

from benchmarks.chaos.endings import GRACE_SECONDS
from benchmarks.chaos.journal import Request, Sample
from benchmarks.chaos.model import FIRST_WORD, MARKER, VOCABULARY, text_of, tokens_of
from enginefleet import AsyncFleet, FleetError
from enginefleet.api.generation import OPENAI_PATHS
from enginefleet.api.scheduling import TIMEOUT_HEADER

_, _CHAT = OPENAI_PATHS
SECONDS = 300
_HASTY_SECONDS, _HASTY_SHARE = 10, 0.1
_LENGTH, _MOST_PENDING = 48, 60
_OPENING = [MARKER, *range(100, 240)]
"""Longer than a block of either engine's prefix cache."""
_ADDRESSES = [f"127.1.0.{number}" for number in range(1, 5)]
"""The Service keeps an address on one gateway."""


class Clients:
    def __init__(self, fleet, sessions, requests, random):
        self._fleet, self._sessions, self._requests, self._random = fleet, sessions, requests, random
        self._pending = set()

    @classmethod
    @asynccontextmanager
    async def of(cls, url, token, requests, random):
        async with AsyncExitStack() as stack:
            fleet = await stack.enter_async_context(AsyncFleet(url, token=token))
            sessions = [
                await stack.enter_async_context(
                    aiohttp.ClientSession(
                        url,
                        headers={"Authorization": f"Bearer {token}"},
                        connector=aiohttp.TCPConnector(local_addr=(address, 0), force_close=True),
                        timeout=aiohttp.ClientTimeout(),
                    )
                )
                for address in _ADDRESSES
            ]
            yield cls(fleet, sessions, requests, random)

    async def follow(self, trainer):
        """A wave meets each publish, and short requests come right after it."""
        while True:
            publish = await trainer.next_publish()
            self.wave()
            await trainer.changes.until(lambda: publish.error or publish.serial)  # noqa: B023
            self._start("batch", 2)
            self._start("plain", 2)

    def wave(self):
        for kind in ("batch", "stream", "stream", "plain"):
            self._start(kind, _LENGTH)

    async def finish(self):
        await asyncio.gather(*self._pending)

    def _start(self, kind, length):
        if len(self._pending) >= _MOST_PENDING:
            return
        random, words = self._random, range(FIRST_WORD, VOCABULARY)
        prompts = [_OPENING + random.choices(words, k=4) for _ in range(2 if kind == "batch" else 1)]
        request = Request(
            kind=kind,
            began=time.monotonic(),
            seconds=_HASTY_SECONDS if random.random() < _HASTY_SHARE else SECONDS,
            prompts=[prompt for prompt in prompts for _ in range(2)],
            length=length,
            top_k=random.choice([1, 20]),
        )
        self._requests.append(request)
        self._pending.add(task := asyncio.create_task(self._ask(request)))
        task.add_done_callback(self._pending.discard)

    async def _ask(self, request):
        options = {"n": 2, "max_tokens": request.length, "ignore_eos": True, "top_k": request.top_k}
        try:
            async with asyncio.timeout(request.seconds + GRACE_SECONDS + 1):
                await (self._generate if request.kind == "batch" else self._complete)(request, options)
        except FleetError as error:
            request.error, request.message = error.code(), str(error)
        except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) as error:
            request.error, request.message = "Disconnected", str(error)
        except Exception as error:  # noqa: BLE001 (It has no excuse, and so fails the run.)
            request.error, request.message = "Untyped", repr(error)
        request.ended = time.monotonic()

    async def _generate(self, request, options):
        prompts = request.prompts[:: options["n"]]
        groups = await self._fleet.generate(prompts, timeout=request.seconds, partial=True, **options)
        for each in (each for group in groups for each in group):
            stamps = [(stamp,) for stamp in zip(each.serials, each.versions, strict=True)]
            request.samples.append(
                Sample(each.prompt, each.reply, each.logprobs, stamps, bool(each.resumed_at))
            )
        if groups.error:
            raise next(iter(groups.error.causes.values()))

    async def _complete(self, request, options):
        path, text = self._random.choice(OPENAI_PATHS), text_of(request.prompts[0])
        if path == _CHAT:
            options |= {"messages": [{"role": "user", "content": text}], "logprobs": True}
        else:
            options |= {"prompt": text, "logprobs": 1}
        request.samples = [Sample(prompt) for prompt in request.prompts]
        async with self._random.choice(self._sessions).post(
            path,
            json=options | {"stream": request.kind == "stream"},
            headers={TIMEOUT_HEADER: str(request.seconds)},
        ) as response:
            texts, finishes = [""] * options["n"], [""] * options["n"]
            async for event in _events(response):
                if error := event.get("error"):
                    request.error, request.message = error["code"], error["message"]
                    return
                for choice in event["choices"]:
                    texts[choice["index"]] += _take(choice, event, request.samples[choice["index"]])
                    finishes[choice["index"]] += choice.get("finish_reason") or ""
        if (texts, set(finishes)) != ([text_of(each.tokens) for each in request.samples], {"length"}):
            raise ValueError(f"the texts {texts}, which end with {finishes}, are not those of the logprobs")


async def _events(response):
    if response.content_type != "text/event-stream":
        yield await response.json()
        return
    async for line in response.content:
        if line.strip() == b"data: [DONE]":
            if rest := (await response.read()).strip():
                raise ValueError(f"the stream goes on after its end: {rest}")
            return
        if line.startswith(b"data: "):
            yield json.loads(line[6:])
    raise ValueError("the stream has neither an end nor an error")


def _take(choice, event, sample):
    """Add a choice's tokens to its sample. Returns its text."""
    given = choice.get("logprobs") or {}
    pairs = [(each["token"], each["logprob"]) for each in given.get("content") or ()]
    for character, logprob in pairs or zip(
        given.get("tokens", ()), given.get("token_logprobs", ()), strict=True
    ):
        (token,) = tokens_of(character)
        sample.tokens.append(token)
        sample.logprobs.append(logprob)
        sample.stamps.append(tuple((each["serial"], each["version"]) for each in event["weight_versions"]))
    return (choice.get("delta") or choice.get("message") or {}).get("content") or choice.get("text") or ""
