"""Changing a rank's live weights in place: stage on the device while it serves, then write in one go."""

import random
import time
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import accumulate
from threading import Event, Lock
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from enginefleet.api.errors import CannotSwapError, WeightsDivergedError
from enginefleet.weights.edits import Edits
from enginefleet.weights.outline import TensorSpec
from enginefleet.weights.reserves import SWAP_SHARE
from enginefleet.weights.tensors import BITS
from enginefleet_engine.plugin.mapping import Located, Pieces, locate, trace

_ALIGNMENT = 8
_SLOWEST_RANK_SECONDS = 30
_CHECKED_EVERY = 16
_CONFIRMED_WRITES, _CONFIRMED_EVERY = 4, 64
_SLACK_BYTES = 1 << 20
_HASHED_AT_ONCE = 1 << 24


class Swapper:
    """`commit` runs in the engine's loop. All else runs on other threads, and on a GPU in a side stream."""

    def __init__(self, model: Any, device: torch.device, *, enabled: bool) -> None:
        self._model = model
        self._device = device
        self._pieces: Pieces = {}
        self._addresses: list[tuple[torch.nn.Module, str, int]] = []
        self._staged: tuple[str, list[Located]] | None = None
        self._committed: tuple[str, list[Located], float] | None = None
        self._turn = Lock()
        self._written = Event()
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        # torch widens 4-byte indices during the stall, one write at a time. Only a GPU is quick at that.
        self._index = torch.int32 if device.type == "cuda" else torch.int64
        room = sum(each.numel() * (self._index.itemsize + each.itemsize) for each in model.parameters())
        with torch.inference_mode():
            size = int(SWAP_SHARE * room) // _ALIGNMENT * _ALIGNMENT + _SLACK_BYTES if enabled else 0
            self._arena = torch.empty(size, dtype=torch.uint8, device=device)

    def trace(self, tensors: Iterable[TensorSpec]) -> None:
        with self._aside():
            self._use(trace(self._model, tensors, torch.iinfo(self._index).max))
            self._addresses = [
                (module, name, parameter.data_ptr())
                for module in self._model.modules()
                for name, parameter in module.named_parameters(recurse=False)
            ]

    def stage(self, label: str, edits: Edits) -> None:
        with self._aside():
            self._staged = self._committed = None  # Here, or the commit would have to free it.
            self._check_map()
            writes, take = [], self._allocator()
            for run, *arrays in edits.read():
                for each in locate(self._pieces, run, *arrays):
                    # The cheap check of every update: what is about to be replaced is what the files say.
                    _expect(each, _CHECKED_EVERY)
                    new, index = each.columns[1], self._index if len(each.region) < 2**31 else torch.int64
                    writes.append(
                        each._replace(places=take(each.places, index), columns=[take(new, new.dtype)])
                    )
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
                for region, places, (values,), _ in staged[1]:
                    region.scatter_(0, places, values)  # The fastest of torch's and numpy's ways.
            else:
                for region, places, (values,), _ in staged[1]:
                    region.index_put_((places,), values)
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
            for write in random.sample(writes, min(len(writes), _CONFIRMED_WRITES)):
                _expect(write, _CONFIRMED_EVERY)
            return self._committed[2]

    def compare(self, expected: Edits) -> None:
        """Check the live weights against these "new" values."""
        with self._aside():
            self._check_map()
            for run, positions, _, new in expected.read():
                for each in locate(self._pieces, run, positions, new):
                    _expect(each)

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

    def _use(self, pieces: Pieces) -> None:
        """Only the pieces keep the memory alive that a write goes to, so no write outlasts them."""
        self._staged = self._committed = None
        self._pieces = pieces

    def _check_map(self) -> None:
        if any(getattr(module, name).data_ptr() != address for module, name, address in self._addresses):
            self._use({})  # Or it would keep the old tensors' memory.
            raise CannotSwapError("the engine's own reload moves its tensors")

    def _allocator(self) -> Callable[[Tensor, torch.dtype], Tensor]:
        used, arenas = 0, {dtype: self._arena.view(dtype) for dtype in BITS.values()}

        def take(part: Tensor, dtype: torch.dtype) -> Tensor:
            nonlocal used
            start, end = used, used + len(part) * dtype.itemsize
            if end > self._arena.numel():
                raise CannotSwapError(
                    f"the changes need more than a rank's reserve of {len(self._arena)} bytes"
                )
            used = end + -end % _ALIGNMENT
            return arenas[dtype][start // dtype.itemsize : end // dtype.itemsize].copy_(part)

        return take


def _expect(located: Located, every: int = 1) -> None:
    """Compare live elements with the first column: one in `every`, and the first of each tensor."""
    region, places, (wanted, *_), owners = located
    if not len(places):
        return
    starts = list(accumulate((count for _, count in owners[:-1]), initial=0))
    if every > 1:
        chosen = torch.from_numpy(np.append(np.arange(0, len(places), every), starts)).to(places.device)
        places, wanted = places.index_select(0, chosen), wanted.index_select(0, chosen)
    if not torch.equal(found := region.gather(0, places.long()), wanted):
        wrong = (found != wanted).nonzero()[0]
        name, _ = owners[bisect(starts, int(chosen[wrong] if every > 1 else wrong)) - 1]
        raise WeightsDivergedError(f"the live values of {name} are not those of the checkpoint")


def _hash(tensor: Tensor) -> str:
    hasher = xxhash.xxh3_128()
    for chunk in tensor.detach().reshape(-1).split(_HASHED_AT_ONCE):
        hasher.update(chunk.cpu().contiguous().view(torch.uint8).numpy().data)
    return hasher.hexdigest()
