"""How a broadcast gets from a worker to its agent: through two buckets of memory that they share.

The worker connects to the agent's socket and sends the memory's descriptor. From then on it sends one byte
when a bucket is full, and the agent answers with one when the bucket may be filled again.
"""

import ctypes
import mmap
import os
import socket
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from enginefleet.api.errors import GroupFailedError
from enginefleet.weights.changes import Values
from enginefleet.weights.outline import Block, Outline
from enginefleet.weights.reserves import BUCKET_BYTES

_SIGN = b"\0"
_CLOSE_ON_EXEC = 1


class Buckets:
    """The worker's end."""

    def __init__(self) -> None:
        # conda's Python lacks os.memfd_create, and a file in /dev/shm would count against its limit.
        self._descriptor: int = ctypes.CDLL(None).memfd_create(b"enginefleet-buckets", _CLOSE_ON_EXEC)
        weakref.finalize(self, os.close, self._descriptor)
        os.ftruncate(self._descriptor, 2 * BUCKET_BYTES)
        self.both = _mapped(self._descriptor)

    @contextmanager
    def handing_over(self, agent: Path) -> Iterator[Callable[[], None]]:
        """Gives a call that hands the next bucket over, and returns when the agent is done with it."""
        with socket.socket(socket.AF_UNIX) as connection:

            def hand_over() -> None:
                connection.sendall(_SIGN)
                _expect(connection.recv(1))

            try:
                connection.connect(str(agent))
                socket.send_fds(connection, [_SIGN], [self._descriptor])
                yield hand_over
            except (ConnectionError, FileNotFoundError) as error:
                raise GroupFailedError(f"the agent has stopped taking the broadcast: {error}") from None


def arriving(worker: socket.socket, outline: Outline) -> Iterator[tuple[Block, Values]]:
    """The agent's end. Each array is good until the next comes. ConnectionError: the worker has quit."""
    buckets, rest = _buckets(worker, outline.nbytes), np.empty(0, np.uint8)
    for block in outline.blocks:
        parts, lack = [], block.nbytes
        while len(rest) < lack:
            parts.append(rest.copy())
            lack -= len(rest)
            rest = next(buckets)
        data, rest = rest[:lack], rest[lack:]
        yield block, (np.concatenate([*parts, data]) if parts else data).view(f"<u{block.width}")
    next(buckets, None)  # Gives the last one back.


def _buckets(worker: socket.socket, nbytes: int) -> Iterator[Values]:
    sign, descriptors, _, _ = socket.recv_fds(worker, 1, 1)
    _expect(sign)
    both = _mapped(descriptors[0])
    os.close(descriptors[0])
    for index, start in enumerate(range(0, nbytes, BUCKET_BYTES)):
        _expect(worker.recv(1))
        yield both[index % 2][: nbytes - start]
        worker.sendall(_SIGN)


def _mapped(descriptor: int) -> Values:
    return np.frombuffer(mmap.mmap(descriptor, 2 * BUCKET_BYTES), np.uint8).reshape(2, -1)


def _expect(sign: bytes) -> None:
    if not sign:
        raise ConnectionResetError("the other end has hung up")
