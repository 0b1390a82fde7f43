"""The elements that differ between two checkpoints, spelled out in a file for an engine's workers."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from enginefleet.api.base import Model
from enginefleet.weights.changes import Positions, Values, raw
from enginefleet.weights.outline import ELEMENTS, Block, Outline, TensorSpec

SWAP_SHARE = 0.05
"""The largest share of a model's elements that is swapped. Workers reserve memory for that many."""
_RUN_ELEMENTS = 1 << 22


class Run(Model):
    """At `offset` in the file: `count` positions within the tensor, as many old values, and as many new."""

    tensor: TensorSpec
    count: int
    offset: int
    first: int | None = None
    """If set, the file has only new values, for the positions from this one on."""


class Edits(Model):
    file: Path
    runs: tuple[Run, ...]

    def read(self) -> Iterator[tuple[TensorSpec, Positions, Values, Values]]:
        with self.file.open("rb") as file:
            for run in self.runs:
                file.seek(run.offset)
                dtype = f"<u{ELEMENTS[run.tensor.dtype].size}"
                if run.first is None:
                    positions, old = (
                        np.fromfile(file, np.intp, run.count),
                        np.fromfile(file, dtype, run.count),
                    )
                else:
                    positions, old = np.arange(run.first, run.first + run.count), np.empty(0, dtype)
                yield run.tensor, positions, old, np.fromfile(file, dtype, run.count)


class EditsWriter:
    def __init__(self, file: Path, outline: Outline) -> None:
        self._file = file
        self._room = SWAP_SHARE * sum(block.size for block in outline.blocks)
        self._runs: list[Run] = []
        self._pending: list[tuple[TensorSpec, Positions, Values, Values]] = []
        file.write_bytes(b"")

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
            self._runs.append(Run(tensor=tensors[0], count=sum(map(len, positions)), offset=file.tell()))
            file.writelines(map(raw, (*positions, *old, *new)))
        self._pending = []
