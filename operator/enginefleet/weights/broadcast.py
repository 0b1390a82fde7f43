"""One epoch of a weight group: the same code for trainer and engine, and for NCCL and gloo."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from enginefleet.api.agent import Epoch
from enginefleet.api.errors import TrainerUnreachableError
from enginefleet.weights.communicator import Communicator
from enginefleet.weights.reserves import BUCKET_BYTES


def new_buffers(device: torch.device) -> list[torch.Tensor]:
    """All the memory that a rank stages in: one bucket is on the wire while the other is copied."""
    with torch.inference_mode(False):
        return [torch.empty(BUCKET_BYTES, dtype=torch.uint8, device=device) for _ in range(2)]


class Channel(Communicator):
    """A rank's end of an epoch."""

    def __init__(self, epoch: Epoch, rank: int, address: str, device: torch.device) -> None:
        super().__init__(epoch.rendezvous.backend, epoch.rendezvous.timeout_seconds, rank, address, device)
        self.epoch = epoch
        self._store: dist.Store | None = None
        self._meetings = 0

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

    @contextmanager
    def _operation(self) -> Iterator[None]:
        meeting = self.epoch.rendezvous
        with self._attempting(f"meet the group at {meeting.master_address}:{meeting.master_port}"):
            store = self._store = self._store or self._connect()
            self._meet(store)
            if self._group is None:
                self._form(store)
            self._step = "finish the broadcast"
            yield

    def _form(self, store: dist.Store) -> None:
        self._make_group(store, self.epoch.world_size)
        if self._nccl:
            # NCCL connects its peers during the first collective, so that belongs under the same deadline.
            with self._connecting():
                self._finish(self._group.broadcast(torch.zeros(1, dtype=torch.uint8, device=self._device), 0))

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
        store = dist.PrefixStore(self.epoch.key, connection)
        # Trainers and engines are upgraded apart, and gloo ends a process that gets more than it expects.
        if (agreed := int(store.compare_set("bucket", "", str(BUCKET_BYTES)))) != BUCKET_BYTES:
            raise RuntimeError(
                f"its buckets have {BUCKET_BYTES} bytes and another rank's {agreed}; "
                "give the trainer and the engines the same release of enginefleet"
            )
        return store

    def _meet(self, store: dist.Store) -> None:
        """Wait for all ranks where that can be aborted, and no kernel spins on a serving GPU meanwhile."""
        self._meetings += 1
        everybody = self._meetings * self.epoch.world_size
        store.add("arrived", 1)
        self._wait(lambda: store.add("arrived", 0) >= everybody, "not all ranks arrived", pause=0.002)
