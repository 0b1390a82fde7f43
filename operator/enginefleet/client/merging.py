"""A PEFT model as the plain model that it stands for, without a change to the trainer's own weights."""

import copy
from collections.abc import Iterator
from typing import Any, cast

import torch

from enginefleet.client.ranks import is_sharded
from enginefleet.weights.naming import Pairs, Weights, pairs_of


def unwrapped(weights: Weights) -> Pairs:
    is_peft = isinstance(weights, torch.nn.Module) and any(map(_is_tuned, weights.modules()))
    return Merged(cast(torch.nn.Module, weights)) if is_peft else pairs_of(weights)


def _is_tuned(module: torch.nn.Module) -> bool:
    return hasattr(module, "base_layer") and hasattr(module, "merge")


class Merged:
    """Names and tensors, with the active adapters merged into a copy of one layer at a time."""

    def __init__(self, model: torch.nn.Module) -> None:
        while hasattr(model, "module"):  # DistributedDataParallel
            model = model.get_submodule("module")
        wrapper: Any = model
        self.model: torch.nn.Module = wrapper.get_base_model() if hasattr(model, "get_base_model") else model
        self.stored = model.state_dict().items()

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        return _tensors(self.model, "")


def _whole_copy(module: Any) -> Any:
    """A sharded layer may have an adapter that is not sharded, and the two cannot be added."""
    whole = {
        id(shard): torch.nn.Parameter(shard.detach().full_tensor(), requires_grad=False)
        for name, shard in module.named_parameters()
        if is_sharded([(name, shard)])
    }
    return copy.deepcopy(module, whole)


def _tensors(module: Any, prefix: str) -> Iterator[tuple[str, torch.Tensor]]:
    if _is_tuned(module):
        layer = _whole_copy(module)
        layer.merge()
        yield from _tensors(layer.base_layer, prefix)
    elif hasattr(module, "original_module"):  # A module that is trained whole beside the adapters.
        yield from _tensors(
            copy.deepcopy(module).unload_and_optionally_merge_module(True, False, None), prefix
        )
    else:
        for name, parameter in module.named_parameters(recurse=False):
            yield prefix + name, parameter
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set:
                yield prefix + name, buffer
        for name, child in module.named_children():
            yield from _tensors(child, f"{prefix}{name}.")
