"""Between torch's tensors and a checkpoint's bare bits."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch

from enginefleet.api.errors import InvalidWeightsError
from enginefleet.weights.changes import Values
from enginefleet.weights.outline import ELEMENTS, TensorSpec

BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
"""By width, the integer type in which elements are compared and copied exactly."""
_NOT_FINITE = {
    "F8_E4M3": 0x7F,
    "F8_E5M2": 0x7C,
    "F8_E8M0": 0xFF,
    "F16": 0x7C00,
    "BF16": 0x7F80,
    "F32": 0x7F80 << 16,
    "F64": 0x7FF0 << 48,
}
"""An element is NaN or infinite if it has all of these bits."""


def torch_dtype(tensor: TensorSpec) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, ELEMENTS[tensor.dtype].torch_name)
    return dtype


def to_values(tensor: torch.Tensor) -> Values:
    """Of a tensor in host memory, without a copy."""
    values: Values = tensor.view(BITS[tensor.itemsize]).numpy().view(f"u{tensor.itemsize}")
    return values


def side_stream(device: torch.device) -> AbstractContextManager[object]:
    """For work that should neither wait for the device's other work nor hold it up."""
    context: AbstractContextManager[object] = torch.get_device_module(device).stream(_stream_of(device))
    return context


@cache
def _stream_of(device: torch.device) -> Any:
    """Always the same, because torch's allocator keeps the memory that a stream has used for that stream."""
    return torch.cuda.Stream(device) if device.type == "cuda" else None


def check_finite(spec: TensorSpec, values: Values) -> None:
    """After the cast, which can overflow."""
    if spec.dtype in _NOT_FINITE:
        mask = _NOT_FINITE[spec.dtype]
        if (values & mask).max() == mask:
            raise InvalidWeightsError(f"tensor {spec.name} holds NaN or infinity as {torch_dtype(spec)}")
