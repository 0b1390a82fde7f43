"""Tiny random models, and what transformers says that they must produce."""

import copy
import json
import shutil
from functools import cache
from itertools import pairwise

import pytest
import torch

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Longer than a block of either engine's prefix cache, so that asking twice does hit the cache.
PROMPT = list(range(100, 400))
# Engines agree with transformers to about 1e-4 in float32. The wrong weights are off by 1 or more.
TOLERANCE = 2e-3
MOE = {
    "architecture": "Qwen3Moe",
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "head_dim": 64,
}


class Models:
    def __init__(self, folder):
        self._folder = folder
        self.model = cache(self._model)

    def _model(self, seed, architecture="Llama", **changes):
        import transformers

        torch.manual_seed(seed)
        settings = {
            "vocab_size": 49152,
            "hidden_size": 128,
            "intermediate_size": 256,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "max_position_embeddings": 4096,
            "initializer_range": 0.2,
            "tie_word_embeddings": False,
            "bos_token_id": 1,
            "eos_token_id": 2,
        }
        config = getattr(transformers, f"{architecture}Config")(**settings | changes)
        return getattr(transformers, f"{architecture}ForCausalLM")(config).eval()

    def save(self, seed, shard_size="1GB", **changes):
        """A new folder with that model, for the caller to spoil if it likes."""
        from transformers import AutoTokenizer

        tokenizer = self._folder / "tokenizer"
        if not tokenizer.exists():
            AutoTokenizer.from_pretrained(SMOL).save_pretrained(tokenizer)
        folder = shutil.copytree(tokenizer, self._folder / f"model {len(list(self._folder.iterdir()))}")
        self.model(seed, **changes).save_pretrained(folder, max_shard_size=shard_size)
        return folder

    def source(self, seed, **options):
        return f"file://{self.save(seed, **options)}"


@torch.no_grad()
def nudged(model, share=0.01):
    """A copy in which about that share of the elements differs, by enough to show in the logprobs."""
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        flat = parameter.view(-1)
        chosen = torch.randint(len(flat), [max(1, int(share * len(flat)))])
        flat[chosen] = torch.randn(len(chosen)) * 0.2
    return model


@cache
@torch.no_grad()
def reciting(models, tokenizer, *scripts, **changes):
    """A model that follows each cue with its text and its end. It looks at the last token alone."""
    model = copy.deepcopy(models.model(0, **changes))
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    for cue, text in scripts:
        chain = [*tokenizer.encode(cue), *tokenizer.encode(text), tokenizer.eos_token_id]
        assert len(set(chain)) == len(chain), tokenizer.convert_ids_to_tokens(chain)
        for token, following in pairwise(chain):
            model.lm_head.weight[following] += 2 * model.model.embed_tokens.weight[token]
    return model


@torch.no_grad()
def logprobs_of(model, tokens):
    return model(torch.tensor([tokens])).logits[0].log_softmax(-1)


def with_lora(model, **settings):
    """A copy with a random adapter, which shows in the logprobs."""
    import peft

    modules = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    config = peft.LoraConfig(
        **{"task_type": "CAUSAL_LM", "init_lora_weights": False, "target_modules": modules} | settings
    )
    return peft.get_peft_model(copy.deepcopy(model), config).eval()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@torch.no_grad()
def assert_made_by(sample, models_by_version, *, greedy=True):
    """Replay a sample in transformers, each token under the version reported for it.

    The KV cache is kept across an update, and computed anew where another engine took over.
    """
    from transformers import DynamicCache

    past, done = DynamicCache(), 0
    versions, start = sample.versions, sample.prompt_length
    changes = (i for i in range(1, len(versions)) if versions[i] != versions[i - 1])
    ends = sorted({*changes, *sample.resumed_at, len(versions)})
    for first, end in zip([0, *ends], ends, strict=False):
        if first in sample.resumed_at:
            past, done = DynamicCache(), 0
        inputs = torch.tensor([sample.tokens[done : start + end - 1]])
        model, done = models_by_version[versions[first]], start + end - 1
        logits = model(inputs, cache=past, logits_to_keep=end - first).logits[0].log_softmax(-1)
        chosen = logits[range(end - first), sample.tokens[start + first : start + end]]
        assert sample.logprobs[first:end] == pytest.approx(chosen.tolist(), abs=TOLERANCE)
        if greedy:
            assert chosen.tolist() == pytest.approx(logits.max(-1).values.tolist(), abs=TOLERANCE)
