"""The values that an engine's live weights are checked with."""

from itertools import islice
from pathlib import Path

import numpy as np

from enginefleet.api.errors import CannotSwapError
from enginefleet.weights.changes import raw
from enginefleet.weights.checkpoint import Checkpoint
from enginefleet.weights.edits import Edits, EditsWriter, Run
from enginefleet.weights.store import Draft

PROBE_BITS = {"BF16": 1 << 6, "F16": 1 << 9, "F32": 1 << 22}
"""The highest bit of the fraction, which changes a weight by up to half and leaves it finite."""
_STRIDE = 1009


def make_probe(checkpoint: Checkpoint, folder: Path) -> Checkpoint:
    """The checkpoint with elements changed all over every tensor."""
    draft, writer = Draft(folder, checkpoint.outline), EditsWriter(folder / "edits", checkpoint.outline)
    for block, values in checkpoint.values():
        positions = np.arange(0, block.size, min(_STRIDE, max(block.size // 16, 31)))
        old = values[positions]
        values[positions] = new = old ^ PROBE_BITS[block.tensor.dtype]
        writer.add(block, positions, old, new)
        draft.append(raw(values))
    if (edits := writer.finish()) is None:
        raise CannotSwapError("the model's tensors are too small to probe")
    probe = draft.finish()
    probe.edits = checkpoint.digest, edits
    return probe


def excerpt(checkpoint: Checkpoint, first: int, end: int, path: Path) -> Edits:
    """All values of some blocks."""
    runs: list[Run] = []
    with path.open("wb") as file:
        for block, values in islice(checkpoint.values(first), end - first):
            runs.append(Run(block.tensor.dtype, file.tell(), {block.tensor.name: block.size}, block.first))
            file.write(raw(values))
    return Edits(file=path, runs=tuple(runs))
