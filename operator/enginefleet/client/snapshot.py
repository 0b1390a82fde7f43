"""The client's copy of the weights that it last published, and the patch that led to them."""

import os
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from itertools import groupby

import torch
from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]

from enginefleet.client.comparing import Comparer, Find
from enginefleet.weights.changes import Positions, Values, by_block, new_buffer, raw
from enginefleet.weights.naming import Match
from enginefleet.weights.outline import Block, Outline, block_hash
from enginefleet.weights.patch import Frames, Header
from enginefleet.weights.tensors import check_finite, torch_dtype

_THREADS = min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 4, 16)


class Snapshot:
    """All tensors' bytes, in host memory. All methods block.

    Only if matches come as a collection is a tensor read after the next one has been asked for.
    """

    def __init__(self, outline: Outline, matches: Iterable[Match], *, pinned: bool = False) -> None:
        self.outline = outline
        self._bytes = new_buffer(outline.nbytes)
        self.data = torch.from_numpy(self._bytes)
        self.patch: tuple[Header, Frames] | None = None
        """From the previous content to this one, until `forget_patch`."""
        self._blocks = {
            name: list(blocks) for name, blocks in groupby(outline.blocks, lambda b: b.tensor.name)
        }
        if pinned:
            # torch's own pinned allocator would round a 140 GB snapshot up to 256 GB.
            _pin(self, self.data)
        self.retake(matches)

    def retake(self, matches: Iterable[Match]) -> None:
        """Copy all weights, with no patch. If they are refused, the snapshot is of no more use."""
        self._hashes = [b""] * len(self.outline.blocks)
        _in_threads(self._copies(matches))
        self.digest = self.outline.digest_of(self._hashes)

    def chunks(self) -> Iterator[memoryview]:
        return (raw(self._values(block)) for block in self.outline.blocks)

    def advance(self, matches: Iterable[Match]) -> None:
        """Take new weights in place, keeping the patch. If they are refused, the snapshot stays as it was."""
        self.forget_patch()
        frames, comparer = Frames(), Comparer(self.data, lasting=isinstance(matches, Collection))
        try:
            _in_threads(
                partial(self._record, frames, find)
                for _, spec, tensor in matches
                for find in comparer.compare(self._blocks.get(spec.name, []), tensor.reshape(-1))
            )
            frames.spool(whole=True)
        except BaseException:
            self._undo(frames)
            raise
        base, self.digest = self.digest, self.outline.digest_of(self._hashes)
        self.patch = Header(base=base, result=self.digest), frames

    def undo(self) -> None:
        """Go back to the content before the last `advance`."""
        if self.patch:
            (header, frames), self.patch = self.patch, None
            self._undo(frames)
            self.digest = header.base

    def forget_patch(self) -> None:
        if self.patch:
            self.patch[1].close()
            self.patch = None

    def _values(self, block: Block) -> Values:
        return self._bytes[block.start : block.start + block.nbytes].view(f"<u{block.width}")

    def _copies(self, matches: Iterable[Match]) -> Iterator[Callable[[], None]]:
        """A block is checked and hashed right after it was copied, while it is in a CPU's cache."""
        for _, spec, tensor in matches:
            blocks, flat = self._blocks.get(spec.name, []), tensor.reshape(-1)
            is_later = isinstance(matches, Collection) and tensor.is_cpu
            if blocks and not is_later:
                self._typed(blocks[0], blocks[-1]).copy_(flat)
            for block in blocks:
                yield partial(self._copy, block, flat[block.first :][: block.size] if is_later else None)

    def _copy(self, block: Block, source: torch.Tensor | None) -> None:
        if source is not None:
            self._typed(block, block).copy_(source)
        check_finite(block.tensor, self._values(block))
        self._hashes[block.number] = block_hash(raw(self._values(block)))

    def _typed(self, first: Block, last: Block) -> torch.Tensor:
        return self.data[first.start : last.start + last.nbytes].view(torch_dtype(first.tensor))

    def _record(self, frames: Frames, find: Find) -> None:
        for block, change, new in find():
            if len(new):
                check_finite(block.tensor, new)
                frames.add(block, change)
                self._write(block, change.positions, new)
        frames.spool()

    def _undo(self, frames: Frames) -> None:
        for block, (positions, steps) in frames.changes(self.outline):
            self._write(block, positions, self._reach(block, positions)[positions] - steps)
        frames.close()

    def _write(self, block: Block, positions: Positions | slice, new: Values) -> None:
        self._reach(block, positions)[positions] = new
        for number, _ in by_block(block, positions):
            self._hashes[number] = block_hash(raw(self._values(self.outline.blocks[number])))

    def _reach(self, block: Block, positions: Positions | slice) -> Values:
        """What positions that count from this block refer to."""
        last = block if isinstance(positions, slice) else self._blocks[block.tensor.name][-1]
        return self._bytes[block.start : last.start + last.nbytes].view(f"<u{block.width}")


def _in_threads(jobs: Iterable[Callable[[], None]]) -> None:
    """Few jobs are made ahead of the threads. Even after an error, none runs once this has returned."""
    with ThreadPoolExecutor(_THREADS, initializer=work_alone) as pool:
        pending: deque[Future[None]] = deque()
        for job in jobs:
            pending.append(pool.submit(job))
            while len(pending) > 2 * _THREADS:
                pending.popleft().result()
        for future in pending:
            future.result()


def work_alone() -> None:
    """Keep torch from giving this thread a team of helpers, which would spin on the other threads' cores."""
    torch.get_num_threads()  # A thread's first call sets its team's size.
    _openmp().limit(limits=1)


@cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


def _pin(owner: object, data: torch.Tensor) -> None:
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(data.data_ptr(), data.nbytes, 0))
    weakref.finalize(owner, runtime.cudaHostUnregister, data.data_ptr()).atexit = False
