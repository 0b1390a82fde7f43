"""Getting the revisions of the goal onto this pod's disk, while the engine serves."""

import asyncio
import logging
import time
from dataclasses import dataclass, field
from typing import Protocol

import aiohttp

from enginefleet.api import errors
from enginefleet.api.agent import BrokenEpoch, Delivery, Epoch, Need, Setback, Staged
from enginefleet.api.revision import Revision
from enginefleet.transport.logs import about
from enginefleet.transport.waiting import deadline
from enginefleet.weights.checkpoint import Checkpoint
from enginefleet_engine.agent import metrics, transfers
from enginefleet_engine.agent.context import Context
from enginefleet_engine.agent.engine import Engine
from enginefleet_engine.agent.relay import Relay
from enginefleet_engine.agent.steps import JoinBroadcast

log = logging.getLogger(__name__)

_MAX_RETRY_SECONDS = 300
_RELAY_RETRY_SECONDS = 0.2
_UPSTREAMS_FAULT = (
    errors.UnavailableError,
    errors.NotFoundError,
    errors.CorruptCheckpointError,
    errors.CorruptPatchError,
    errors.WrongBaseError,
)


class _NotYetError(Exception):
    """Nobody upstream has the weights so far, which is no failure of this agent."""


class Consumer(Protocol):
    """The engine's side of staging. A store has none."""

    @property
    def engine(self) -> Engine | None: ...

    @property
    def loaded(self) -> Checkpoint | None: ...

    async def get_ready(self, base: Checkpoint, checkpoint: Checkpoint, revision: Revision) -> bool:
        """Do all that can be done before a commit. Returns whether the commit needs a new engine."""


@dataclass
class Job:
    """The staging of one revision."""

    delivery: Delivery
    task: asyncio.Task[None] = field(init=False)
    receiving: Epoch | None = None
    upstream: str | None = None
    need: Need | None = None
    checkpoint: Checkpoint | None = None
    """Set on arrival. It may be loaded only once `staged` is set too."""
    staged: Staged | None = None
    setback: Setback | None = None

    @property
    def agreed(self) -> Checkpoint | None:
        """The checkpoint, once it is staged and the fleet has bound the revision to its digest."""
        checkpoint = self.checkpoint if self.staged else None
        return checkpoint if checkpoint and checkpoint.digest == self.delivery.revision.digest else None

    def survives(self, delivery: Delivery) -> bool:
        """Whether the work so far is still good for a newer delivery of the same revision."""
        wanted = delivery.revision.digest
        if delivery.revision.source != self.delivery.revision.source or self.upstream in delivery.silent:
            return False
        if self.checkpoint and wanted not in (None, self.checkpoint.digest):
            return False  # The source changed between two engines' fetches, and the other one was first.
        return self.receiving is None or self.receiving == delivery.epoch


class Staging:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.consumer: Consumer | None = None
        self.relay = Relay(context.store, context.changes)
        self.jobs: dict[int, Job] = {}
        self.serve: Job | None = None
        self.joined: str | None = None
        """The epoch whose communicator the engine may still have."""
        self.broken: BrokenEpoch | None = None

    def want(self, serve: Delivery | None, *others: Delivery | None) -> None:
        wanted = {delivery.revision.serial: delivery for delivery in (serve, *others) if delivery}
        for serial, job in list(self.jobs.items()):
            if serial not in wanted or not job.survives(wanted[serial]):
                if job.receiving:
                    self._break(job.receiving, errors.GroupFailedError("the broadcast was called off"))
                self.jobs.pop(serial).task.cancel()
        for serial, delivery in wanted.items():
            if serial not in self.jobs:
                job = self.jobs[serial] = Job(delivery)
                job.task = asyncio.create_task(self._pursue(job))
            self.jobs[serial].delivery = delivery
        self.serve = self.jobs[serve.revision.serial] if serve else None

    def discard(self, damaged: Checkpoint) -> None:
        """Drop a checkpoint and the jobs that got it. The goal will start them again."""
        log.error("the files of %s are damaged on disk; fetching them again", damaged.digest)
        store = self._context.store
        transfers.evict(store, keep=store.checkpoints.keys() - {damaged.digest})
        for job in self.jobs_for(damaged.digest):
            self.jobs.pop(job.delivery.revision.serial).task.cancel()
        self.serve = None
        self._context.changes.notify()

    def jobs_for(self, digest: str) -> list[Job]:
        return [job for job in self.jobs.values() if job.delivery.revision.digest == digest]

    async def take_upload(self, digest: str, body: aiohttp.StreamReader) -> None:
        if not (jobs := self.jobs_for(digest)):
            raise errors.InvalidRequestError(f"this engine does not wait for {digest}")
        try:
            await transfers.from_stream(self.relay, body, digest, edits=bool(self.consumer))
        except errors.DiskFullError as error:
            for job in jobs:
                job.setback = Setback(serial=job.delivery.revision.serial, failure=error.to_failure())
            raise
        finally:
            self._context.changes.notify()

    async def _pursue(self, job: Job) -> None:
        changes = self._context.changes
        pause = 1.0
        while not job.staged:
            delivery = await changes.until(lambda: self._way(job))
            began = time.monotonic()
            try:
                await self._attempt(job, delivery)
                metrics.STAGING.observe(time.monotonic() - began)
            except errors.GroupFailedError as error:
                log.warning("the broadcast failed: %s", error, extra=about(delivery.revision))
            except _NotYetError:
                await changes.within(_RELAY_RETRY_SECONDS, lambda: job.delivery != delivery)  # noqa: B023
            except Exception as error:
                known = error if isinstance(error, errors.FleetError) else errors.FleetError(repr(error))
                log.warning(
                    "cannot stage: %s", known, exc_info=known is not error, extra=about(delivery.revision)
                )
                job.checkpoint = None
                job.setback = Setback(
                    serial=delivery.revision.serial,
                    failure=known.to_failure(),
                    tried_peers=bool(delivery.peers),
                )
                changes.notify()
                if isinstance(error, errors.IncompatibleCheckpointError):
                    return
                # A source may still be being written. A costly attempt is repeated that much more rarely.
                pause = min(max(2 * pause, 5 * (time.monotonic() - began)), _MAX_RETRY_SECONDS)
                await changes.within(pause, lambda: job.delivery != delivery)  # noqa: B023
            changes.notify()

    def _way(self, job: Job) -> Delivery | None:
        """The delivery, if it offers a way to go on now. Otherwise the job says what it needs."""
        delivery, revision = job.delivery, job.delivery.revision
        possible = (
            revision.digest in self._context.store.checkpoints
            or delivery.relays
            or delivery.peers
            or delivery.source
            or self._usable_epoch(delivery)
        )
        need = None
        if not possible and delivery.upload and revision.digest:
            need = Need(digest=revision.digest, held=tuple(sorted(self._context.store.checkpoints)))
        if need != job.need:
            job.need = need
            self._context.changes.notify()
        return delivery if possible else None

    def _usable_epoch(self, delivery: Delivery) -> Epoch | None:
        epoch = delivery.epoch
        broken = epoch and self.broken and self.broken.key == epoch.key
        consumer = self.consumer
        return epoch if consumer and consumer.engine and not broken else None

    async def _attempt(self, job: Job, delivery: Delivery) -> None:
        context, revision = self._context, delivery.revision
        seconds = context.goal.sync.timeout_seconds
        late = errors.DeadlineExceededError(f"staging took over {seconds} s; see spec.sync.timeoutSeconds")
        async with deadline(seconds, lambda: late):
            checkpoint, pinned = await self._obtain(job, delivery)
            job.checkpoint = checkpoint
            if job.delivery.revision.digest not in (None, checkpoint.digest):
                return  # The version was bound to other content meanwhile.
            needs_restart = False
            if self.consumer and revision.origin != "adapter":
                # On a new pod the served checkpoint is needed to compare with, if it can be had at all.
                await context.changes.until(lambda: self._base() or self._is_alone(job))
                if base := self._base():
                    if revision.origin != "fleet" and revision.source and job is not self.serve:
                        checkpoint.outline.check_follows(base.outline)
                    needs_restart = await self.consumer.get_ready(base, checkpoint, job.delivery.revision)
        job.setback = None
        job.staged = Staged(
            serial=revision.serial,
            digest=checkpoint.digest,
            pinned_source=pinned,
            needs_restart=needs_restart,
        )

    def _base(self) -> Checkpoint | None:
        serve, consumer = self.serve, self.consumer
        return serve.checkpoint if serve and serve.staged else consumer.loaded if consumer else None

    def _is_alone(self, job: Job) -> bool:
        serve = self.serve
        if serve is None or serve is job or serve.setback:
            return True
        return not (serve.checkpoint or serve.delivery.peers or serve.delivery.source)

    async def _obtain(self, job: Job, delivery: Delivery) -> tuple[Checkpoint, str | None]:
        store, revision = self._context.store, delivery.revision
        failure: errors.FleetError = errors.WeightsUnavailableError("nobody has these weights")
        if digest := revision.digest:
            if digest in store.checkpoints:
                return store.checkpoints[digest], None
            if epoch := self._usable_epoch(delivery):
                return await self._receive(job, epoch, digest), None
            for job.upstream in dict.fromkeys([*delivery.relays, *delivery.peers]):
                try:
                    peer, edits = self._context.peer(job.upstream), bool(self.consumer)
                    return await transfers.from_peer(self.relay, peer, digest, edits=edits), None
                except _UPSTREAMS_FAULT as error:
                    log.info("cannot fetch from %s: %s", job.upstream, error, extra=about(revision))
                    failure = error
                finally:
                    job.upstream = None
        if source := delivery.source:
            return await transfers.from_source(store, source, digest, adapter=revision.origin == "adapter")
        raise failure if delivery.peers else _NotYetError

    async def _receive(self, job: Job, epoch: Epoch, digest: str) -> Checkpoint:
        context = self._context
        consumer, base = self.consumer, self._base()
        assert consumer and consumer.engine and base
        self.joined = epoch.key
        job.receiving, job.need = epoch, Need(digest=digest, epoch=epoch)
        context.changes.notify()
        try:
            offset = job.delivery.rank_offset
            await consumer.engine.take(
                JoinBroadcast(base=base.digest, digest=digest, epoch=epoch, rank_offset=offset)
            )
            return context.store.checkpoints[digest]
        except errors.FleetError as error:
            self._break(epoch, error)
            if isinstance(error, errors.EngineFailedError):
                raise errors.GroupFailedError(str(error)) from error
            raise
        finally:
            job.receiving = job.need = None

    def _break(self, epoch: Epoch, error: errors.FleetError) -> None:
        self.broken = BrokenEpoch(key=epoch.key, failure=error.to_failure())
