"""One epoch of a weight group: the same code for trainer and engine, and for NCCL and gloo.

The communicator stands apart from torch.distributed's default group, so its failure leaves the
trainer's and the engine's own collectives alone.
"""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from enginefleet.api.agent import Epoch
from enginefleet.api.errors import GroupFailedError, TrainerUnreachableError

BUCKET_BYTES = 32 << 20
_POLL_SECONDS = 0.0005
_NCCL_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_CLEAN_UP_ONLY = "2"


def new_buffers(device: torch.device) -> list[torch.Tensor]:
    """All the memory that a rank stages in: one bucket is on the wire while the other is copied."""
    with torch.inference_mode(False):
        return [torch.empty(BUCKET_BYTES, dtype=torch.uint8, device=device) for _ in range(2)]


class Channel:
    """A rank's end of an epoch. One thread uses it; any thread may abort it. After a failure it is dead."""

    def __init__(self, epoch: Epoch, rank: int, address: str, device: torch.device) -> None:
        self.epoch = epoch
        self._rank = rank
        self._address = address
        self._device = device
        self._seconds = epoch.rendezvous.timeout_seconds
        self._nccl = epoch.rendezvous.backend == "nccl"
        self._aborted = threading.Event()
        self._busy = threading.Lock()
        self._store: dist.Store | None = None
        self._meetings = 0
        self._group: Any = None

    def send(self, data: torch.Tensor) -> None:
        """Broadcast a flat tensor of bytes from host memory."""
        with self._operation():
            buffers = new_buffers(self._device) if self._nccl else []
            pending = None
            for index, bucket in enumerate(data.split(BUCKET_BYTES)):
                if buffers:
                    bucket = buffers[index % 2][: len(bucket)].copy_(bucket)
                if pending:
                    self._finish(pending)
                pending = self._group.broadcast(bucket, 0)
            self._finish(pending)

    def receive(
        self, nbytes: int, buffers: list[torch.Tensor], consume: Callable[[int, torch.Tensor], None]
    ) -> None:
        """Take part in a broadcast, and give `consume` each bucket with its index."""
        sizes = [min(BUCKET_BYTES, nbytes - start) for start in range(0, nbytes, BUCKET_BYTES)]
        buckets = [buffers[index % 2][:size] for index, size in enumerate(sizes)]
        with self._operation():
            pending = self._group.broadcast(buckets[0], 0)
            for index, bucket in enumerate(buckets):
                self._finish(pending)
                if index + 1 < len(buckets):
                    pending = self._group.broadcast(buckets[index + 1], 0)
                consume(index, bucket)

    def abort(self) -> None:
        self._aborted.set()
        if self._nccl and (group := self._group):
            group.abort()
        if self._busy.acquire(blocking=False):  # Otherwise the operation sees the flag, and lets go itself.
            self._group = None
            self._busy.release()

    @contextmanager
    def _operation(self) -> Iterator[None]:
        meeting = self.epoch.rendezvous
        step = f"meet the group at {meeting.master_address}:{meeting.master_port}"
        with self._busy:
            try:
                self._check_not_aborted()
                with self._side_stream():
                    store = self._store = self._store or self._connect()
                    self._meet(store)
                    if self._group is None:
                        self._group = (self._nccl_group if self._nccl else self._gloo_group)(
                            store, self.epoch.world_size
                        )
                    step = "finish the broadcast"
                    yield
            except BaseException as error:
                cause = "it was aborted" if self._aborted.is_set() else str(error).strip().partition("\n")[0]
                self.abort()
                # Freeing a gloo group waits for its pending work to time out, which the next epoch must not.
                last_reference, self._group = [self._group], None
                threading.Thread(target=last_reference.clear, name="enginefleet-leave", daemon=False).start()
                if isinstance(error, RuntimeError | TimeoutError):
                    raise GroupFailedError(f"rank {self._rank} could not {step}: {cause}") from None
                raise

    def _side_stream(self) -> AbstractContextManager[object]:
        """On the default stream, a collective would wait for the forward pass and hold up the next."""
        if not self._nccl:
            return nullcontext()
        torch.cuda.set_device(self._device)
        return torch.cuda.stream(torch.cuda.Stream(self._device))

    def _connect(self) -> dist.Store:
        meeting = self.epoch.rendezvous
        # The trainer is a client of its own store too, and may not reach it by the name that engines use.
        host = meeting.master_address if self._rank else self._address
        try:
            # torch would retry until the others give up too, and then nobody could tell who was at fault.
            socket.create_connection((host, meeting.master_port), self._seconds / 2).close()
        except OSError as error:
            raise TrainerUnreachableError(
                f"cannot reach the trainer at {host}:{meeting.master_port}: {error}"
            ) from None
        connection = dist.TCPStore(host, meeting.master_port, timeout=timedelta(seconds=self._seconds))
        return dist.PrefixStore(self.epoch.key, connection)

    def _meet(self, store: dist.Store) -> None:
        """Wait for all ranks where that can be aborted, and no kernel spins on a serving GPU meanwhile."""
        self._meetings += 1
        everybody = self._meetings * self.epoch.world_size
        store.add("arrived", 1)
        self._wait(lambda: store.add("arrived", 0) >= everybody, "not all ranks arrived", pause=0.002)

    def _gloo_group(self, store: dist.Store, size: int) -> object:
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._timeout = timedelta(seconds=self._seconds)
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=self._address)]
        return dist.ProcessGroupGloo(store, self._rank, size, options)

    def _nccl_group(self, store: dist.Store, size: int) -> object:
        options = dist.ProcessGroupNCCL.Options()
        # Our own deadline comes first. A blocking communicator could not be aborted while it connects.
        options._timeout = timedelta(seconds=2 * self._seconds)
        options.config.blocking = 0
        # By default, torch's watchdog ends the whole process when a collective fails. Each group reads
        # this variable once, as it is made, so the process's other groups keep their setting.
        previous = os.environ.get(_NCCL_ERROR_HANDLING)
        os.environ[_NCCL_ERROR_HANDLING] = _CLEAN_UP_ONLY
        try:
            group: Any = dist.ProcessGroupNCCL(store, self._rank, size, options)
            self._group = group
        finally:
            if previous is None:
                del os.environ[_NCCL_ERROR_HANDLING]
            else:
                os.environ[_NCCL_ERROR_HANDLING] = previous
        watchdog = threading.Timer(self._seconds, self.abort)
        watchdog.start()
        try:
            group.eager_connect_single_device(self._device)
            # NCCL connects its peers during the first collective, so that belongs under the same deadline.
            self._finish(group.broadcast(torch.zeros(1, dtype=torch.uint8, device=self._device), 0))
        finally:
            watchdog.cancel()
        return group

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
