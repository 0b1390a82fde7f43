"""Keeping one run of an engine supplied with the goal's LoRA adapters."""

import asyncio
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from enginefleet.api import errors
from enginefleet.api.agent import Setback
from enginefleet.transport.waiting import deadline
from enginefleet.weights.checkpoint import Checkpoint
from enginefleet.weights.folder import ADAPTER_WEIGHTS, WEIGHTS_FILE
from enginefleet_engine.agent.context import Context
from enginefleet_engine.agent.staging import Staging
from enginefleet_engine.drivers.base import Driver

log = logging.getLogger(__name__)

_LOAD_SECONDS = 300


@dataclass
class _Loaded:
    folder: Path
    requests: int = 0


class Adapters:
    """Each revision has its own name in the engine, so a request ends with the one that it began with."""

    def __init__(self, context: Context, staging: Staging) -> None:
        self.setbacks: dict[int, Setback] = {}
        self._context = context
        self._staging = staging
        self._loaded: dict[int, _Loaded] = {}

    @property
    def serials(self) -> tuple[int, ...]:
        return tuple(sorted(self._loaded))

    @property
    def names(self) -> list[str]:
        return list(self._context.goal.adapters)

    @contextmanager
    def using(self, name: str | None) -> Iterator[int | None]:
        """The serial of the adapter's newest revision that is loaded."""
        if name is None:
            yield None
            return
        if (serial := self._choice(name)) is None:
            raise self._why_not(name)
        loaded = self._loaded[serial]
        loaded.requests += 1
        try:
            yield serial
        finally:
            loaded.requests -= 1
            if not loaded.requests and self._choice(name) != serial:
                self._context.changes.notify()

    async def run(self, driver: Driver, turn: asyncio.Lock) -> NoReturn:
        changes = self._context.changes
        late = errors.EngineFailedError(f"the engine did not change an adapter in {_LOAD_SECONDS} s")
        try:
            while True:
                await changes.until(lambda: self._unused() or self._missing())
                async with turn, deadline(_LOAD_SECONDS, lambda: late):
                    if serial := self._unused():
                        folder = self._loaded.pop(serial).folder
                        await driver.unload_adapter(serial)
                        await asyncio.to_thread(shutil.rmtree, folder)
                    elif missing := self._missing():
                        await self._load(driver, *missing)
                changes.notify()
        finally:
            for loaded in self._loaded.values():
                shutil.rmtree(loaded.folder)
            self._loaded, self.setbacks = {}, {}

    def _serials_of(self, name: str) -> list[int]:
        return [delivery.revision.serial for delivery in self._context.goal.adapters.get(name, ())]

    def _choice(self, name: str) -> int | None:
        return next((serial for serial in self._serials_of(name) if serial in self._loaded), None)

    def _unused(self) -> int | None:
        wanted = {serial for name in self._context.goal.adapters for serial in self._serials_of(name)}
        self.setbacks = {serial: each for serial, each in self.setbacks.items() if serial in wanted}
        return next(
            (s for s, loaded in self._loaded.items() if s not in wanted and not loaded.requests), None
        )

    def _missing(self) -> tuple[int, Checkpoint] | None:
        for name in self._context.goal.adapters:
            for serial in self._serials_of(name):
                job = self._staging.jobs.get(serial)
                if serial not in self._loaded and serial not in self.setbacks and job and job.agreed:
                    return serial, job.agreed
        return None

    async def _load(self, driver: Driver, serial: int, checkpoint: Checkpoint) -> None:
        folder = self._context.store.scratch()
        await asyncio.to_thread(checkpoint.link_into, folder)
        (folder / WEIGHTS_FILE).rename(folder / ADAPTER_WEIGHTS)
        try:
            await driver.load_adapter(serial, folder)
        except errors.LoadFailedError as error:
            log.error("adapter of serial %d: %s", serial, error)
            self.setbacks[serial] = Setback(serial=serial, failure=error.to_failure(), loading=True)
            await asyncio.to_thread(shutil.rmtree, folder)
        else:
            self._loaded[serial] = _Loaded(folder)

    def _why_not(self, name: str) -> errors.FleetError:
        if not (serials := self._serials_of(name)):
            known = ", ".join(map(repr, self.names)) or "none"
            return errors.NotFoundError(f"there is no adapter {name[:200]!r}; this fleet has {known}")
        job = self._staging.jobs.get(serials[-1])
        if setback := self.setbacks.get(serials[-1]) or (job.setback if job else None):
            return errors.LoadFailedError(f"adapter {name}: {setback.failure.message}")
        return errors.UnavailableError(f"adapter {name} is being loaded")
