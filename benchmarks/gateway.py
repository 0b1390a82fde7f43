"""The CPU that our gateway and the two Rust routers take for a request and for a streamed token.

Also the gateway's memory with 10,000 open streams, and the CPU of a real engine's agent.
"""

import asyncio
import itertools
import multiprocessing
import re
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import msgspec
import uvloop
from yarl import URL

from benchmarks import routers
from benchmarks.fleets import running_fleet
from benchmarks.harness import report, require
from tests.support.cluster import process_of
from tests.support.gateways import TOKEN, new_subnet
from tests.support.simulated import PATH, Costs, Simulated

NAMES = (routers.OURS, "sglang-router", "vllm-router")
ROUNDS, OPEN_STREAMS = 5, 10_000
# By name: connections, requests on each, the prompt's bytes, and the rest of the body.
LOADS = {
    "single": (32, 400, 240, {"max_tokens": 2}),
    "single_alone": (1, 3000, 240, {"max_tokens": 2}),
    "single_long": (32, 60, 65536, {"max_tokens": 2048}),
    "batch_of_8": (32, 200, 2048, {"max_tokens": 256, "n": 8}),
    "token": (64, 1, 240, {"max_tokens": 400, "stream": True}),
}
_NUMBERS = itertools.count()


class Instant(Simulated):
    """Only streams take time."""

    async def _answer(self, call, report):
        body = msgspec.json.decode(call.body)
        if body.get("stream"):
            return await super()._answer(call, report)
        return self._reply([(i, "word" * body["max_tokens"]) for i in range(body.get("n") or 1)])


def run_engine(address, costs):
    async def serve():
        async with Instant(address, costs).listening():
            await asyncio.Future()

    uvloop.run(serve())


@contextmanager
def engine(address, costs):
    process = multiprocessing.Process(target=run_engine, args=(address, costs))
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


async def send(url, size, fields, token, connection=None):
    """Without a client library, whose own CPU would crowd the others out. No two prompts begin alike."""
    reader, writer = connection or await asyncio.open_connection(url.host, url.port, limit=1 << 22)
    prompt = f"{next(_NUMBERS)} ".ljust(size, "a")
    body = msgspec.json.encode({"model": "policy", "prompt": prompt, **fields})
    head = f"POST {PATH} HTTP/1.1\r\nHost: {url.host}\r\nAuthorization: Bearer {token}\r\n"
    writer.write(
        f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
    )
    headers = await reader.readuntil(b"\r\n\r\n")
    require(headers.startswith(b"HTTP/1.1 200"), f"{url} answered {headers}")
    return (reader, writer), headers


async def converse(url, requests, size, fields, token):
    connection = None
    for _ in range(requests):
        connection, headers = await send(url, size, fields, token, connection)
        length = re.search(rb"content-length: (\d+)", headers.lower())
        body = await (
            connection[0].readexactly(int(length[1])) if length else connection[0].readuntil(b"\r\n0\r\n\r\n")
        )
        is_whole = b"[DONE]" in body if fields.get("stream") else body.count(b'"index"') == fields.get("n", 1)
        require(is_whole and b'"error":' not in body, f"{url} answered {body[-200:]}")
    connection[1].close()


def cpu_seconds(process):
    """Of all its threads, to the nanosecond."""
    return (
        sum(
            int(each.read_text().split()[0]) for each in Path(f"/proc/{process.pid}/task").glob("*/schedstat")
        )
        / 1e9
    )


def microseconds(url, process, load, token=TOKEN):
    """For each token of a stream, and otherwise for each sample."""
    connections, requests, size, fields = load

    async def drive():
        await asyncio.gather(*(converse(URL(url), requests, size, fields, token) for _ in range(connections)))

    before = cpu_seconds(process)
    uvloop.run(drive())
    units = connections * requests * (fields["max_tokens"] if fields.get("stream") else fields.get("n", 1))
    return 1e6 * (cpu_seconds(process) - before) / units


def compare():
    subnet, figures = new_subnet(), {}
    with engine(f"{subnet}.10", Costs(step=0.01)), ExitStack() as stack:
        started = {
            name: stack.enter_context(routers.router(name, f"{subnet}.{number}", [f"{subnet}.10"]))
            for number, name in enumerate(NAMES, 1)
        }
        for kind, load in LOADS.items():
            rounds = [[microseconds(*started[name], load) for name in NAMES] for _ in range(ROUNDS)]
            figures[kind] = {name: round(median(each), 1) for name, *each in zip(NAMES, *rounds, strict=True)}
            print(kind, figures[kind], flush=True)
    return figures


def mebibytes_with_open_streams():
    subnet = new_subnet()

    async def hold(url, process):
        streams, fields = [], {"max_tokens": 4096, "stream": True}
        for _ in range(OPEN_STREAMS // 2000):
            streams += await asyncio.gather(*(send(url, 2048, fields, TOKEN) for _ in range(2000)))
        await asyncio.sleep(5)
        lines = [await reader.readuntil(b"\n\n") for (reader, _), _ in streams]
        require(all(b'" 0' in line for line in lines), "a stream did not begin with its first token")
        require(process.num_fds() > OPEN_STREAMS, "streams were closed")
        return round(process.memory_info().rss / 2**20)

    with (
        engine(f"{subnet}.10", Costs(step=1, batch=OPEN_STREAMS)),
        routers.router(routers.OURS, f"{subnet}.1", [f"{subnet}.10"], max_active=OPEN_STREAMS) as (
            url,
            process,
        ),
    ):
        return uvloop.run(hold(URL(url), process))


def agents_hop():
    """In front of real vLLM, with a tiny model."""
    from tests.support.models import Models

    loads = {
        "single": (8, 40, 16, {"max_tokens": 1}),
        "token": (16, 1, 16, {"max_tokens": 256, "stream": True, "ignore_eos": True}),
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        running_fleet("vllm", Models(Path(folder)).save(0), 1) as (cluster, fleet),
    ):
        agent = process_of(cluster.engines()[0])
        return {
            kind: round(median(microseconds(fleet.url, agent, load, fleet.token) for _ in range(3)))
            for kind, load in loads.items()
        }


def main():
    """With the argument `quick`, only the comparison."""
    routers.prepare()
    figures = compare()
    if sys.argv[1:] != ["quick"]:
        figures |= {"open_streams_mib": mebibytes_with_open_streams(), "agent": agents_hop()}
    report("gateway", figures["single"]["vllm-router"] / figures["single"][routers.OURS], **figures)


if __name__ == "__main__":
    main()
