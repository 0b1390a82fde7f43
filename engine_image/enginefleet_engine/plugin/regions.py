"""Live tensors as parts of a few flat ones, so that one call reads or writes elements of many.

A region spans the addresses between its tensors too, which are not ours. Only places inside them are used.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from enginefleet.weights.tensors import BITS


class Place(NamedTuple):
    region: Tensor
    """Of integers as wide as the tensor's elements. It keeps no memory alive."""
    start: int
    """Of the tensor's first element."""


def place(tensors: Sequence[Tensor], reach: int) -> list[Place]:
    """A region has at most `reach` elements, unless one storage alone has more."""
    places: dict[int, Place] = {}
    members: list[tuple[int, Tensor]] = []
    low = high = 0

    def close() -> None:
        if members:
            region = _span(low, high, members[0][1])
            for number, tensor in members:
                places[number] = Place(region, (tensor.data_ptr() - low) // tensor.itemsize)

    for number, tensor in sorted(enumerate(tensors), key=lambda pair: (_kind(pair[1]), _extent(pair[1]))):
        start, end = _extent(tensor)
        joins = members and _kind(tensor) == _kind(members[0][1]) and (start - low) % tensor.itemsize == 0
        if not joins or end > max(high, low + reach * tensor.itemsize):
            close()
            members, low, high = [], start, end
        members.append((number, tensor))
        high = max(high, end)
    close()
    return [places[number] for number in range(len(tensors))]


def _kind(tensor: Tensor) -> tuple[str, str]:
    return str(tensor.device), str(tensor.dtype)


def _extent(tensor: Tensor) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def _span(low: int, high: int, like: Tensor) -> Tensor:
    storage = torch._C._construct_storage_from_data_pointer(low, like.device, high - low)
    return torch.empty(0, dtype=BITS[like.itemsize], device=like.device).set_(storage)
