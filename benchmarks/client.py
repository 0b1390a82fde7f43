"""The client's own CPU for an RL batch, beside aiohttp and `json` by hand. A server repeats one reply."""

import asyncio
import multiprocessing
import socket
import time

import aiohttp
import numpy as np
from aiohttp import web

from benchmarks.harness import report, require
from enginefleet import Fleet
from enginefleet.api.generation import GENERATE_PATH, GenerateReply, Sample, Span

PROMPTS, PROMPT_TOKENS, SAMPLES, TOKENS, VOCABULARY, RUNS = 512, 500, 8, 1000, 150_000, 5


def serve(listener, prompt, sample):
    body = GenerateReply(prompt=prompt, samples=[sample] * SAMPLES).model_dump_json().encode()

    async def answer(request):
        await request.read()
        return web.Response(body=body, content_type="application/json")

    app = web.Application()
    app.router.add_post(GENERATE_PATH, answer)
    web.run_app(app, sock=listener, backlog=PROMPTS, print=None)


async def by_hand(url, prompts):
    async def ask(prompt):
        async with session.post(url + GENERATE_PATH, json={"prompt": prompt, "n": SAMPLES}) as response:
            return [
                (prompt + each["tokens"], each["logprobs"]) for each in (await response.json())["samples"]
            ]

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        return await asyncio.gather(*map(ask, prompts))


def cpu_seconds(work, check):
    began = time.process_time()
    groups = work()
    seconds = time.process_time() - began
    require(sum(map(len, groups)) == PROMPTS * SAMPLES and check(groups[0][0]), "the samples differ")
    return seconds


def main():
    random = np.random.default_rng(0)
    prompts = random.integers(VOCABULARY, size=(PROMPTS, PROMPT_TOKENS)).tolist()
    sample = Sample(
        tokens=random.integers(VOCABULARY, size=TOKENS).tolist(),
        logprobs=(-random.exponential(size=TOKENS).astype(np.float32)).tolist(),
        spans=[Span(version=1, serial=1, length=TOKENS)],
        text="word " * TOKENS,
        finish_reason="length",
    )
    expected = prompts[0] + sample.tokens, sample.logprobs
    listener = socket.create_server(("127.0.0.1", 0), backlog=PROMPTS)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    multiprocessing.Process(target=serve, args=(listener, prompts[0], sample), daemon=True).start()
    with Fleet(url, token="none") as fleet:
        runs = [
            (
                cpu_seconds(
                    lambda: fleet.generate(prompts, n=SAMPLES), lambda e: (e.tokens, e.logprobs) == expected
                ),
                cpu_seconds(lambda: asyncio.run(by_hand(url, prompts)), lambda each: each == expected),
            )
            for _ in range(RUNS)
        ]
    ours, theirs = np.median(runs, axis=0).tolist()
    report("client", theirs / ours, cpuSeconds=round(ours, 2), byHandCpuSeconds=round(theirs, 2))


if __name__ == "__main__":
    main()
