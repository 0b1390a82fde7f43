"""Finding where a trainer's tensors differ from the snapshot, on a GPU if they are there."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import batched
from threading import Semaphore
from typing import Any, NamedTuple

import torch
from torch import Tensor

from enginefleet.weights.changes import Change, Positions, Values, by_block, differing, is_dense, pick
from enginefleet.weights.outline import BLOCK_ELEMENTS, Block
from enginefleet.weights.tensors import BITS, side_stream, to_values, torch_dtype

_RUN_BLOCKS = 32
"""Compared at once on a GPU."""
_HELD_RUNS = 3


class Found(NamedTuple):
    block: Block
    change: Change
    new: Values
    """At the change's positions."""


Find = Callable[[], list[Found]]
"""The rest of a comparison, for another thread."""


class Comparer:
    def __init__(self, snapshot: Tensor, *, lasting: bool) -> None:
        """Unless the tensors are `lasting`, a `Find` no longer reads its own: a stream may have reused it."""
        self._lasting = lasting
        self._snapshot = snapshot
        self._room = Semaphore(_HELD_RUNS)

    def compare(self, blocks: list[Block], flat: Tensor) -> Iterator[Find]:
        """Each `Find` has to be handed to a thread before the next is asked for."""
        return (self.on_device if flat.is_cuda else self.on_host)(blocks, flat)

    def on_host(self, blocks: list[Block], flat: Tensor) -> Iterator[Find]:
        for block in blocks:
            new = flat[block.first : block.first + block.size]
            if not (self._lasting and new.is_cpu):
                new = new.to("cpu", torch_dtype(block.tensor), copy=True)
            yield partial(_after_cast, block, to_values(self._old(block, block)), new)

    def on_device(self, blocks: list[Block], flat: Tensor) -> Iterator[Find]:
        """The snapshot crosses the bus, and only what changed comes back.

        This thread only queues work for the GPU, so the bus stays busy while others fetch the results.
        """
        gpu = torch.get_device_module(flat.device)
        for run in map(list, batched(blocks, _RUN_BLOCKS)):
            old, new = self._old(run[0], run[-1]), flat[run[0].first : run[-1].first + run[-1].size]
            self._room.acquire()
            held, ready = [old.to(flat.device, non_blocking=True, copy=True)], gpu.Event()
            torch.sub(new.to(torch_dtype(run[0].tensor)).view(old.dtype), held[0], out=held[0])
            ready.record(gpu.current_stream(flat.device))
            yield partial(self._collect, run, to_values(old), held, ready)

    def _collect(self, run: list[Block], old: Values, held: list[Tensor], ready: Any) -> list[Found]:
        """The steps come in a list, so that the GPU has their memory back as soon as they are fetched."""
        try:
            ready.synchronize()
            positions, steps = _fetch(run, held.pop())
        finally:
            self._room.release()
        if not isinstance(positions, slice):
            return [Found(run[0], Change(positions, steps), old.take(positions) + steps)]
        spans = (slice(start, start + BLOCK_ELEMENTS) for start in range(0, len(old), BLOCK_ELEMENTS))
        return [
            found
            for block, span in zip(run, spans, strict=True)
            for found in _between(block, old[span], old[span] + steps[span])
        ]

    def _old(self, first: Block, last: Block) -> Tensor:
        return self._snapshot[first.start : last.start + last.nbytes].view(BITS[first.width])


def _after_cast(block: Block, old: Values, new: Tensor) -> list[Found]:
    return _between(block, old, to_values(new.to(torch_dtype(block.tensor))))


def _between(block: Block, old: Values, new: Values) -> list[Found]:
    positions = differing(old, new)
    new = pick(new, positions)
    return [Found(block, Change(positions, new - pick(old, positions)), new)]


def _fetch(run: list[Block], steps: Tensor) -> tuple[Positions | slice, Values]:
    """The steps that are not 0 or, if a block is dense, all of them."""
    with side_stream(steps.device):
        changed = steps.nonzero().squeeze(1)
        if not is_dense(len(changed), len(steps)):
            positions = changed.cpu().numpy()
            counts = by_block(run[0], positions)
            if not any(is_dense(count, run[number - run[0].number].size) for number, count in counts):
                return positions, to_values(steps[changed].cpu())
        return slice(None), to_values(steps.cpu())
