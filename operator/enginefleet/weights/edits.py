"""The elements that differ between two checkpoints, spelled out in a file for an engine's workers."""

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from enginefleet.api.base import Model
from enginefleet.weights.changes import Positions, Values, raw
from enginefleet.weights.outline import Block, Outline, TensorSpec
from enginefleet.weights.reserves import SWAP_SHARE

_RUN_ELEMENTS = 1 << 22


class Run(NamedTuple):
    """At `offset` in the file: `size` positions within the tensor, as many old values, and as many new."""

    tensor: str
    width: int
    size: int
    offset: int
    first: int | None = None
    """If set, the file has only new values, for the positions from this one on."""


class Edits(Model):
    file: Path
    runs: tuple[Run, ...]

    def read(self) -> Iterator[tuple[str, Positions, Values, Values]]:
        """The values come as signed integers, which torch takes."""
        if not self.runs:
            return
        with self.file.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        for tensor, width, size, offset, first in self.runs:
            if first is None:
                positions = np.frombuffer(data, np.intp, size, offset)
                both = np.frombuffer(data, f"<i{width}", 2 * size, offset + positions.nbytes)
                yield tensor, positions, both[:size], both[size:]
            else:
                new = np.frombuffer(data, f"<i{width}", size, offset)
                yield tensor, np.arange(first, first + size), new[:0], new


class EditsWriter:
    def __init__(self, file: Path, outline: Outline) -> None:
        self._file = file
        self._room = SWAP_SHARE * sum(block.size for block in outline.blocks)
        self._runs: list[Run] = []
        self._pending: list[tuple[TensorSpec, Positions, Values, Values]] = []
        file.unlink(missing_ok=True)  # A worker may have it mapped, and would die if it were cut short.
        file.touch()

    @property
    def overflowed(self) -> bool:
        return self._room < 0

    def add(self, block: Block, positions: Positions | slice, old: Values, new: Values) -> None:
        """`old` and `new` are the values at those positions."""
        if isinstance(positions, slice):
            positions = np.flatnonzero(old != new)
            old, new = old[positions], new[positions]
        self._room -= len(positions)
        if self.overflowed or not len(positions):
            return
        pending = self._pending
        if pending and (
            pending[0][0] is not block.tensor or sum(len(each[1]) for each in pending) > _RUN_ELEMENTS
        ):
            self._flush()
        self._pending.append((block.tensor, positions + block.first, old, new))

    def finish(self) -> Edits | None:
        """None if there are too many to swap."""
        if self.overflowed:
            self._file.unlink()
            return None
        self._flush()
        return Edits(file=self._file, runs=tuple(self._runs))

    def _flush(self) -> None:
        if not self._pending:
            return
        tensors, positions, old, new = zip(*self._pending, strict=True)
        with self._file.open("ab") as file:
            self._runs.append(Run(tensors[0].name, new[0].itemsize, sum(map(len, positions)), file.tell()))
            file.writelines(map(raw, (*positions, *old, *new)))
            file.write(bytes(-file.tell() % 8))
        self._pending = []
