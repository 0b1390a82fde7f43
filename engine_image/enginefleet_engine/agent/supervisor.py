"""Keeping the engine running, at the revision that the goal says to serve."""

import logging
import time
from contextlib import AbstractAsyncContextManager
from typing import NoReturn

import aiohttp

from enginefleet.api import errors
from enginefleet.api.agent import Setback
from enginefleet.api.revision import Revision
from enginefleet.transport.waiting import deadline, race
from enginefleet.weights.store import Checkpoint
from enginefleet_engine.agent.engine import Engine, running
from enginefleet_engine.agent.gate import Gate
from enginefleet_engine.agent.staging import Context, Staging

log = logging.getLogger(__name__)

_MAX_RETRY_SECONDS = 300
_COMMIT_SECONDS = 60
_SLOWEST_LOAD_BYTES_PER_SECOND = 100e6


class Supervisor:
    def __init__(
        self, context: Context, staging: Staging, gate: Gate, session: aiohttp.ClientSession
    ) -> None:
        self._context = context
        self._staging = staging
        self._gate = gate
        self._session = session
        self._pause = 1.0
        self.engine: Engine | None = None
        """Set once it is up."""
        self.loaded: Checkpoint | None = None
        """What the engine holds, or is starting with."""
        self.committing: Checkpoint | None = None
        self.setback: Setback | None = None
        self.stall_milliseconds: int | None = None

    async def run(self) -> NoReturn:
        context = self._context
        while True:
            revision, checkpoint = await context.changes.until(self._wanted)
            self.loaded = checkpoint
            context.changes.notify()
            log.info("starting %s with version %d", context.config.type, revision.version)
            had_started = False
            try:
                async with running(context.config, checkpoint, context.store, self._session) as engine:
                    try:
                        await race(engine.until_exit(), self._operate(engine, revision))
                    finally:
                        had_started = self.engine is not None
                        self._withdraw()
            except errors.FleetError as error:
                self._withdraw()
                if had_started:
                    log.error("%s", error)
                else:
                    await self._set_back(revision, error)

    def _wanted(self) -> tuple[Revision, Checkpoint] | None:
        job = self._staging.serve
        # A revision without a digest has not been agreed on, so it must not be served.
        if job and job.staged and job.checkpoint and job.delivery.revision.digest == job.checkpoint.digest:
            return job.delivery.revision, job.checkpoint
        return None

    def _withdraw(self) -> None:
        self._gate.close()
        self._gate.requests.interrupt(errors.EngineFailedError("the engine stopped during the request"))
        self.engine = self.loaded = self._gate.live = self.stall_milliseconds = None
        self._context.changes.notify()

    async def _operate(self, engine: Engine, revision: Revision) -> None:
        seconds = self._context.goal.sync.timeout_seconds
        late = errors.EngineFailedError(
            f"the engine did not start in {seconds} s; see spec.sync.timeoutSeconds"
        )
        async with deadline(seconds, lambda: late):
            await engine.started()
            await engine.driver.label(revision.stamp)
        self._gate.advance(revision.stamp)
        self.engine, self.setback, self._pause = engine, None, 1.0
        await race(engine.until_silent(), self._follow(engine))

    async def _follow(self, engine: Engine) -> None:
        """Commit each new revision. Returns, with no request running, if one needs a new engine."""
        context, gate = self._context, self._gate
        while True:
            serve = context.goal.serve
            if serve and serve.revision.stamp == gate.live:
                log.info("serving version %d (serial %d)", serve.revision.version, serve.revision.serial)
                gate.open(engine.driver)
            context.changes.notify()
            revision, checkpoint = await context.changes.until(self._next)
            assert self.loaded
            try:
                self.committing = checkpoint
                if await context.settings.differences(self.loaded, checkpoint):
                    gate.close()
                    context.changes.notify()
                    await self._drain()
                    return
                await self._commit(engine, revision, checkpoint)
            except errors.EngineFailedError:
                raise
            except errors.FleetError as error:
                await self._set_back(revision, error)
            finally:
                self.committing = None

    def _next(self) -> tuple[Revision, Checkpoint] | None:
        wanted = self._wanted()
        return wanted if wanted and wanted[0].stamp != self._gate.live else None

    async def _commit(self, engine: Engine, revision: Revision, checkpoint: Checkpoint) -> None:
        gate, driver = self._gate, engine.driver
        with gate.held():
            await self._settle_requests(revision)
            began = time.monotonic()
            try:
                async with _promptly(_COMMIT_SECONDS):
                    await driver.pause()
                refusal = await self._load(engine, checkpoint)
                async with _promptly(_COMMIT_SECONDS):
                    if not refusal:
                        await driver.label(revision.stamp)
                        self.loaded = checkpoint
                        gate.advance(revision.stamp)
                    await driver.resume()
            except BaseException:
                gate.close()  # Nobody knows what the engine holds now.
                raise
        if refusal:
            raise refusal
        self.stall_milliseconds = round(1000 * (time.monotonic() - began))
        self.setback, self._pause = None, 1.0

    async def _load(self, engine: Engine, checkpoint: Checkpoint) -> errors.LoadFailedError | None:
        """Leave the engine with the new weights or, returning its refusal, with all of the old ones."""
        assert self.loaded
        try:
            if checkpoint.digest != self.loaded.digest:
                await _reload(engine, checkpoint)
        except errors.LoadFailedError as refusal:
            try:
                await _reload(engine, self.loaded)
            except errors.LoadFailedError as error:
                raise errors.EngineFailedError(f"the old weights could not be restored: {error}") from refusal
            return refusal
        return None

    async def _settle_requests(self, revision: Revision) -> None:
        live, mode = self._gate.live, self._context.goal.sync.in_flight
        assert live
        # An engine that lags may skip the revision that asked for the rewind.
        rewound = revision.published and (revision.published.rewind or revision.version < live.version)
        if rewound or mode == "abort":
            why = "the trainer rewound" if rewound else "the fleet has inFlight: abort"
            cause = errors.GenerationAbortedError(f"version {revision.version} ended this request: {why}")
            await self._gate.requests.drain(0, cause)
        elif mode == "drain":
            await self._drain()

    async def _drain(self) -> None:
        seconds = self._context.goal.sync.timeout_seconds
        cause = errors.GenerationAbortedError(f"the request held an update up for {seconds} s")
        await self._gate.requests.drain(seconds, cause)

    async def _set_back(self, revision: Revision, error: errors.FleetError) -> None:
        """Report that the engine will not take the revision, and wait for another or for a new try."""
        log.error("version %d: %s", revision.version, error)
        changes = self._context.changes
        self.setback = Setback(serial=revision.serial, failure=error.to_failure(), loading=True)
        self._pause = min(4 * self._pause, _MAX_RETRY_SECONDS)
        changes.notify()
        await changes.within(
            self._pause, lambda: (new := self._wanted()) and new[0].serial != revision.serial
        )


async def _reload(engine: Engine, checkpoint: Checkpoint) -> None:
    engine.loading = True
    try:
        async with _promptly(_COMMIT_SECONDS + checkpoint.outline.nbytes / _SLOWEST_LOAD_BYTES_PER_SECOND):
            await engine.driver.load(checkpoint.path)
    finally:
        engine.loading = False


def _promptly(seconds: float) -> AbstractAsyncContextManager[None]:
    late = errors.EngineFailedError(f"the engine did not finish a step of an update in {seconds:.0f} s")
    return deadline(seconds, lambda: late)
