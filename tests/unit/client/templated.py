"""A scripted gateway that encodes with a real tokenizer, and with the chat templates of real models."""

import importlib.util
import json
import re
from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Regex, Tokenizer, pre_tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from enginefleet.api import errors
from enginefleet.api.generation import (
    ENCODE_PATH,
    SCORE_PATH,
    Chat,
    EncodeReply,
    EncodeRequest,
    GenerateReply,
    Sample,
    ScoreReply,
    Span,
)
from tests.support.models import SMOL
from tests.unit.client.scripted import Gateway, failed, ok

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
_SPECIAL = r"<\|\w+\|>|<\uff5c\S+?\uff5c>|<\|\w+>|<\w+\|>|</?think>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]"
_EOS = (
    *("</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
    *("<|return|>", "<|call|>", "<|observation|>"),
)


@cache
def _tokenizer():
    tokenizer = Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json"))
    # As the tokenizers of Llama 3 and Qwen do, keep newlines together whatever follows.
    words = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s*\n+|\s+"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    found = {each for path in TEMPLATES.glob("*.jinja") for each in re.findall(_SPECIAL, path.read_text())}
    tokenizer.add_special_tokens(sorted({*found, *_EOS, "<s>"}))
    return tokenizer


def ids(text):
    return _tokenizer().encode(text, add_special_tokens=False).ids


def text_of(tokens):
    return _tokenizer().decode(tokens, skip_special_tokens=False)


def actions(sample):
    """The text of each run of ones."""
    runs = re.finditer("1+", "".join(map(str, sample.action_mask)))
    return [text_of(sample.reply[run.start() : run.end()]) for run in runs]


class Templated(Gateway):
    """`says` are the model's next replies, as text or ids. Each comes from a new version."""

    def __init__(self, template, *says, context_length=4096, eos=_EOS):
        super().__init__(then=self._answer)
        self.template = template if "{" in template else (TEMPLATES / f"{template}.jinja").read_text()
        self.says = list(says)
        self.eos = [ids(each)[0] for each in eos]
        self._context_length = context_length
        self._version = 0

    async def __call__(self, call):
        if not call.url.endswith((SCORE_PATH, ENCODE_PATH)):
            return await super().__call__(call)
        self.calls.append(call)
        if call.url.endswith(SCORE_PATH):
            logprobs = [-float(token) for token in json.loads(call.body)["tokens"][1:]]
            return ok(ScoreReply(version=7, serial=9, logprobs=logprobs))
        try:
            tokens = list(map(self.encode, EncodeRequest.model_validate_json(call.body).prompts))
        except TypeError as error:
            return failed(errors.InvalidRequestError(str(error)))
        return ok(EncodeReply(tokens=tokens, eos=self.eos, context_length=self._context_length))

    def encode(self, prompt):
        if not isinstance(prompt, Chat):
            return ids(prompt) if isinstance(prompt, str) else prompt
        (text,), _ = render_jinja_template(
            [prompt.messages],
            tools=prompt.tools,
            chat_template=self.template,
            add_generation_prompt=prompt.ending == "prompt",
            continue_final_message=prompt.ending == "continue",
            bos_token="<s>",
            eos_token="</s>",
            **prompt.template_options,
        )
        return ids(text)

    def _answer(self, request):
        prompt = self.encode(request.prompt)
        if len(prompt) > (request.max_prompt_tokens or len(prompt)):
            return ok(GenerateReply(prompt=prompt, samples=[]))
        if isinstance(said := self.says.pop(0), errors.FleetError):
            return said
        whole = self.encode(said)
        tokens = whole[: request.max_tokens or self._context_length - len(prompt)]
        self._version += 1
        sample = Sample(
            tokens=tokens,
            logprobs=[-float(token) for token in tokens],
            spans=[Span(version=self._version, serial=self._version, length=len(tokens))],
            text=text_of(tokens),
            finish_reason="stop" if tokens == whole else "length",
        )
        return ok(GenerateReply(prompt=prompt, samples=[sample]))
