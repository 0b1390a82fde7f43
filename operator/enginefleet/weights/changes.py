"""The changes within one block, and their encoding. docs/patch-format.md describes the bytes.

Elements are handled as unsigned integers of their width, whatever they stand for. That is what makes a
patch exact for NaN, -0 and every type.
"""

import mmap
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import zstandard
from numpy.typing import NDArray

from enginefleet.api.errors import CorruptPatchError
from enginefleet.weights.outline import BLOCK_ELEMENTS, Block

Values = NDArray[Any]
"""Unsigned integers."""
Positions = NDArray[np.intp]

_LONG_GAP, _LONG_STEP = 255, 15
_GAP = np.dtype("<u4")
_WINDOW_LOG = 17
# The data has next to no repeats, and a chance match costs more than it saves: this is nearly all Huffman.
_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(
    1, min_match=7, hash_log=6, window_log=_WINDOW_LOG
)


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
        self.decompressor = zstandard.ZstdDecompressor(max_window_size=1 << _WINDOW_LOG)


_contexts = _Contexts()


class Change(NamedTuple):
    positions: Positions | slice
    """In rising order, or a slice of the whole block."""
    steps: Values
    """What to add at each position, with wrap-around."""

    def apply(self, values: Values) -> tuple[Values, Values]:
        """Change a block's values in place. Returns the old and the new values at the positions."""
        old = values.copy() if isinstance(self.positions, slice) else values.take(self.positions)
        values[self.positions] = new = old + self.steps
        return old, new


class Frame(NamedTuple):
    number: int
    """Of its block."""
    size: int
    """In elements."""
    payload: bytes


def pick(values: Values, positions: Positions | slice) -> Values:
    return values[positions] if isinstance(positions, slice) else values.take(positions)  # Twice as fast.


def new_buffer(nbytes: int) -> NDArray[np.uint8]:
    """At the start of a page. malloc gives 16 bytes past it, where some AMD CPUs copy 5 times slower."""
    spare = np.empty(nbytes + mmap.PAGESIZE, np.uint8)
    return spare[-spare.ctypes.data % mmap.PAGESIZE :][:nbytes]


def raw(array: NDArray[Any]) -> memoryview:
    return array.view(np.uint8).data


def differing(old: Values, new: Values) -> Positions | slice:
    """Where two versions of a block differ or, if that is much of it, all of it."""
    positions = (old != new).nonzero()[0]
    return slice(None) if is_dense(len(positions), len(old)) else positions


def is_dense(changed: int, size: int) -> bool:
    return changed > size // 2


def encode(changes: Sequence[tuple[Block, Change]]) -> list[Frame]:
    """One frame for each changed block. No change is empty.

    Positions may run on through the following blocks of a tensor, if none of those is dense. Many changes are
    encoded by the same few calls, since threads that make many spend their time waiting for each other.
    """
    frames, sparse = [], defaultdict(list)
    for block, change in changes:
        if isinstance(change.positions, slice):
            frames.append(Frame(block.number, block.size, _compress(list(_planes(_folded(change.steps))))))
        else:
            sparse[block.width].append((block, change.positions, change.steps))
    return frames + [frame for alike in sparse.values() for frame in _encode_sparse(alike)]


def _encode_sparse(changes: list[tuple[Block, Positions, Values]]) -> Iterator[Frame]:
    numbers, counts = zip(*(each for block, own, _ in changes for each in by_block(block, own)), strict=True)
    bounds = list(accumulate(counts, initial=0))
    _, all_positions, steps = zip(*changes, strict=True)
    edges, places = np.array(bounds), np.concatenate(all_positions, dtype=_GAP, casting="unsafe")
    starts, gaps = edges[:-1], np.empty_like(places)
    np.subtract(places[1:], places[:-1], out=gaps[1:])
    gaps -= 1
    gaps[starts] = places[starts] % BLOCK_ELEMENTS
    folded = _folded(np.concatenate(steps))
    folded -= 1  # No step is 0.
    short_gaps, long_gaps, gap_edges = _capped(gaps, _LONG_GAP, edges)
    short_steps, long_steps, step_edges = _capped(folded, _LONG_STEP, edges)
    # Each step with the next one of its block. A block takes every other of these.
    following = short_steps * 16
    following[starts] = 0
    short_steps[:-1] |= following[1:]
    for index, (start, end) in enumerate(pairwise(bounds)):
        parts = [
            short_gaps[start:end],
            short_steps[start:end:2].tobytes(),
            *long_gaps[:, gap_edges[index] : gap_edges[index + 1]],
            *long_steps[:, step_edges[index] : step_edges[index + 1]],
        ]
        yield Frame(numbers[index], end - start, _compress(parts))


def _folded(steps: Values) -> Values:
    """Small steps in either direction become small numbers: 0, -1, 1, -2 turn into 0, 1, 2, 3."""
    folded: Values = (steps << 1) ^ -(steps >> (8 * steps.itemsize - 1))
    return folded


def by_block(first: Block, positions: Positions | slice) -> list[tuple[int, int]]:
    """The numbers of the blocks that have any of some positions, which count from `first`, and how many."""
    if isinstance(positions, slice):
        return [(first.number, first.size)]
    if len(positions) and positions[-1] < BLOCK_ELEMENTS:
        return [(first.number, len(positions))]
    ends = np.arange(0, positions[-1:].sum() + BLOCK_ELEMENTS + 1, BLOCK_ELEMENTS)
    counts = np.diff(positions.searchsorted(ends)).tolist()
    return [(number, count) for number, count in enumerate(counts, first.number) if count]


def _capped(numbers: Values, cap: int, edges: Positions) -> tuple[Values, Values, list[int]]:
    """A byte for each number, the planes of what those lack that reach the cap, and the edges within them."""
    long = (numbers >= cap).nonzero()[0]
    short = numbers.astype(np.uint8)
    short[long] = cap
    return short, _planes(numbers.take(long) - cap), long.searchsorted(edges).tolist()


def _compress(parts: list[Any]) -> bytes:
    stream, output = _contexts.compressor.compressobj(sum(map(len, parts))), []
    for part in filter(len, parts):
        # Each part gets a zstd block, and so a Huffman table, of its own.
        output += [stream.compress(part), stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)]
    return b"".join([*output, stream.flush()])


def decode(payload: bytes, count: int, block: Block) -> Change:
    dtype = np.dtype(f"<u{block.width}")
    try:
        data = _contexts.decompressor.stream_reader(payload).read(count * (2 + _GAP.itemsize + block.width))
        if count == block.size:
            return Change(slice(None), _unfolded(_from_planes(data, 0, count, dtype)))
        gaps = np.frombuffer(data, np.uint8, count)
        pairs = np.frombuffer(data, np.uint8, (count + 1) // 2, count)
        strides, steps = gaps.astype(np.intp), _step_pairs(dtype).take(pairs, 0).ravel()[:count]
        long, start = (gaps == _LONG_GAP).nonzero()[0], count + len(pairs)
        strides[long] = _from_planes(data, start, len(long), _GAP).astype(np.intp) + _LONG_GAP
        start += len(long) * _GAP.itemsize
        if len(long := (steps == 0).nonzero()[0]):
            steps[long] = _unfolded(_from_planes(data, start, len(long), dtype) + (_LONG_STEP + 1))
        strides[1:] += 1
        positions = np.add.accumulate(strides)
        if positions[-1] >= block.size:
            raise ValueError("a position lies outside the block")
    except (zstandard.ZstdError, ValueError) as error:
        raise CorruptPatchError(f"the patch is damaged in tensor {block.tensor.name}: {error}") from None
    return Change(positions, steps)


def _unfolded(folded: Values) -> Values:
    steps: Values = (folded >> 1) ^ -(folded & 1)
    return steps


@cache
def _step_pairs(dtype: np.dtype[Any]) -> Values:
    """The two steps that each byte stands for, with 0 for a long one."""
    steps = np.append(_unfolded(np.arange(1, _LONG_STEP + 1, dtype=dtype)), dtype.type(0))
    return np.stack([np.tile(steps, 16), steps.repeat(16)], axis=1)


def _from_planes(data: bytes, start: int, count: int, dtype: np.dtype[Any]) -> Values:
    planes = np.frombuffer(data, np.uint8, count * dtype.itemsize, start).reshape(dtype.itemsize, count)
    return planes.T.flatten().view(dtype)


def _planes(values: Values) -> Values:
    """All first bytes, then all second bytes, and so on."""
    return np.ascontiguousarray(values.view(np.uint8).reshape(-1, values.itemsize).T)
