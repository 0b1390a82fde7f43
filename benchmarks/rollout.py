"""How long an RL batch takes on 16 simulated engines, through our gateway and through the two Rust routers.

The costs are about those of an 8B model on an H100. Only the engines know a sample's length.
"""

import asyncio
import math
import multiprocessing
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack
from dataclasses import replace
from itertools import product

import aiohttp
import msgspec
import uvloop

from benchmarks import routers
from benchmarks.harness import report, require
from tests.support.gateways import new_subnet
from tests.support.simulated import PATH, Costs, Simulated

ENGINES, PROMPTS, SAMPLES, MAX_TOKENS = 16, 256, 8, 4096
SYSTEM_PROMPTS, SYSTEM_TOKENS, OWN_TOKENS = 4, 512, 256
COSTS = Costs(step=7e-3, step_per_sample=3e-5, prefill_per_token=2.5e-5, batch=256)
SLOWDOWN, DEATH_SECONDS = 4, 8
CASES = {"healthy": COSTS, "faulty": COSTS, "crowded": replace(COSTS, batch=64)}
POLICIES = {
    routers.OURS: ["own"],
    "sglang-router": ["round_robin", "cache_aware", "power_of_two"],
    "vllm-router": ["round_robin", "cache_aware", "power_of_two", "consistent_hash", "sticky_least_loaded"],
}


def prompts(seed):
    chance = random.Random(seed)
    systems = [chance.randbytes(2 * SYSTEM_TOKENS).hex() for _ in range(SYSTEM_PROMPTS)]
    return [chance.choice(systems) + chance.randbytes(2 * OWN_TOKENS).hex() for _ in range(PROMPTS)]


def length(prompt, sample, most):
    """Log-normal, with a median of 400. A hard prompt makes all of its samples long."""
    own = prompt[-32:]
    hardness, luck = random.Random(own).gauss(0, 0.8), random.Random(f"{own} {sample}").gauss(0, 0.6)
    return max(1, min(most, round(400 * math.exp(hardness + luck))))


def lower_bound(batch, costs):
    """The longest sample alone on an engine, or all work in full batches with each prompt computed once."""
    lengths = [length(prompt, sample, MAX_TOKENS) for prompt in batch for sample in range(SAMPLES)]
    work = sum(lengths) * (costs.step / costs.batch + costs.step_per_sample)
    work += (SYSTEM_PROMPTS * SYSTEM_TOKENS + PROMPTS * OWN_TOKENS) * costs.prefill_per_token
    return max(max(lengths) * (costs.step + costs.step_per_sample), work / ENGINES)


async def ask(session, url, prompt, first, n):
    body = {"model": "policy", "prompt": prompt, "n": n, "seed": first, "max_tokens": MAX_TOKENS}
    for _ in range(20):
        async with session.post(url + PATH, data=msgspec.json.encode(body)) as reply:
            if reply.status == 200:
                found = [len(choice["text"]) for choice in (await reply.json())["choices"]]
                return found == [length(prompt, first + i, MAX_TOKENS) for i in range(n)]
        await asyncio.sleep(0.05)
    return False


async def trial(case, name, policy, n, seed, subnet, barrier):
    """The engines hold still until all trials have sent their requests, so sending costs no time."""
    costs, loop = CASES[case], asyncio.get_running_loop()
    engines = [Simulated(f"{subnet}.{10 + number}", costs, length) for number in range(ENGINES)]
    if case == "faulty":
        engines[3].costs = Costs(
            *(SLOWDOWN * each for each in (costs.step, costs.step_per_sample, costs.prefill_per_token))
        )
    async with AsyncExitStack() as stack:
        for engine in engines:
            engine.is_held = True
            await stack.enter_async_context(engine.listening())
        addresses = [engine.address for engine in engines]
        router = routers.router(
            name, f"{subnet}.1", addresses, policy=policy, max_active=costs.batch + SAMPLES
        )
        url, _ = await asyncio.to_thread(stack.enter_context, router)
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers=routers.HEADERS,
            timeout=aiohttp.ClientTimeout(900),
        )
        await stack.enter_async_context(session)
        await asyncio.to_thread(barrier.wait)
        requests = product(prompts(seed), range(0, SAMPLES, n))
        replies = asyncio.gather(*(ask(session, url, prompt, first, n) for prompt, first in requests))
        arrived = 0
        while not arrived or arrived != sum(len(engine.calls) for engine in engines):
            arrived = sum(len(engine.calls) for engine in engines)
            await asyncio.sleep(3)
        await asyncio.to_thread(barrier.wait)
        began = loop.time()
        for engine in engines:
            engine.release()
        if case == "faulty":
            await asyncio.sleep(DEATH_SECONDS)
            await engines[11].die()
        is_right, seconds = all(await replies), loop.time() - began
        await asyncio.to_thread(barrier.wait)
        return seconds, sum(engine.prefilled for engine in engines), is_right


def run_trial(*arguments):
    try:
        return uvloop.run(trial(*arguments))
    except BaseException:
        arguments[-1].abort()
        raise


def measure(case, seed):
    """All routers at once, each with engines of its own. A prompt's samples go in one request, or singly."""
    trials = [(name, policy, n) for name in POLICIES for policy in POLICIES[name] for n in (SAMPLES, 1)]
    base = new_subnet().rpartition(".")[0]
    with multiprocessing.Manager() as shared, ProcessPoolExecutor(len(trials)) as pool:
        barrier = shared.Barrier(len(trials))
        futures = [
            pool.submit(run_trial, case, *each, seed, f"{base}.{i}", barrier) for i, each in enumerate(trials)
        ]
        results = dict(zip(trials, (future.result() for future in futures), strict=True))
    for (name, policy, n), (seconds, prefilled, is_right) in results.items():
        print(
            f"{case:8} {name:14} {policy:20} n={n} {seconds:6.1f} s, {prefilled:8} tokens prefilled",
            flush=True,
        )
        require(is_right, f"{name} with {policy} lost or mixed up a sample")
    best = {name: min(result[0] for each, result in results.items() if each[0] == name) for name in POLICIES}
    best[routers.OURS] = results[routers.OURS, "own", SAMPLES][0]  # As our client sends them.
    ratio = min(seconds for name, seconds in best.items() if name != routers.OURS) / best[routers.OURS]
    bound = lower_bound(prompts(seed), CASES[case])
    figures = best | {"lower_bound": bound, "over_bound": best[routers.OURS] / bound, "ratio": ratio}
    return {name: round(value, 3) for name, value in figures.items()}


def main():
    """Arguments: a seed for the prompts, and some of the cases."""
    seed, *cases = sys.argv[1:] or ["0"]
    routers.prepare()
    figures = {case: measure(case, int(seed)) for case in cases or CASES}
    report("rollout", figures.get("healthy", {}).get("ratio"), **figures)


if __name__ == "__main__":
    main()
