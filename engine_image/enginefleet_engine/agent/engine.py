"""One run of the engine's process, and the plug-in in each of its workers."""

import asyncio
import os
import re
import secrets
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from typing import NoReturn

import aiohttp

from enginefleet.api.agent import EngineConfig
from enginefleet.api.errors import EngineFailedError
from enginefleet.transport.waiting import race
from enginefleet.weights.checkpoint import Checkpoint
from enginefleet.weights.folder import WEIGHTS_FILE
from enginefleet.weights.store import Store, reporting_full_disk
from enginefleet_engine.drivers import DRIVERS
from enginefleet_engine.drivers.base import HOST, Driver
from enginefleet_engine.plugin.orders import SOCKETS_ENV, SWAP_ENV, Order, Outcome, socket_path

_CHECK_SECONDS = 5
_SILENCE_SECONDS = 60
_STOP_SECONDS = 5
_EXCEPTION = re.compile(r"\b(?:\w+(?:Error|Exception)|error|Value error)[:,] .*")


class Engine:
    def __init__(
        self, driver: Driver, model: Path, sockets: Path, process: asyncio.subprocess.Process
    ) -> None:
        self.driver = driver
        self.incarnation = secrets.token_hex(4)
        self.ranks = driver.config.tensor_parallel
        self.loading = False
        """A load blocks the engine for as long as it takes, and has a deadline of its own."""
        self._model = model
        self._sockets = sockets
        self._process = process
        self._exceptions: deque[str] = deque(maxlen=50)

    async def started(self) -> None:
        while not await self._responds():
            await asyncio.sleep(0.25)
        # The side files stay, since the engine may read them again. This frees the weights' disk space.
        (self._model / WEIGHTS_FILE).unlink()
        self._exceptions.clear()

    async def order(self, order: Order) -> list[Outcome]:
        """Have every rank carry out an order. The first failure ends the wait."""
        line = order.model_dump_json(exclude_none=True).encode() + b"\n"
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._order(rank, line)) for rank in range(self.ranks)]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [task.result() for task in tasks]

    async def until_exit(self) -> NoReturn:
        """Copy the engine's output to the pod's log, and raise with the cause when the engine ends."""
        await race(self._copy_output(), self._exited())
        causes = "; ".join(list(dict.fromkeys(self._exceptions))[:3]) or "see the pod's log"
        raise EngineFailedError(f"{self.driver.package} ended with status {await self._exited()}: {causes}")

    async def until_silent(self) -> NoReturn:
        heard = time.monotonic()
        while time.monotonic() - heard < _SILENCE_SECONDS:
            await asyncio.sleep(_CHECK_SECONDS)
            if self.loading or await self._responds():
                heard = time.monotonic()
        raise EngineFailedError(f"{self.driver.package} has not answered for {_SILENCE_SECONDS} s")

    async def stop(self) -> None:
        """Let the engine release its shared memory, then kill whatever is left of it."""
        for number in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._exited(), _STOP_SECONDS)

    async def _exited(self) -> int:
        # Process.wait() also waits for the output to close, which an orphaned worker would keep open.
        while self._process.returncode is None:
            await asyncio.sleep(0.1)
        return self._process.returncode

    async def _copy_output(self) -> None:
        assert self._process.stdout
        rest = b""
        while chunk := await self._process.stdout.read(1 << 16):
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
            *lines, rest = (rest[-1000:] + chunk).split(b"\n")
            for line in lines:
                if b"WARNING" not in line and (
                    found := _EXCEPTION.search(line[:1000].decode(errors="replace"))
                ):
                    self._exceptions.append(found[0].strip()[:500])

    async def _responds(self) -> bool:
        if not await self.driver.is_healthy(_CHECK_SECONDS):
            return False
        try:
            await asyncio.wait_for(self.order(Order()), _CHECK_SECONDS)
        except (EngineFailedError, TimeoutError):
            return False
        return True

    async def _order(self, rank: int, line: bytes) -> Outcome:
        try:
            reader, writer = await asyncio.open_unix_connection(
                socket_path(self._sockets, rank), limit=1 << 26
            )
            with closing(writer):
                writer.write(line)
                outcome = Outcome.model_validate_json(await reader.readuntil(b"\n"))
        except (OSError, asyncio.IncompleteReadError) as error:
            raise EngineFailedError(f"the engine's worker {rank} does not answer: {error}") from error
        if outcome.failure:
            raise outcome.failure.to_error()
        return outcome


@asynccontextmanager
async def running(
    config: EngineConfig, checkpoint: Checkpoint, store: Store, session: aiohttp.ClientSession
) -> AsyncIterator[Engine]:
    """An engine that is starting with the checkpoint's weights, and is gone when the block ends."""
    kind = DRIVERS[config.type]
    kind.check_installed()
    with socket.create_server((HOST, 0)) as probe:
        driver = kind(config, session, probe.getsockname()[1], checkpoint.outline.vocabulary)
    model = store.scratch()
    try:
        with reporting_full_disk():
            await asyncio.to_thread(checkpoint.link_into, model)
        with tempfile.TemporaryDirectory(prefix="workers-") as sockets:
            process = await asyncio.create_subprocess_exec(
                sys.executable,
                *driver.arguments(model),
                env=driver.environment(config)
                | driver.credentials
                | {SOCKETS_ENV: sockets}
                | ({SWAP_ENV: "1"} if config.swaps else {}),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
                preexec_fn=os.setpgrp,  # uvloop has no `process_group`.
            )
            engine = Engine(driver, model, Path(sockets), process)
            try:
                yield engine
            finally:
                await engine.stop()
    finally:
        await asyncio.to_thread(shutil.rmtree, model)
