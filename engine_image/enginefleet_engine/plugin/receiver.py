"""A worker's end of a weight group. It runs beside the forward pass and never touches the model."""

import threading

import torch

from enginefleet.api.errors import GroupFailedError
from enginefleet.weights.broadcast import Channel, new_buffers
from enginefleet.weights.reserves import BUCKET_BYTES
from enginefleet.weights.store import reporting_full_disk
from enginefleet_engine.plugin.collector import Collector
from enginefleet_engine.plugin.orders import Receive

_CPU = torch.device("cpu")


class Receiver:
    """One of an engine's ranks. All receive every bucket, and the `size` of a pod take turns to write it."""

    def __init__(self, rank: int, size: int, device: torch.device) -> None:
        self._rank = rank
        self._size = size
        self._device = device
        self._reserved = new_buffers(device) if device.type == "cuda" else []
        self._channel: Channel | None = None
        self._buffers: list[torch.Tensor] = []
        self._lock = threading.Lock()
        self.stock = Collector(rank, device, writes=rank % size == 0)

    def leave(self, key: str) -> None:
        self.stock.leave(key)
        with self._lock:
            if self._channel and self._channel.epoch.key == key:
                self._leave()

    def _leave(self) -> None:
        channel, self._channel, self._buffers = self._channel, None, []
        if channel:
            channel.abort()

    def receive(self, order: Receive) -> None:
        nccl = order.epoch.rendezvous.backend == "nccl"
        if nccl and not self._reserved:
            raise GroupFailedError("this engine has no GPU, so the group's backend must be gloo")
        with self._lock:
            if self._channel is None or self._channel.epoch.key != order.epoch.key:
                self._leave()
                self._channel = Channel(
                    order.epoch, order.rank_offset + self._rank, order.address, self._device
                )
                # An aborted gloo broadcast may still write into the last epoch's.
                self._buffers = self._reserved if nccl else new_buffers(_CPU)
            channel, buffers = self._channel, self._buffers

        with reporting_full_disk(), order.file.open("r+b") as file:

            def write(index: int, bucket: torch.Tensor) -> None:
                if index % self._size == self._rank % self._size:
                    file.seek(order.start + index * BUCKET_BYTES)
                    file.write(bucket.cpu().numpy().data)

            channel.receive(order.nbytes, buffers, write)
