"""The engine-independent part of the plug-in. It runs beside the forward pass and never touches the model."""

import os
import socketserver
import threading
from contextlib import suppress
from pathlib import Path

import torch

from enginefleet.api.errors import FleetError, GroupFailedError
from enginefleet.weights.broadcast import BUCKET_BYTES, Channel, new_buffers
from enginefleet.weights.store import reporting_full_disk
from enginefleet_engine.plugin.orders import SOCKETS_ENV, Order, Outcome, Receive, socket_path

_CPU = torch.device("cpu")


class Receiver:
    """One of an engine's `size` ranks. All of them receive every bucket, and take turns to write it out."""

    def __init__(self, rank: int, size: int, device: torch.device) -> None:
        self._rank = rank
        self._size = size
        self._device = device
        self._reserved = new_buffers(device) if device.type == "cuda" else []
        self._channel: Channel | None = None
        self._lock = threading.Lock()

    def obey(self, order: Order) -> Outcome:
        try:
            with self._lock:
                if self._channel and self._channel.epoch.key == order.leave:
                    self._leave()
            if order.receive:
                self._receive(order.receive)
        except FleetError as error:
            return Outcome(failure=error.to_failure())
        return Outcome()

    def _leave(self) -> None:
        channel, self._channel = self._channel, None
        if channel:
            channel.abort()

    def _receive(self, order: Receive) -> None:
        nccl = order.epoch.rendezvous.backend == "nccl"
        if nccl and not self._reserved:
            raise GroupFailedError("this engine has no GPU, so the group's backend must be gloo")
        with self._lock:
            if self._channel is None or self._channel.epoch.key != order.epoch.key:
                self._leave()
                self._channel = Channel(
                    order.epoch, order.rank_offset + self._rank, order.address, self._device
                )
            channel = self._channel

        with reporting_full_disk(), order.file.open("r+b") as file:

            def write(index: int, bucket: torch.Tensor) -> None:
                if index % self._size == self._rank:
                    file.seek(order.start + index * BUCKET_BYTES)
                    file.write(bucket.cpu().numpy().data)

            channel.receive(order.nbytes, self._reserved if nccl else new_buffers(_CPU), write)


def attach(rank: int, size: int, device: torch.device) -> None:
    """Start taking orders. Call this before the KV cache is sized, which would take the buffers' memory."""
    receiver = Receiver(rank, size, device)

    class Handler(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            outcome = receiver.obey(Order.model_validate_json(self.rfile.readline()))
            # The agent hangs up on an order that it no longer cares about.
            with suppress(ConnectionError):
                self.wfile.write(outcome.model_dump_json().encode() + b"\n")

    path = socket_path(Path(os.environ[SOCKETS_ENV]), rank)
    server = socketserver.ThreadingUnixStreamServer(str(path), Handler)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=(3600,), name="enginefleet", daemon=True).start()
