"""Hooks that make SGLang sample, and report logprobs, as vLLM does."""

import math
from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class RawLogprobs:
    """SGLang's "original" logprobs are those after penalties, biases and masks."""

    logits: "Tensor | None" = None

    def keep(self, _pipeline: Any, output: Any, batch: Any, **_: Any) -> None:
        is_edited = batch.return_logprob and batch.sampling_info.facts.edits_logits
        self.logits = output.next_token_logits.clone() if is_edited else None

    def use(self, original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        logits, self.logits = self.logits, None
        return original(*arguments, **options | ({} if logits is None else {"logprob_logits": logits}))


class Rules:
    """The only custom logit processor, whatever a request names. SGLang would unpickle that name."""

    supports_uncommitted_output_ids = True

    def __call__(self, logits: "Tensor", requests: list[dict[str, Any]]) -> "Tensor":
        from sglang.srt.sampling.custom_logit_processor import output_ids_with_uncommitted

        for row, own in zip(logits, requests, strict=True):
            if own.keys() & {"bad", "penalties"}:
                output = output_ids_with_uncommitted(own["__req__"], own)
                if "penalties" in own:
                    _penalise(row, own["__req__"].origin_input_ids, output, *own["penalties"])
                _ban(row, output, own.get("bad", ()))
            if allowed := own.get("allowed"):
                kept = row[allowed]
                row.fill_(-math.inf)[allowed] = kept
        if any("narrow" in own for own in requests):
            _narrow(logits, [own.get("narrow", (math.inf, 0)) for own in requests])
        return logits


def _penalise(
    row: "Tensor", prompt: Any, output: Any, repetition: float, frequency: float, presence: float
) -> None:
    """SGLang's own repetition penalty leaves the prompt out, and comes after the other two."""
    import torch

    seen = torch.frombuffer(array("q", prompt) + output, dtype=torch.int64).to(row.device)
    values = row[seen]
    row[seen] = torch.where(values < 0, values * repetition, values / repetition)
    if frequency or presence:
        counts = torch.bincount(seen[len(prompt) :], minlength=len(row))
        row -= frequency * counts + presence * (counts > 0)


def _ban(row: "Tensor", output: Any, runs: list[int]) -> None:
    """Each run ends with -1, as SGLang takes no nested lists."""
    banned, start = [], 0
    while start < len(runs):
        end = runs.index(-1, start)
        *lead, last = runs[start:end]
        if not lead or list(output[-len(lead) :]) == lead:
            banned.append(last)
        start = end + 1
    if banned:
        row[banned] = -math.inf


def _narrow(logits: "Tensor", limits: list[tuple[float, int]]) -> None:
    """Apply min-p, as a distance from the best logit, and top-k, so that top-p counts only the rest."""
    import torch

    distances, counts = zip(*limits, strict=True)
    best, places = logits.topk(max(1, *counts)).values, torch.tensor(counts, device=logits.device)[:, None]
    last = best.gather(1, (places - 1).clamp(min=0)).masked_fill(places == 0, -math.inf)
    floor = last.maximum(best[:, :1] - logits.new_tensor(distances)[:, None])
    logits.masked_fill_(logits < floor, -math.inf)
