"""Keeping the trainer's process running, as a Job would, and noting what it publishes."""

import asyncio
import itertools
import json
import signal
import sys
import time
from asyncio.subprocess import PIPE
from contextlib import suppress
from math import inf

from benchmarks.chaos.journal import Publish
from enginefleet.transport.waiting import Changes


class Trainer:
    def __init__(self, url, token, seconds, publishes):
        self._settings = {"url": url, "token": token, "seconds": seconds}
        self._publishes = publishes
        self.changes = Changes()
        self.pid = None
        """Set once it has begun to publish."""

    async def run(self):
        """Every other time it resumes from an earlier version, whose numbers then name other weights."""
        for life in itertools.count():
            last = self._publishes[-1] if self._publishes else None
            if rewind := bool(life % 2):
                version = max(last.version - 3, 1)
            else:
                version = 1 + max((each.version for each in self._publishes), default=0)
            await self._live(step=last.step + 1 if last else 1, version=version, rewind=rewind)

    async def next_publish(self):
        known = len(self._publishes)
        await self.changes.until(lambda: len(self._publishes) > known)
        return self._publishes[-1]

    async def _live(self, **start):
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "benchmarks.chaos.training", stdin=PIPE, stdout=PIPE, start_new_session=True
        )
        try:
            process.stdin.write(json.dumps(self._settings | start).encode())
            process.stdin.close()
            async for line in process.stdout:
                if "began" in (facts := json.loads(line)):
                    self._publishes.append(Publish(seconds=self._settings["seconds"], **facts))
                else:
                    vars(self._publishes[-1]).update(facts)
                self.pid = process.pid
                self.changes.notify()
            if (code := await process.wait()) != -signal.SIGKILL:
                raise RuntimeError(f"the trainer ended with status {code}")
        finally:
            self.pid = None
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
        if (last := self._publishes[-1]).ended == inf:
            last.ended, last.error = time.monotonic(), "Killed"
            self.changes.notify()
