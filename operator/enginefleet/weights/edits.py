"""The elements that differ between two checkpoints, spelled out in a file for an engine's workers.

The file has `MAGIC`, the runs' data, the runs as JSON, and the offset of that JSON in 8 bytes.
"""

import mmap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import msgspec
import numpy as np

from enginefleet.api.base import Model
from enginefleet.api.errors import CorruptCheckpointError
from enginefleet.weights.changes import Positions, Values, raw
from enginefleet.weights.outline import ELEMENTS, Block, Outline
from enginefleet.weights.reserves import SWAP_SHARE

MAGIC = b"EFEDITS\x01"
"""Its last byte is the format's version."""
_RUN_ELEMENTS = 1 << 21
"""A worker makes the same few calls for a run of any size, and each can hold its engine up."""


class Run(NamedTuple):
    """Edits of one type. At `offset` in the file: their positions, their old values, and their new ones."""

    dtype: str
    offset: int
    counts: dict[str, int]
    """For each tensor in turn, how many are its own. Their positions rise, and count from its start."""
    first: int | None = None
    """If set, the file has only new values, for the positions of one tensor from this one on."""


class Edits(Model):
    file: Path
    runs: tuple[Run, ...]

    def read(self) -> Iterator[tuple[Run, Positions, Values, Values]]:
        """The values come as signed integers, which torch takes."""
        if self.runs:
            with self.file.open("rb") as file:
                data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            yield from _read(data, self.runs)


def _read(data: mmap.mmap, runs: Sequence[Run]) -> Iterator[tuple[Run, Positions, Values, Values]]:
    for run in runs:
        size, kind = sum(run.counts.values()), f"<i{ELEMENTS[run.dtype].size}"
        if run.first is None:
            positions = np.frombuffer(data, np.intp, size, run.offset)
            both = np.frombuffer(data, kind, 2 * size, run.offset + positions.nbytes)
            yield run, positions, both[:size], both[size:]
        else:
            new = np.frombuffer(data, kind, size, run.offset)
            yield run, np.arange(run.first, run.first + size), new[:0], new


class EditsReader:
    """Reads a file of edits as a patch. It is larger than one, but costs nothing to encode or decode."""

    def __init__(self, file: IO[bytes]) -> None:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._parts: dict[str, list[tuple[Positions, Values]]] = defaultdict(list)
        try:
            runs = msgspec.json.decode(data[int.from_bytes(data[-8:], "little") : -8], type=list[Run])
            for run, positions, _, new in _read(data, runs):
                end = 0
                for name, count in run.counts.items():
                    start, end = end, end + count
                    self._parts[name].append((positions[start:end], new[start:end]))
        except (ValueError, KeyError, OverflowError, msgspec.DecodeError) as error:
            raise CorruptCheckpointError(f"a file of edits has been damaged on disk: {error}") from None

    def apply(self, block: Block, values: Values) -> None:
        for positions, new in self._parts[block.tensor.name]:
            start, end = positions.searchsorted([block.first, block.first + block.size])
            # Clipping leaves any damage to show in the digest.
            values.put(positions[start:end] - block.first, new[start:end].view(values.dtype), mode="clip")

    def skip(self, block: Block) -> None:
        """Blocks may be asked for in any order."""


class EditsWriter:
    def __init__(self, file: Path, outline: Outline) -> None:
        self._file = file
        self._room = SWAP_SHARE * sum(block.size for block in outline.blocks)
        self._runs: list[Run] = []
        self._pending: list[tuple[Positions, Values, Values]] = []
        self._size, self._end = 0, len(MAGIC)
        file.unlink(missing_ok=True)  # A worker may have it mapped, and would die if it were cut short.
        file.write_bytes(MAGIC)

    @property
    def overflowed(self) -> bool:
        return self._room < 0

    def add(self, block: Block, positions: Positions | slice, old: Values, new: Values) -> None:
        """`old` and `new` are the values at those positions. Blocks come in order."""
        if isinstance(positions, slice):
            positions = np.flatnonzero(old != new)
            old, new = old[positions], new[positions]
        self._room -= len(positions)
        if self.overflowed or not len(positions):
            return
        tensor = block.tensor
        if not self._runs or self._runs[-1].dtype != tensor.dtype or self._size > _RUN_ELEMENTS:
            self._flush()
            self._runs.append(Run(tensor.dtype, self._end, {}))
        counts = self._runs[-1].counts
        counts[tensor.name] = counts.get(tensor.name, 0) + len(positions)
        self._size += len(positions)
        self._pending.append((positions + block.first if block.first else positions, old, new))

    def compare(self, block: Block, old: Values, new: Values) -> None:
        """`add`, for two versions of the whole block."""
        positions = _unequal(old, new)
        self.add(block, positions, old.take(positions), new.take(positions))

    def close(self) -> None:
        """The file then has the edits of all blocks before the one that overflowed."""
        self._flush()
        with self._file.open("ab") as file:
            file.writelines([msgspec.json.encode(self._runs), self._end.to_bytes(8, "little")])

    def finish(self) -> Edits | None:
        """None if there are too many to swap."""
        if self.overflowed:
            self._file.unlink()
            return None
        self.close()
        return Edits(file=self._file, runs=tuple(self._runs))

    def _flush(self) -> None:
        with self._file.open("ab") as file:
            file.writelines(raw(part) for column in zip(*self._pending, strict=True) for part in column)
            file.write(bytes(-file.tell() % 8))
            self._pending, self._size, self._end = [], 0, file.tell()


def _unequal(old: Values, new: Values) -> Positions:
    """`flatnonzero(old != new)`, but over twice as fast in the numpy 2.3 that the engines ask for.

    numpy's scan is quick only if over a tenth of the flags are set. So this finds the groups of 8 elements
    that have any change, with enough set flags after them, and then scans only those groups.
    """
    groups = np.empty(-(-len(old) // 8), np.uint64)
    groups[-1] = 0
    np.not_equal(old, new, out=groups.view(np.bool_)[: len(old)])
    padding = len(groups) // 8 + 1
    flags = np.ones(len(groups) + padding, np.bool_)
    np.not_equal(groups, 0, out=flags[:-padding])
    changed = flags.nonzero()[0][:-padding]
    within = groups.take(changed).view(np.bool_).nonzero()[0]
    return changed.take(within >> 3) << 3 | within & 7
