"""Keeping the engine running, at the revision that the goal says to serve."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import NoReturn

import aiohttp

from enginefleet.api import errors
from enginefleet.api.agent import EngineConfig, Setback
from enginefleet.api.revision import Commit, Revision
from enginefleet.transport.logs import about
from enginefleet.transport.waiting import deadline, race
from enginefleet.weights.checkpoint import Checkpoint
from enginefleet_engine.agent import metrics, trial
from enginefleet_engine.agent.committing import Committer, drain, promptly
from enginefleet_engine.agent.context import Context
from enginefleet_engine.agent.engine import Engine, run_engine
from enginefleet_engine.agent.gate import Gate
from enginefleet_engine.agent.settings import Settings
from enginefleet_engine.agent.staging import Staging
from enginefleet_engine.agent.swaps import Swaps
from enginefleet_engine.drivers import DRIVERS
from enginefleet_engine.plugin.orders import Order

log = logging.getLogger(__name__)

_MAX_RETRY_SECONDS = 300


class Supervisor:
    def __init__(
        self,
        config: EngineConfig,
        context: Context,
        staging: Staging,
        gate: Gate,
        session: aiohttp.ClientSession,
    ) -> None:
        self.config = config
        self._context = context
        self._settings = Settings(config)
        self._swaps: Swaps | None = None
        self._condemned: errors.FleetError | None = None
        self._staging = staging
        self._gate = gate
        self._session = session
        self._pause = 1.0
        self._has_started = False
        self.engine: Engine | None = None
        """Set once it is up."""
        self.loaded: Checkpoint | None = None
        """What the engine holds, or is starting with."""
        self.committing: Checkpoint | None = None
        self.setback: Setback | None = None
        self.commit: Commit | None = None
        self.failure: errors.Failure | None = None
        """Why the last run of the engine ended, until the next is up."""

    async def run(self) -> NoReturn:
        context = self._context
        while True:
            revision, checkpoint = await context.changes.until(self._startable)
            self.loaded = checkpoint
            # If the last engine was ended for differing from these files, the files may have been wrong.
            if not await asyncio.to_thread(checkpoint.is_intact):
                self.loaded = None
                self._staging.discard(checkpoint)
                continue
            context.changes.notify()
            log.info("starting %s", self.config.type, extra=about(revision))
            self._has_started = False
            try:
                operate = partial(self._operate, revision)
                await run_engine(self.config, checkpoint, context, self._session, operate)
            except errors.FleetError as error:
                metrics.FAILURES.inc()
                self.failure = error.to_failure()
                self._withdraw()
                if self._has_started and not context.goal.canary:
                    log.error("%s", error)
                else:
                    serve = context.goal.serve if self._has_started else None
                    await self._set_back(serve.revision if serve else revision, error)

    async def get_ready(self, base: Checkpoint, checkpoint: Checkpoint, revision: Revision) -> bool:
        if differences := await self._restart_causes(base, checkpoint):
            log.info("a restart is needed for: %s", ", ".join(differences), extra=about(revision))
            return True
        # The serial's label commits a staged swap, so none is staged until the serial is bound to a digest.
        if (swaps := self._swaps) and revision.digest == checkpoint.digest:
            # Whatever goes wrong here is the engine's trouble and not the version's. The commit tries again.
            with suppress(errors.EngineFailedError, errors.WeightsDivergedError):
                async with swaps.turn, self._watching_for_divergence(swaps):
                    if self.loaded is base and checkpoint is not base:
                        await swaps.prepare(base, checkpoint, revision.stamp)
        return False

    async def verify(self) -> None:
        """Compare all live weights with the version's. Commits may come between the parts."""
        if not DRIVERS[self.config.type].has_plugin:
            raise errors.UnavailableError("this kind of engine does not show its live weights")
        swaps = self._swaps
        first: int | None = 0
        while first is not None:
            if swaps is None or swaps is not self._swaps:
                raise errors.UnavailableError("the engine is starting")
            async with swaps.turn, self._watching_for_divergence(swaps):
                if self.loaded and swaps is self._swaps:
                    first = await swaps.verify(self.loaded, first)

    @asynccontextmanager
    async def _watching_for_divergence(self, swaps: Swaps) -> AsyncIterator[None]:
        try:
            async with promptly(3 * self._context.goal.sync.timeout_seconds):  # It may have to drain, too.
                yield
        except errors.WeightsDivergedError as error:
            if swaps is self._swaps:
                self._gate.close()
                self._gate.requests.interrupt(errors.EngineFailedError(str(error)))
                self._condemned = error
                self._context.changes.notify()
            raise

    async def _keep_verifying(self) -> NoReturn:
        context = self._context
        while not self._condemned:
            seconds = context.goal.sync.verify_seconds

            def is_disturbed(period: int = seconds) -> bool:
                return bool(self._condemned) or context.goal.sync.verify_seconds != period

            if not await context.changes.within(seconds, is_disturbed):
                try:
                    await self.verify()
                except (errors.DiskFullError, errors.UnavailableError) as error:
                    log.warning("cannot verify the weights: %s", error)
        raise self._condemned

    async def _leave_old_epochs(self, engine: Engine) -> NoReturn:
        context, staging = self._context, self._staging
        while True:
            key = await context.changes.until(
                lambda: staging.joined if staging.joined != context.goal.epoch else None
            )
            staging.joined = None
            await engine.order(Order(leave=key))

    def _startable(self) -> tuple[Revision, Checkpoint] | None:
        return self._wanted() if len(self._context.goal.followers) == self.config.shape.pods - 1 else None

    async def _restart_causes(self, old: Checkpoint, new: Checkpoint) -> list[str]:
        differences = await self._settings.differences(old, new)
        is_live = DRIVERS[self.config.type].has_plugin and self._context.goal.sync.method != "restart"
        return differences or ([] if is_live or old.digest == new.digest else ["weights"])

    def _wanted(self) -> tuple[Revision, Checkpoint] | None:
        job = self._staging.serve
        return (job.delivery.revision, job.agreed) if job and job.agreed else None

    def _withdraw(self) -> None:
        self._gate.close()
        self._gate.requests.interrupt(errors.EngineFailedError("the engine stopped during the request"))
        self.engine = self.loaded = self._gate.live = self.commit = self._swaps = self._condemned = None
        self._context.changes.notify()

    async def _operate(self, revision: Revision, engine: Engine) -> None:
        try:
            swaps = await self._start(engine, revision)
            await race(
                engine.until_silent(),
                self._keep_verifying(),
                self._leave_old_epochs(engine),
                self._follow(engine, swaps),
                self._gate.adapters.run(engine.driver, swaps.turn),
            )
        finally:
            self._withdraw()  # Before the process is ended, which takes a while.

    async def _start(self, engine: Engine, revision: Revision) -> Swaps:
        seconds = self._context.goal.sync.timeout_seconds
        late = errors.EngineFailedError(
            f"the engine did not start in {seconds} s; see spec.sync.timeoutSeconds"
        )
        swaps = Swaps(engine)

        async def prepare() -> None:
            assert self.loaded
            await (swaps.prove(self.loaded) if self.config.swaps else swaps.note_reload())
            await engine.driver.label(revision.stamp)

        async with deadline(seconds, lambda: late):
            await engine.started()
            # Silence is no fault yet: the first step may compile kernels for minutes.
            await race(prepare(), engine.until_a_rank_ends())
        self._gate.live = revision.stamp
        self.engine, self._swaps, self.setback, self._pause = engine, swaps, None, 1.0
        self._has_started, self.failure = True, None
        return swaps

    async def _follow(self, engine: Engine, swaps: Swaps) -> None:
        """Commit each new revision. Returns, with no request running, if one needs a new engine."""
        context, gate = self._context, self._gate
        while True:
            was_on_trial = await self._serve(engine)
            revision, checkpoint = await context.changes.until(self._next)
            assert self.loaded
            try:
                self.committing = checkpoint
                restarts = await self._restart_causes(self.loaded, checkpoint)
                # No request goes on under weights that are unproven, or with a cache from such weights.
                if restarts or context.goal.canary or was_on_trial:
                    gate.close()
                    context.changes.notify()
                    await drain(gate, context.goal.sync)
                if restarts:
                    return
                async with swaps.turn, self._watching_for_divergence(swaps):
                    await self._commit(engine, swaps, revision, checkpoint)
            except (errors.EngineFailedError, errors.WeightsDivergedError):
                raise
            except errors.FleetError as error:
                await self._set_back(revision, error)
            finally:
                self.committing = None

    async def _serve(self, engine: Engine) -> bool:
        """Open the gate, if the goal's revision is live. Returns whether the next cut a trial of it short."""
        context, gate = self._context, self._gate
        serve, canary = context.goal.serve, context.goal.canary
        if not serve or serve.revision.stamp != gate.live or self._condemned:
            context.changes.notify()
            return False
        revision, gate.answered, gate.failed = serve.revision, 0, 0

        def verdict() -> errors.FleetError | None:
            return (
                trial.judge(checks, gate.answered, gate.failed) if (checks := context.goal.canary) else None
            )

        try:
            if canary:
                async with promptly(context.goal.sync.timeout_seconds):
                    await trial.probe(engine.driver, canary)
            log.info("serving", extra=about(revision))
            gate.open(engine.driver)
            context.changes.notify()
            await context.changes.until(lambda: not context.goal.canary or verdict() or self._next())
            if failure := verdict():
                raise failure
        except errors.CanaryFailedError as error:
            log.error("%s", error, extra=about(revision))
            gate.close()
            self.setback = Setback(serial=revision.serial, failure=error.to_failure(), loading=True)
            context.changes.notify()
            # If the fleet has completed the version all the same, this engine is of more use serving it.
            await context.changes.until(lambda: self._next() or context.goal.floor == revision.serial)
            if self._next():
                return True
            self.setback = None
            return await self._serve(engine)
        return bool(canary and context.goal.serve and context.goal.serve.revision.serial != revision.serial)

    def _next(self) -> tuple[Revision, Checkpoint] | None:
        wanted = self._wanted()
        return wanted if wanted and wanted[0].stamp != self._gate.live else None

    async def _commit(self, engine: Engine, swaps: Swaps, revision: Revision, checkpoint: Checkpoint) -> None:
        assert self.loaded
        committer = Committer(engine, swaps, self._gate, self._context.goal.sync)
        outcome = await committer.commit(self.loaded, checkpoint, revision)
        if isinstance(outcome, errors.LoadFailedError):
            await swaps.note_reload()
            raise outcome
        self.loaded, self.commit, self.setback, self._pause = checkpoint, outcome, None, 1.0
        self._context.changes.notify()
        metrics.STALLS.labels(outcome.method).observe(outcome.stall_microseconds / 1e6)
        if outcome.method == "Reload":
            await swaps.note_reload()

    async def _set_back(self, revision: Revision, error: errors.FleetError) -> None:
        """Report that the engine will not take the revision, and wait for another or for a new try."""
        log.error("%s", error, extra=about(revision))
        changes = self._context.changes
        self.setback = Setback(serial=revision.serial, failure=error.to_failure(), loading=True)
        self._pause = min(4 * self._pause, _MAX_RETRY_SECONDS)
        changes.notify()
        await changes.within(
            self._pause, lambda: (new := self._wanted()) and new[0].serial != revision.serial
        )
