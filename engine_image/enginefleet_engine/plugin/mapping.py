"""Where each element of a checkpoint lands in a rank's live tensors, learnt from the engine's own loader.

The loader runs once on tensors without data, with all its writes held back. Each `copy_` that it attempts
says which part of a checkpoint tensor goes to which part of a fused or sharded parameter.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from enginefleet.api.errors import CannotSwapError
from enginefleet.weights.changes import Positions, Values
from enginefleet.weights.edits import Run
from enginefleet.weights.outline import ELEMENTS, TensorSpec
from enginefleet.weights.tensors import torch_dtype
from enginefleet_engine.plugin import regions


class Located(NamedTuple):
    """Elements in one region."""

    region: Tensor
    places: Tensor
    columns: Sequence[Tensor]
    """Values for them, in the bits of the live type."""
    owners: Sequence[tuple[str, int]]
    """The checkpoint's tensors that they are from, in turn, and how many from each."""


class Piece:
    """`source` is a view, without data, of a checkpoint's tensor. It fills the live elements of `target`."""

    def __init__(self, source: Tensor, target: Tensor, place: regions.Place) -> None:
        self.source, self.target = source, target
        self.region, self.start = place
        self.first = int(source.storage_offset())
        self.end = self.first + source.numel() if source.is_contiguous() and target.is_contiguous() else None
        """In the checkpoint's tensor, if the piece is one stretch both there and in the region."""

    def unravel(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Which of some positions in the checkpoint's tensor land here, and their places in the region."""
        source, target, rest = self.source, self.target, positions - self.first
        inside, places = rest >= 0, torch.full_like(rest, self.start)
        for stride, size, step in sorted(
            zip(source.stride(), source.shape, target.stride(), strict=True), reverse=True
        ):
            if size > 1:
                index = rest.div(stride, rounding_mode="floor")
                inside &= index < size
                rest -= index * stride
                places += index * step
        inside &= rest == 0
        return inside, places[inside]

    def located(
        self, dtype: str, places: Tensor, columns: Sequence[Tensor], owners: Sequence[tuple[str, int]]
    ) -> Located:
        """`dtype` is that of the columns. A later version need not have the one that was traced."""
        given, region = getattr(torch, ELEMENTS[dtype].torch_name), self.region
        columns = [each.to(region.device) for each in columns]
        if given != self.target.dtype:
            columns = [each.view(given).to(self.target.dtype).view(region.dtype) for each in columns]
        return Located(region, places.to(region.device), columns, owners)


Pieces = dict[str, list[Piece]]


class _Stretch(NamedTuple):
    name: str
    piece: Piece
    start: int
    """In a run's arrays."""
    size: int


def locate(pieces: Pieces, run: Run, positions: Positions, *columns: Values) -> Iterator[Located]:
    """Those of a run's elements that this rank holds.

    Nearly every call into torch or numpy lets go of the interpreter lock and takes it back, which can make
    the engine's loop wait. So all stretches in a region are located by the same few calls.
    """
    stretches, plain, end = defaultdict(list), positions.data, 0
    for name, count in run.counts.items():
        start, end = end, end + count
        for piece in pieces.get(name, ()):
            if piece.end is None:
                own = [torch.from_numpy(each[start:end]) for each in (positions, *columns)]
                own = [each.to(piece.region.device) for each in own]
                inside, places = piece.unravel(own[0])
                values = [each[inside] for each in own[1:]]
                yield piece.located(run.dtype, places, values, [(name, len(places))])
                continue
            low, high = start, end
            if plain[start] < piece.first or plain[end - 1] >= piece.end:
                low, high = (bisect_left(plain, edge, start, end) for edge in (piece.first, piece.end))
            if low < high:
                stretches[id(piece.region)].append(_Stretch(name, piece, low, high - low))
    for group in stretches.values():
        yield _joined(run.dtype, group, [positions, *columns])


def _joined(dtype: str, stretches: list[_Stretch], arrays: list[Values]) -> Located:
    bounds = list(accumulate((each.size for each in stretches), initial=0))
    skips = [each.start - bound for each, bound in zip(stretches, bounds, strict=False)]
    if len(set(skips)) == 1:
        positions, *columns = (each[skips[0] : skips[0] + bounds[-1]] for each in arrays)
    else:
        chosen = _spread(skips, bounds).numpy() + np.arange(bounds[-1])
        positions, *columns = (each.take(chosen) for each in arrays)
    places = _spread([each.piece.start - each.piece.first for each in stretches], bounds)
    places += torch.from_numpy(positions)
    owners = [(each.name, each.size) for each in stretches]
    return stretches[0].piece.located(dtype, places, list(map(torch.from_numpy, columns)), owners)


def _spread(values: list[int], bounds: list[int]) -> Tensor:
    """Each value from its bound to the next. numpy's `repeat` would hold the interpreter lock throughout."""
    steps = np.empty(bounds[-1], np.int64)
    spread = torch.from_numpy(steps).zero_()
    steps[bounds[:-1]] = np.diff(values, prepend=0)
    return spread.cumsum_(0)


class _Recorder(TorchDispatchMode):
    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._names = names
        self.copies: list[tuple[str, Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.copy_.default and args[1].is_meta:
            self._record(args[0], args[1])
        # A write that is not a copy from the checkpoint is dropped. If it mattered, the probe will tell.
        return args[0] if func._schema.is_mutable else func(*args, **(kwargs or {}))

    def _record(self, target: Tensor, source: Tensor) -> None:
        name = self._names.get(source.untyped_storage()._cdata)
        if name is None or target.is_meta:
            raise CannotSwapError("the engine's loader computes new tensors from the checkpoint's")
        if source.numel() != target.numel():
            raise CannotSwapError(f"the engine's loader repeats the elements of {name}")
        self.copies.append((name, source, target))


def trace(model: Any, tensors: Iterable[TensorSpec], reach: int) -> Pieces:
    """`reach` is the most elements that a region should have."""
    empty = {
        tensor.name: torch.empty(tensor.shape, dtype=torch_dtype(tensor), device="meta") for tensor in tensors
    }
    recorder = _Recorder({tensor.untyped_storage()._cdata: name for name, tensor in empty.items()})
    try:
        with recorder:
            model.load_weights(iter(empty.items()))
    except CannotSwapError:
        raise
    except Exception as error:  # Loaders were not written for this, and may fail in any way.
        raise CannotSwapError(f"the engine's loader cannot be traced: {error!r}") from error
    pieces, copies = defaultdict(list), [each for each in recorder.copies if each[2].numel()]
    places = regions.place([target for _, _, target in copies], reach)
    for (name, source, target), place in zip(copies, places, strict=True):
        pieces[name].append(Piece(source.squeeze(), target.squeeze(), place))
    return dict(pieces)
