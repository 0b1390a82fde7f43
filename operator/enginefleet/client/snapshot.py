"""A trainer's weights, checked and copied into the layout of the served checkpoint."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch

from enginefleet.api.errors import InvalidWeightsError
from enginefleet.weights.folder import CHUNK_BYTES
from enginefleet.weights.outline import ELEMENTS, OUTPUT_HEAD, Outline, TensorSpec

Weights = torch.nn.Module | Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]

_WRAPPERS = ("_orig_mod.", "_checkpoint_wrapped_module.", "_fsdp_wrapped_module.")
_EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight")


@dataclass(frozen=True)
class Snapshot:
    outline: Outline
    data: torch.Tensor
    """All tensors' bytes, in host memory."""
    digest: str

    def chunks(self) -> Iterator[memoryview]:
        return (chunk.numpy().data for chunk in self.data.split(CHUNK_BYTES))


def capture(weights: Weights, outline: Outline, gpu: int | None = None) -> Snapshot:
    """Copy the weights one tensor at a time. Afterwards the trainer is free to change its own."""
    data = torch.empty(outline.nbytes, dtype=torch.uint8)
    slots = {spec.name: _view(data[start:end], spec) for spec, start, end in outline.placed()}
    embedding = next((name for name in slots if name.endswith(_EMBEDDINGS)), None)
    tied = embedding is not None and (OUTPUT_HEAD not in slots or outline.config.get("tie_word_embeddings"))
    seen: set[str] = set()
    head: torch.Tensor | None = None
    if gpu is not None:
        torch.cuda.set_device(gpu)
        torch.cuda.synchronize()  # The optimizer may have run on another stream than this thread's.

    for given, tensor in _pairs(weights):
        name = _checkpoint_name(given, slots)
        if name in seen:
            raise InvalidWeightsError(f"tensor {name} is given twice")
        seen.add(name)
        if name == OUTPUT_HEAD and tied and embedding:
            head = _fill(torch.empty_like(slots[embedding]), name, tensor)
        elif name in slots:
            _fill(slots[name], name, tensor)
        else:
            raise InvalidWeightsError(f"tensor {given} is not in the served checkpoint")

    if missing := sorted(slots.keys() - seen - ({OUTPUT_HEAD} if tied else set())):
        others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise InvalidWeightsError(f"the weights lack tensor {missing[0]}{others}")
    if tied and embedding:
        if head is not None and not torch.equal(head, slots[embedding]):
            raise InvalidWeightsError(
                f"{OUTPUT_HEAD} differs from {embedding}, but the served model ties them"
            )
        if OUTPUT_HEAD in slots:
            slots[OUTPUT_HEAD].copy_(slots[embedding])
    return Snapshot(outline, data, outline.digest([data.numpy().data]))


def _view(raw: torch.Tensor, spec: TensorSpec) -> torch.Tensor:
    dtype: torch.dtype = getattr(torch, ELEMENTS[spec.dtype].torch_name)
    return raw.view(dtype).view(spec.shape)


def _pairs(weights: Weights) -> Iterable[tuple[str, torch.Tensor]]:
    if isinstance(weights, torch.nn.Module):
        return weights.state_dict().items()
    if isinstance(weights, str | bytes | torch.Tensor) or not isinstance(weights, Iterable):
        raise InvalidWeightsError(
            f"expected a module, a state dict or (name, tensor) pairs, not {type(weights)}"
        )
    return weights.items() if isinstance(weights, Mapping) else weights


def _checkpoint_name(name: str, known: Mapping[str, object]) -> str:
    """Undo what torch.compile, activation checkpointing and DistributedDataParallel do to names."""
    for wrapper in _WRAPPERS:
        name = name.replace(wrapper, "")
    return name if name in known else name.removeprefix("module.")


def _fill(slot: torch.Tensor, name: str, tensor: torch.Tensor) -> torch.Tensor:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta:
        raise InvalidWeightsError(f"{name} is not a whole tensor with data; gather sharded weights first")
    if tensor.shape != slot.shape:
        raise InvalidWeightsError(f"tensor {name} has shape {list(tensor.shape)}, not {list(slot.shape)}")
    castable = all(each.is_floating_point() and each.itemsize > 1 for each in (tensor, slot))
    if tensor.dtype != slot.dtype and not castable:
        raise InvalidWeightsError(
            f"tensor {name} is {tensor.dtype}, but the checkpoint stores it as {slot.dtype}"
        )
    slot.copy_(tensor.detach())
    # After the cast, which can overflow. The extremes hold any NaN or infinity, and need no temporary.
    if castable and slot.numel() and not all(extreme.isfinite() for extreme in torch.aminmax(slot)):
        raise InvalidWeightsError(f"tensor {name} holds NaN or infinity as {slot.dtype}")
    return slot
