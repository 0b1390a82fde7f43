"""The engine's process in this pod."""

import asyncio
import os
import re
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import NoReturn

from enginefleet.api.errors import EngineFailedError, OutOfMemoryError
from enginefleet.api.names import SHARED_MEMORY_ENV
from enginefleet.transport.waiting import race
from enginefleet_engine.agent.causes import Causes

_STOP_SECONDS = 5
# The container's own, under cgroups v2 and v1.
_OOM_COUNTS = (Path("/sys/fs/cgroup/memory.events"), Path("/sys/fs/cgroup/memory/memory.oom_control"))
_SEGMENTS = ("nccl-*", "psm_*", "torch_*", "cuda.shm.*", "sem.mp-*")


class Process:
    def __init__(self, name: str, process: asyncio.subprocess.Process) -> None:
        self._name = name
        self._process = process
        self.note_healthy()

    def note_healthy(self) -> None:
        """What has happened so far is not why it will end."""
        self._causes, self._oom_kills = Causes(), _oom_kills()

    async def until_exit(self) -> NoReturn:
        """Copy the engine's output to the pod's log, and raise with the cause when the engine ends."""
        await race(self._copy_output(), self._exited())
        with suppress(TimeoutError):
            await asyncio.wait_for(self._copy_output(), 0.1)  # Its last words may still be in the pipe.
        raise self._causes.error(self._name, await self._exited())

    def exceptions(self) -> list[str]:
        """The first that it has logged since it was last healthy."""
        return self._causes.exceptions()

    def lack_of_memory(self) -> str | None:
        return self._causes.lack_of_memory(oom_killed=_oom_kills() > self._oom_kills)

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
                self._causes.note(line[:1000].decode(errors="replace"))
        self._causes.note(rest[:1000].decode(errors="replace"))


def _oom_kills() -> int:
    text = "".join(path.read_text() for path in _OOM_COUNTS if path.exists())
    return sum(map(int, re.findall(r"^oom_kill (\d+)", text, re.MULTILINE)))


@asynccontextmanager
async def spawned(name: str, arguments: list[str], environment: dict[str, str]) -> AsyncIterator[Process]:
    clear_shared_memory(Path(os.environ[SHARED_MEMORY_ENV]))
    process = Process(
        name,
        await asyncio.create_subprocess_exec(
            sys.executable,
            *arguments,
            env=environment,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            preexec_fn=os.setpgrp,  # uvloop has no `process_group`.
        ),
    )
    try:
        yield process
    except EngineFailedError as error:
        # Not only when it exits: a call to a dead worker may fail first, and its server may hang.
        if cause := process.lack_of_memory():
            raise OutOfMemoryError(f"{name} ran out of memory: {cause}") from error
        raise
    finally:
        await process.stop()


def clear_shared_memory(folder: Path) -> None:
    """The volume outlasts the engine. What killed ones leave would fill it, and fail every later start."""
    for pattern in _SEGMENTS:
        for segment in folder.glob(pattern):
            segment.unlink(missing_ok=True)
