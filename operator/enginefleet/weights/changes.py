"""The changes within one block, and their encoding. docs/patch-format.md describes the bytes.

Elements are handled as unsigned integers of their width, whatever they stand for. That is what makes a
patch exact for NaN, -0 and every type.
"""

import threading
from itertools import pairwise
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
        old = pick(values, self.positions).copy()
        values[self.positions] = new = old + self.steps
        return old, new


class Frame(NamedTuple):
    number: int
    """Of its block, counted from the one in which the positions begin."""
    size: int
    """In elements."""
    payload: bytes


def pick(values: Values, positions: Positions | slice) -> Values:
    return values[positions] if isinstance(positions, slice) else values.take(positions)  # Twice as fast.


def new_values(block: Block) -> Values:
    return np.empty(block.size, f"<u{block.width}")


def raw(array: NDArray[Any]) -> memoryview:
    return array.view(np.uint8).data


def differing(old: Values, new: Values) -> Positions | slice:
    """Where two versions of a block differ or, if that is much of it, all of it."""
    positions = (old != new).nonzero()[0]
    return slice(None) if is_dense(len(positions), len(old)) else positions


def is_dense(changed: int, size: int) -> bool:
    return changed > size // 2


def encode(change: Change) -> list[Frame]:
    """One frame for each changed block.

    Positions may run on through the following blocks of a tensor, if none of those is dense. Threads that
    work on single blocks would spend most of their time waiting for the interpreter lock.
    """
    positions, steps = change
    # Small steps in either direction become small numbers: 0, -1, 1, -2 turn into 0, 1, 2, 3.
    folded = (steps << 1) ^ -(steps >> (8 * steps.itemsize - 1))
    if isinstance(positions, slice):
        return [Frame(0, len(steps), _compress(list(_planes(folded))))]
    edges = block_edges(positions)
    starts = edges[:-1]
    gaps = np.empty(len(positions), _GAP)
    np.subtract(positions[1:], positions[:-1], out=gaps[1:], casting="unsafe")
    gaps -= 1
    gaps[starts] = positions[starts] % BLOCK_ELEMENTS
    folded -= 1  # No step is 0.
    short_gaps, long_gaps, gap_edges = _capped(gaps, _LONG_GAP, edges)
    short_steps, long_steps, step_edges = _capped(folded, _LONG_STEP, edges)
    # Each step with the next one of its block. A block takes every other of these.
    following = short_steps * 16
    following[starts] = 0
    short_steps[:-1] |= following[1:]
    frames = []
    for number, (start, end) in enumerate(pairwise(edges.tolist())):
        if start < end:
            parts = [
                short_gaps[start:end],
                short_steps[start:end:2].tobytes(),
                *long_gaps[:, gap_edges[number] : gap_edges[number + 1]],
                *long_steps[:, step_edges[number] : step_edges[number + 1]],
            ]
            frames.append(Frame(number, end - start, _compress(parts)))
    return frames


def block_edges(positions: Positions) -> Positions:
    """Where each block's share of some positions begins, up to the last that has any, and where that ends."""
    last = positions[-1] if len(positions) else 0
    return positions.searchsorted(np.arange(0, last + BLOCK_ELEMENTS + 1, BLOCK_ELEMENTS))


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
    stream = _contexts.decompressor.stream_reader(payload)

    def read(length: int, kind: np.dtype[Any] = np.dtype(np.uint8)) -> Values:  # noqa: B008
        planes = np.frombuffer(stream.read(length * kind.itemsize), np.uint8).reshape(kind.itemsize, length)
        return np.stack(list(planes), axis=1).view(kind).ravel() if kind.itemsize > 1 else planes[0].copy()

    try:
        positions: Positions | slice = slice(None)
        if count == block.size:
            folded = read(count, dtype)
        else:
            gaps, pairs = read(count), read((count + 1) // 2)
            folded = np.stack([pairs & 15, pairs >> 4], axis=1).ravel()[:count].astype(dtype)
            long_gaps, long_steps = np.flatnonzero(gaps == _LONG_GAP), np.flatnonzero(folded == _LONG_STEP)
            strides = gaps.astype(np.intp) + 1
            strides[long_gaps] += read(len(long_gaps), _GAP)
            folded[long_steps] += read(len(long_steps), dtype)
            folded += 1
            strides[0] -= 1
            positions = strides.cumsum()
            if positions[-1] >= block.size:
                raise ValueError("a position lies outside the block")
    except (zstandard.ZstdError, ValueError) as error:
        raise CorruptPatchError(f"the patch is damaged in tensor {block.tensor.name}: {error}") from None
    return Change(positions, (folded >> 1) ^ -(folded & 1))


def _planes(values: Values) -> Values:
    """All first bytes, then all second bytes, and so on."""
    return np.ascontiguousarray(values.view(np.uint8).reshape(-1, values.itemsize).T)
