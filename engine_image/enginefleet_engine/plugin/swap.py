"""Changing a rank's live weights in place: stage on the device while it serves, then write in one go."""

import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from threading import Event, Lock
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from enginefleet.api.errors import CannotSwapError, WeightsDivergedError
from enginefleet.weights.edits import Edits
from enginefleet.weights.outline import TensorSpec
from enginefleet.weights.reserves import SWAP_SHARE
from enginefleet.weights.tensors import BITS
from enginefleet_engine.plugin.mapping import Piece, trace

_ALIGNMENT = 8
_SLOWEST_RANK_SECONDS = 30
_CONFIRMED_WRITES = 16
_SLACK_BYTES = 1 << 20
_HASHED_AT_ONCE = 1 << 24
_STAGED_AT_ONCE = 1 << 20


class _Write(NamedTuple):
    name: str
    memory: Tensor
    places: Tensor
    values: Tensor


class Swapper:
    """`commit` runs in the engine's loop. All else runs on other threads, and on a GPU in a side stream.

    Nearly every call into torch lets go of the interpreter lock and takes it back, which can make the
    engine's loop wait. So staging leaves slicing to numpy, and handles many tensors in each call.
    """

    def __init__(self, model: Any, device: torch.device, *, enabled: bool) -> None:
        self._model = model
        self._device = device
        self._pieces: dict[str, list[Piece]] = {}
        self._addresses: list[tuple[torch.nn.Module, str, int]] = []
        self._staged: tuple[str, list[_Write]] | None = None
        self._committed: tuple[str, list[_Write], float] | None = None
        self._turn = Lock()
        self._written = Event()
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        # A GPU takes 4-byte indices as they are. A CPU would first widen them, during the stall.
        self._index = torch.int32 if device.type == "cuda" else torch.int64
        room = sum(each.numel() * (self._index.itemsize + each.itemsize) for each in model.parameters())
        with torch.inference_mode():
            size = int(SWAP_SHARE * room) // _ALIGNMENT * _ALIGNMENT + _SLACK_BYTES if enabled else 0
            self._arena = torch.empty(size, dtype=torch.uint8, device=device)

    def trace(self, tensors: Iterable[TensorSpec]) -> None:
        with self._aside():
            self._pieces = trace(self._model, tensors)
            self._addresses = [
                (module, name, parameter.data_ptr())
                for module in self._model.modules()
                for name, parameter in module.named_parameters(recurse=False)
            ]

    def stage(self, label: str, edits: Edits) -> None:
        with self._aside():
            self._staged = self._committed = None  # Here, or the commit would have to free it.
            self._check_map()
            writes, take = list[_Write](), self._allocator()
            for batch in self._batches(edits):
                old, new = zip(*batch, strict=True)
                # The cheap check of every update: what is about to be replaced is what the files say.
                _expect(*old)
                names, memories, places, _ = zip(*old, strict=True)
                index = self._index if max(map(Tensor.numel, memories)) < 2**31 else torch.int64
                writes += map(_Write, names, memories, take(places, index), take(new, new[0].dtype))
        self._written.clear()
        self._staged = label, writes

    def commit(self, label: str) -> None:
        """Write what is staged under this label, if anything. No forward pass may be running."""
        staged = self._staged
        if staged is None or staged[0] != label:
            return
        began, self._staged = time.perf_counter(), None
        with torch.inference_mode():
            if self._device.type == "cpu":
                for _, memory, places, values in staged[1]:
                    memory.scatter_(0, places, values)  # The fastest of torch's and numpy's ways.
            else:
                for _, memory, places, values in staged[1]:
                    memory.index_put_((places,), values)
                torch.cuda.current_stream(self._device).synchronize()
        self._committed = label, staged[1], time.perf_counter() - began
        self._written.set()

    def confirm(self, label: str) -> float:
        """Read a sample of a commit back. Returns the seconds for which it blocked the engine's loop."""
        # SGLang answers as soon as its first rank has the label.
        self._written.wait(_SLOWEST_RANK_SECONDS)
        with self._aside():
            if self._committed is None or self._committed[0] != label:
                raise WeightsDivergedError("the engine took the new version's label without its weights")
            writes = self._committed[1]
            for name, memory, places, values in random.sample(writes, min(len(writes), _CONFIRMED_WRITES)):
                _expect(_Write(name, memory, places[::64].long(), values[::64]))
            return self._committed[2]

    def compare(self, expected: Edits) -> None:
        """Check the live weights against these "new" values."""
        with self._aside():
            self._check_map()
            for name, positions, _, new in expected.read():
                for piece in self._pieces.get(name, ()):
                    _expect(_Write(name, piece.memory, *piece.locate(positions, new)))

    def fingerprint(self, *, buffers: bool) -> dict[str, str]:
        with self._aside():
            named = dict(self._model.named_parameters()) | (
                dict(self._model.named_buffers()) if buffers else {}
            )
            return {name: _hash(tensor) for name, tensor in named.items()}

    @contextmanager
    def _aside(self) -> Iterator[None]:
        stream = self._stream
        with self._turn, torch.inference_mode(), torch.cuda.stream(stream) if stream else nullcontext():
            yield
            if stream:
                stream.synchronize()

    def _check_map(self) -> None:
        if any(getattr(module, name).data_ptr() != address for module, name, address in self._addresses):
            self._pieces, self._committed = {}, None  # Or they would keep the old tensors' memory.
            raise CannotSwapError("the engine's own reload moves its tensors")

    def _batches(self, edits: Edits) -> Iterator[list[tuple[_Write, Tensor]]]:
        """The old values in their places, and the new ones, of one type and a bounded size at a time."""
        batches, size = defaultdict(list), 0
        for name, positions, *columns in edits.read():
            for piece in self._pieces.get(name, ()):
                places, old, new = piece.locate(positions, *columns)
                batches[new.dtype].append((_Write(name, piece.memory, places, old), new))
                size += len(positions)
            if size > _STAGED_AT_ONCE:
                yield from batches.values()
                batches, size = defaultdict(list), 0
        yield from batches.values()

    def _allocator(self) -> Callable[[Sequence[Tensor], torch.dtype], Sequence[Tensor]]:
        used, arenas = 0, {dtype: self._arena.view(dtype) for dtype in BITS.values()}

        def take(parts: Sequence[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
            nonlocal used
            sizes = list(map(Tensor.numel, parts))
            start, end = used, used + sum(sizes) * dtype.itemsize
            if end > self._arena.numel():
                raise CannotSwapError(
                    f"the changes need more than a rank's reserve of {len(self._arena)} bytes"
                )
            used = end + -end % _ALIGNMENT
            room = arenas[dtype][start // dtype.itemsize : end // dtype.itemsize]
            return torch.cat(list(parts), out=room).split_with_sizes(sizes)

        return take


def _expect(*writes: _Write) -> None:
    found = [each.memory.gather(0, each.places) for each in writes]
    values = [each.values for each in writes]
    if not torch.equal(torch.cat(found), torch.cat(values)):
        name = writes[list(map(torch.equal, found, values)).index(False)].name
        raise WeightsDivergedError(f"the live values of {name} are not those of the checkpoint")


def _hash(tensor: Tensor) -> str:
    hasher = xxhash.xxh3_128()
    for chunk in tensor.detach().reshape(-1).split(_HASHED_AT_ONCE):
        hasher.update(chunk.cpu().contiguous().view(torch.uint8).numpy().data)
    return hasher.hexdigest()
