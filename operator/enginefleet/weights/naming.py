"""From a trainer's tensors to the served checkpoint's: other names, fused experts, tied heads, bad shapes."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import torch

from enginefleet.api.errors import InvalidWeightsError
from enginefleet.weights.outline import OUTPUT_HEAD, Outline, TensorSpec
from enginefleet.weights.tensors import torch_dtype

Pairs = Iterable[tuple[str, torch.Tensor]]
Weights = torch.nn.Module | Mapping[str, torch.Tensor] | Pairs
Convert = Callable[[str, torch.Tensor], Pairs]

_WRAPPERS = ("_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module.")
_NESTS = ("model", "language_model", "vision_model")
"""transformers nests a vision model's parts otherwise than its published checkpoints do."""
_EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight")
_FUSED_EXPERTS = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")


class Match(NamedTuple):
    given: str
    spec: TensorSpec
    tensor: torch.Tensor


def pairs_of(weights: Weights) -> Pairs:
    if isinstance(weights, torch.nn.Module):
        return weights.state_dict().items()
    if isinstance(weights, str | bytes | torch.Tensor) or not isinstance(weights, Iterable):
        raise InvalidWeightsError(
            f"expected a module, a state dict or (name, tensor) pairs, not {type(weights)}"
        )
    return weights.items() if isinstance(weights, Mapping) else weights


def match(pairs: Pairs, outline: Outline, convert: Convert | None = None) -> Iterator[Match]:
    """Each of the outline's tensors exactly once, as the pairs come. Raises at the end if one is missing."""
    matcher = Matcher(outline)
    yield from matcher.take(pairs, convert)
    if lack := matcher.lack():
        raise lack


class Matcher:
    """For one version whose tensors come in several batches."""

    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._specs = {spec.name: spec for spec in outline.tensors}
        self._embedding = next((name for name in self._specs if name.endswith(_EMBEDDINGS)), None)
        self._tied = self._embedding and (
            OUTPUT_HEAD not in self._specs or outline.config.get("tie_word_embeddings")
        )
        self._seen: set[str] = set()
        self._twin: torch.Tensor | None = None

    def take(self, pairs: Pairs, convert: Convert | None = None) -> Iterator[Match]:
        specs, embedding, outline = self._specs, self._embedding, self._outline
        for given, name, tensor in _renamed(pairs, specs, self._stored, convert):
            if name in self._seen:
                raise InvalidWeightsError(f"tensor {name} is given twice")
            self._seen.add(name)
            if self._tied and name in (embedding, OUTPUT_HEAD):
                if self._twin is not None and not _are_equal(self._twin, tensor):
                    raise InvalidWeightsError(
                        f"{OUTPUT_HEAD} differs from {embedding}, but the served model ties them"
                    )
                self._twin = tensor if self._twin is None else None
                names = [each for each in (name, OUTPUT_HEAD) if name == embedding and each in specs]
            elif name in specs:
                names = [name]
            else:
                raise InvalidWeightsError(f"tensor {given} is not in the served checkpoint{_why(outline)}")
            for each in names:
                _check(specs[each], tensor, outline)
                yield Match(given, specs[each], tensor.detach())

    def lack(self) -> InvalidWeightsError | None:
        """What is wrong if no more tensors come."""
        if missing := sorted(self._specs.keys() - self._seen - ({OUTPUT_HEAD} if self._tied else set())):
            others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            return InvalidWeightsError(f"the weights lack tensor {missing[0]}{others}{_why(self._outline)}")
        return None

    def _stored(self, name: str) -> str:
        return name if name in self._specs else self._by_parts.get(_parts(name), name)

    @cached_property
    def _by_parts(self) -> dict[tuple[str, ...], str]:
        counts = Counter(map(_parts, self._specs))
        return {parts: name for name in self._specs if counts[parts := _parts(name)] == 1}


def _renamed(
    pairs: Pairs, known: Mapping[str, object], stored: Callable[[str], str], convert: Convert | None
) -> Iterator[tuple[str, str, torch.Tensor]]:
    for given, whole in pairs:
        for name, tensor in convert(given, whole) if convert else [(given, whole)]:
            # What torch.compile, activation checkpointing and DistributedDataParallel do to names.
            for wrapper in _WRAPPERS:
                name = name.replace(wrapper, "")
            name = name if name in known else stored(name.removeprefix("module."))
            fused = _FUSED_EXPERTS.fullmatch(name)
            if fused is None or name in known or tensor.ndim != 3:
                yield given, name, tensor
                continue
            # transformers holds a layer's experts in one tensor, and saves them one by one.
            parts = ("gate_proj", "up_proj") if fused[2] == "gate_up_proj" else ("down_proj",)
            for number, expert in enumerate(tensor):
                for part, piece in zip(parts, expert.chunk(len(parts)), strict=True):
                    yield given, stored(f"{fused[1]}.{number}.{part}.weight"), piece


def _parts(name: str) -> tuple[str, ...]:
    return tuple(part for part in name.split(".") if part not in _NESTS)


def _check(spec: TensorSpec, tensor: torch.Tensor, outline: Outline) -> None:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta:
        hint = "for a lazy stream of sharded tensors, pass process_group"
        raise InvalidWeightsError(f"{spec.name} is not a whole tensor with data; {hint}")
    if tuple(tensor.shape) != spec.shape:
        raise InvalidWeightsError(
            f"tensor {spec.name} has shape {list(tensor.shape)}, not {list(spec.shape)}{_why(outline)}"
        )
    stored = torch_dtype(spec)
    if tensor.dtype != stored and not all(
        each.is_floating_point and each.itemsize > 1 for each in (tensor.dtype, stored)
    ):
        raise InvalidWeightsError(
            f"tensor {spec.name} is {tensor.dtype}, but the checkpoint stores it as {stored}{_why(outline)}"
        )


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and (
        first.data_ptr() == second.data_ptr() or torch.equal(first, second)
    )


def _why(outline: Outline) -> str:
    quantised = outline.config.get("quantization_config")
    return "; the fleet serves quantised weights, so publish them in that form" if quantised else ""
