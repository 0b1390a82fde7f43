"""A rank's end of a collective group, NCCL or gloo, in which every wait has a deadline and can be aborted.

It stands apart from torch.distributed's default group, so its failure leaves the trainer's and the engine's
own collectives alone.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from enginefleet.api.errors import GroupFailedError
from enginefleet.api.group import Backend
from enginefleet.weights.tensors import side_stream

_POLL_SECONDS = 0.0005
_CLEAN_UP_ONLY = "2"


@contextmanager
def overriding(variable: str, value: str) -> Iterator[None]:
    """For the settings that torch reads as it makes a group, so that the process's others keep theirs."""
    previous = os.environ.get(variable)
    os.environ[variable] = value
    try:
        yield
    finally:
        if previous is None:
            os.environ.pop(variable, None)
        else:
            os.environ[variable] = previous


class Communicator:
    """One thread uses it; any thread may abort it. After a failure it is dead."""

    def __init__(self, backend: Backend, seconds: int, rank: int, address: str, device: torch.device) -> None:
        self._rank = rank
        self._address = address
        self._device = device
        self._seconds = seconds
        self._nccl = backend == "nccl"
        self._aborted = threading.Event()
        self._busy = threading.Lock()
        self._group: Any = None
        self._step = ""
        """What a failure would have kept this rank from doing."""

    def abort(self) -> None:
        self._aborted.set()
        if self._nccl and (group := self._group):
            group.abort()
        if self._busy.acquire(blocking=False):  # Otherwise the operation sees the flag, and lets go itself.
            self._group = None
            self._busy.release()

    @contextmanager
    def _attempting(self, step: str) -> Iterator[None]:
        with self._busy:
            self._step = step
            try:
                self._check_not_aborted()
                with self._side_stream():
                    yield
            except BaseException as error:
                cause = "it was aborted" if self._aborted.is_set() else str(error).strip().partition("\n")[0]
                self.abort()
                # Freeing a gloo group waits for its pending work to time out, which the next group must not.
                last_reference, self._group = [self._group], None
                threading.Thread(target=last_reference.clear, name="enginefleet-leave", daemon=False).start()
                if isinstance(error, RuntimeError | TimeoutError):
                    raise GroupFailedError(f"rank {self._rank} could not {self._step}: {cause}") from None
                raise

    def _side_stream(self) -> AbstractContextManager[object]:
        """On the default stream, a collective would wait for the forward pass and hold up the next."""
        if not self._nccl:
            return nullcontext()
        torch.cuda.set_device(self._device)
        return side_stream(self._device)

    def _make_group(self, store: dist.Store, size: int) -> None:
        """gloo connects its ranks here, and NCCL in its first collective."""
        if not self._nccl:
            gloo = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            gloo._timeout = timedelta(seconds=self._seconds)
            gloo._devices = [dist.ProcessGroupGloo.create_device(hostname=self._address)]
            self._group = dist.ProcessGroupGloo(store, self._rank, size, gloo)
            return
        options = dist.ProcessGroupNCCL.Options()
        # Our own deadline comes first. A blocking communicator could not be aborted while it connects.
        options._timeout = timedelta(seconds=2 * self._seconds)
        options.config.blocking = 0
        # By default, torch's watchdog ends the whole process when a collective fails.
        with overriding("TORCH_NCCL_ASYNC_ERROR_HANDLING", _CLEAN_UP_ONLY):
            self._group = dist.ProcessGroupNCCL(store, self._rank, size, options)

    @contextmanager
    def _connecting(self) -> Iterator[None]:
        """NCCL connects inside a call that cannot be polled, so another thread keeps the deadline."""
        watchdog = threading.Timer(self._seconds, self.abort)
        watchdog.start()
        try:
            if self._nccl:
                self._group.eager_connect_single_device(self._device)
            yield
        finally:
            watchdog.cancel()

    def _finish(self, work: Any) -> None:
        # NCCL's wait() only orders streams, and its survivors block for ever: poll under our own deadline.
        self._wait(work.is_completed, "a bucket did not arrive", pause=_POLL_SECONDS)
        work.wait()

    def _wait(self, done: Callable[[], bool], trouble: str, *, pause: float) -> None:
        end = time.monotonic() + self._seconds
        while not (self._aborted.is_set() or done()):
            if time.monotonic() > end:
                raise TimeoutError(f"{trouble} within {self._seconds} s")
            time.sleep(pause)
        self._check_not_aborted()

    def _check_not_aborted(self) -> None:
        if self._aborted.is_set():
            raise RuntimeError("aborted")
