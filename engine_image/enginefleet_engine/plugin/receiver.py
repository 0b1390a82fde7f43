"""A worker's end of a weight group. It runs beside the forward pass and never touches the model."""

import threading

import torch

from enginefleet.api.errors import GroupFailedError
from enginefleet.weights.broadcast import Channel, new_buffers
from enginefleet_engine.plugin.collector import Collector
from enginefleet_engine.plugin.handover import Buckets
from enginefleet_engine.plugin.orders import Receive


class Receiver:
    """One of an engine's ranks. All receive every bucket, and the first of a pod's `size` passes it on."""

    def __init__(self, rank: int, size: int, device: torch.device) -> None:
        self._rank = rank
        self._is_first = rank % size == 0
        self._device = device
        self._reserved = new_buffers(device) if device.type == "cuda" else []
        self._channel: Channel | None = None
        self._buckets: Buckets | None = None
        self._lock = threading.Lock()
        self.stock = Collector(rank, device, writes=self._is_first)

    def leave(self, key: str) -> None:
        self.stock.leave(key)
        with self._lock:
            if self._channel and self._channel.epoch.key == key:
                self._leave()

    def _leave(self) -> None:
        channel, self._channel, self._buckets = self._channel, None, None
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
            # They last for one epoch, since an aborted gloo broadcast may still write into them.
            self._buckets = self._buckets or Buckets()
            channel, buckets = self._channel, self._buckets
        shared = [torch.from_numpy(bucket) for bucket in buckets.both]
        buffers = self._reserved if nccl else shared
        if not self._is_first:
            channel.receive(order.nbytes, buffers, lambda *_: None)
            return
        with buckets.handing_over(order.agent) as hand_over:

            def consume(index: int, bucket: torch.Tensor) -> None:
                if nccl:
                    shared[index % 2][: len(bucket)].copy_(bucket)
                hand_over()

            channel.receive(order.nbytes, buffers, consume)
