"""Samples as the tensors that a forward pass takes."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from enginefleet.api.errors import InvalidRequestError
from enginefleet.client.experience import NO_VERSION, Experience

if TYPE_CHECKING:
    from torch import Tensor


class Padded(NamedTuple):
    """One row a sample. Prompts are padded on the left and replies on the right, so all replies line up."""

    tokens: "Tensor"
    attention_mask: "Tensor"
    prompt_length: int
    """The column where the replies begin. The tensors below, but for the last, have only those columns."""
    action_mask: "Tensor"
    logprobs: "Tensor"
    """0 in the padding, and NaN for a sample that has none."""
    versions: "Tensor"
    routed_experts: "Tensor | None"
    """For all columns but the last. -1 where there are none."""


def pad(samples: Iterable[Experience | Sequence[Experience]], pad_id: int) -> Padded:
    """Takes samples, or groups of them."""
    import numpy as np
    import torch

    rows = [row for each in samples for row in ([each] if isinstance(each, Experience) else each)]
    if not rows:
        raise InvalidRequestError("there are no samples to pad")
    left, right = max(row.prompt_length for row in rows), max(len(row.action_mask) for row in rows)
    whole, replies = (len(rows), left + right), (len(rows), right)
    tokens, attention = np.full(whole, pad_id, np.int64), np.zeros(whole, np.int64)
    actions, logprobs = np.zeros(replies, np.int64), np.zeros(replies, np.float32)
    versions = np.full(replies, NO_VERSION, np.int64)
    routed = next((row.routed_experts for row in rows if row.routed_experts is not None), None)
    experts = (
        None if routed is None else np.full((len(rows), left + right - 1, *routed.shape[1:]), -1, np.int32)
    )
    for number, row in enumerate(rows):
        start, length = left - row.prompt_length, len(row.action_mask)
        tokens[number, start : left + length] = row.tokens
        attention[number, start : left + length] = 1
        actions[number, :length] = row.action_mask
        logprobs[number, :length] = np.nan if row.logprobs is None else row.logprobs
        versions[number, :length] = row.versions
        if experts is not None and row.routed_experts is not None:
            experts[number, start : left + length - 1] = row.routed_experts
    return Padded(
        tokens=torch.from_numpy(tokens),
        attention_mask=torch.from_numpy(attention),
        prompt_length=left,
        action_mask=torch.from_numpy(actions),
        logprobs=torch.from_numpy(logprobs),
        versions=torch.from_numpy(versions),
        routed_experts=None if experts is None else torch.from_numpy(experts),
    )
