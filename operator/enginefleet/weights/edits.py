"""The elements that differ between two checkpoints, spelled out in a file for an engine's workers."""

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from enginefleet.api.base import Model
from enginefleet.weights.changes import Positions, Values, raw
from enginefleet.weights.outline import ELEMENTS, Block, Outline
from enginefleet.weights.reserves import SWAP_SHARE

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
        if not self.runs:
            return
        with self.file.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        for run in self.runs:
            size, kind = sum(run.counts.values()), f"<i{ELEMENTS[run.dtype].size}"
            if run.first is None:
                positions = np.frombuffer(data, np.intp, size, run.offset)
                both = np.frombuffer(data, kind, 2 * size, run.offset + positions.nbytes)
                yield run, positions, both[:size], both[size:]
            else:
                new = np.frombuffer(data, kind, size, run.offset)
                yield run, np.arange(run.first, run.first + size), new[:0], new


class EditsWriter:
    def __init__(self, file: Path, outline: Outline) -> None:
        self._file = file
        self._room = SWAP_SHARE * sum(block.size for block in outline.blocks)
        self._runs: list[Run] = []
        self._pending: list[tuple[Positions, Values, Values]] = []
        self._size = self._end = 0
        file.unlink(missing_ok=True)  # A worker may have it mapped, and would die if it were cut short.
        file.touch()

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

    def finish(self) -> Edits | None:
        """None if there are too many to swap."""
        if self.overflowed:
            self._file.unlink()
            return None
        self._flush()
        return Edits(file=self._file, runs=tuple(self._runs))

    def _flush(self) -> None:
        with self._file.open("ab") as file:
            file.writelines(raw(part) for column in zip(*self._pending, strict=True) for part in column)
            file.write(bytes(-file.tell() % 8))
            self._pending, self._size, self._end = [], 0, file.tell()
