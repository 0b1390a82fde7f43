"""Where each element of a checkpoint lands in a rank's live tensors, learnt from the engine's own loader.

The loader runs once on tensors without data, with all its writes held back. Each `copy_` that it attempts
says which part of a checkpoint tensor goes to which part of a fused or sharded parameter.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from enginefleet.api.errors import CannotSwapError
from enginefleet.weights.changes import Positions, Values
from enginefleet.weights.outline import TensorSpec
from enginefleet.weights.tensors import BITS, torch_dtype


@dataclass(frozen=True)
class Piece:
    source: Tensor
    """A view, without data, of the checkpoint tensor."""
    target: Tensor
    """The live elements that it fills."""
    memory: Tensor
    """The target's storage from its first element on, flat, as integers."""

    @cached_property
    def _span(self) -> Positions | None:
        """Where it starts and ends in the checkpoint tensor, if it is one stretch there and in `memory`."""
        is_stretch = self.source.is_contiguous() and self.target.is_contiguous()
        return np.array([0, self.source.numel()]) + int(self.source.storage_offset()) if is_stretch else None

    def locate(self, positions: Positions, *columns: Values) -> list[Tensor]:
        """Of some rising positions in the checkpoint tensor: where in `memory` those are that land here,
        and then each column's values for them, in the live type. All are on the device.
        """
        source, target, first = self.source, self.target, int(self.source.storage_offset())
        if self._span is not None:
            start, end = positions.searchsorted(self._span).tolist()
            places, *values = [self._onto(each[start:end]) for each in (positions, *columns)]
            places = places - first if first else places
        else:
            inside, places = self._strided(self._onto(positions) - first)
            values = [self._onto(each)[inside] for each in columns]
        if source.dtype != target.dtype:
            values = [each.view(source.dtype).to(target.dtype).view(self.memory.dtype) for each in values]
        return [places, *values]

    def _strided(self, rest: Tensor) -> tuple[Tensor, Tensor]:
        source, target, places = self.source, self.target, torch.zeros_like(rest)
        inside = rest >= 0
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

    def _onto(self, array: Values) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if self.memory.is_cpu else tensor.to(self.memory.device)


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


def trace(model: Any, tensors: Iterable[TensorSpec]) -> dict[str, list[Piece]]:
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
    pieces = defaultdict(list)
    for name, source, target in recorder.copies:
        memory = torch.empty(0, dtype=BITS[target.itemsize], device=target.device).set_(
            target.untyped_storage()
        )
        pieces[name].append(Piece(source.squeeze(), target.squeeze(), memory[target.storage_offset() :]))
    return dict(pieces)
