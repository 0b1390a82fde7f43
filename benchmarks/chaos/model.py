"""The weights of each training step, and the logprobs that they must give.

The model has one layer, and steps leave alone all that its keys and values come from, but for one token's
embedding. That marker opens each prompt and is never sampled. So a token depends on its whole context, on the
step that made it, and on the step that computed the marker's KV, and not on where updates and moves fell.
"""

from functools import lru_cache

import torch

from tests.support.models import nudged

VOCABULARY, MARKER, FIRST_WORD = 512, 3, 4
ARCHITECTURE = {"vocab_size": VOCABULARY, "num_hidden_layers": 1}
_FIRST_CHARACTER = 0x4E00
_SHARED = ("embed_tokens", "input_layernorm", "k_proj", "v_proj")
_STEPS_ALIKE = 10
"""Within so many steps 4% of the elements differ, which engines swap. Then all do, and engines reload."""


def text_of(tokens):
    return "".join(chr(_FIRST_CHARACTER + token) for token in tokens)


def tokens_of(text):
    return [ord(character) - _FIRST_CHARACTER for character in text]


class Steps:
    def __init__(self, models):
        self._models = models
        self.model = lru_cache(64)(self._model)

    def save_first(self, folder):
        """With a character for each token, so that an OpenAI reply tells its ids."""
        from tokenizers import Tokenizer, decoders, models
        from transformers import PreTrainedTokenizerFast

        characters = text_of(range(VOCABULARY))
        tokenizer = Tokenizer(models.BPE({each: token for token, each in enumerate(characters)}, []))
        tokenizer.decoder = decoders.Fuse()
        template = "{% for message in messages %}{{ message.content }}{% endfor %}"
        PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, eos_token=characters[2], chat_template=template
        ).save_pretrained(folder)
        self.model(0).save_pretrained(folder)

    @torch.no_grad()
    def logprobs(self, prompt, reply, step, cached):
        """A row for each token of the reply under `step`, with the marker's KV from the step `cached`."""
        inputs = self.model(cached).model.embed_tokens(torch.tensor([prompt + reply[:-1]]))
        return self.model(step)(inputs_embeds=inputs, logits_to_keep=len(reply)).logits[0].log_softmax(-1)

    @torch.no_grad()
    def _model(self, step):
        first, base = (self._models.model(seed, **ARCHITECTURE) for seed in (0, step // _STEPS_ALIKE))
        torch.manual_seed(step)
        model = nudged(base, 0.02)
        shared = {name: each for name, each in first.state_dict().items() if name.split(".")[-2] in _SHARED}
        model.load_state_dict(shared, strict=False)
        model.model.layers[0].self_attn.k_proj.weight.mul_(0.1)  # So that attention passes over no token.
        model.model.embed_tokens.weight[MARKER].normal_(std=0.2)
        model.lm_head.weight[:FIRST_WORD] = 0  # Which is never among the best twenty.
        return model
