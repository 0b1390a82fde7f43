"""Real AdamW steps of SmolLM2-135M, each at the rate that changes a given share of its bf16 weights."""

import itertools
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from tests.support.models import SMOL

SHARES = (0.002, 0.01, 0.04)
MAIN_SHARE = 0.01
_RATE, _TOKENS = 1e-5, 64


def model_folder():
    return Path(snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "*.safetensors"]))


class Trainer:
    def __init__(self, folder):
        logging.disable_progress_bar()
        torch.manual_seed(0)
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self._optimizer = torch.optim.AdamW(self.model.parameters(), lr=_RATE, fused=True)
        text = (Path(__file__).parents[1] / "LICENSE").read_text()
        self._batches = itertools.cycle(
            torch.tensor(AutoTokenizer.from_pretrained(folder).encode(text)).split(_TOKENS)[:-1]
        )
        # The masters start exactly on bf16 values, from where small steps change less than they do later.
        for _ in range(4):
            self._step()

    def served(self):
        return {name: each.detach().bfloat16() for name, each in self.model.named_parameters()}

    def step(self, share):
        """Returns the share that did change."""
        before = [each.detach().clone() for each in self.model.parameters()]
        self._step()
        with torch.no_grad():
            old, new = (
                torch.cat([each.view(-1)[::101] for each in side])
                for side in (before, self.model.parameters())
            )
            # A step is proportional to its learning rate, so scaling it gives the step at another rate.
            scale = 1.0
            for _ in range(8):
                scale *= share / (old.lerp(new, scale).bfloat16() != old.bfloat16()).float().mean().item()
            changed = 0
            for previous, parameter in zip(before, self.model.parameters(), strict=True):
                parameter.copy_(previous.lerp(parameter, scale))
                changed += (parameter.bfloat16() != previous.bfloat16()).count_nonzero().item()
        return changed / sum(each.numel() for each in before)

    def _step(self):
        batch = next(self._batches)[None]
        self.model(batch, labels=batch).loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
