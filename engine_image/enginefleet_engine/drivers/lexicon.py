"""The checkpoint's tokenizer and chat template, as the transformers of the engine's image reads them.

The engines' own routes rewrite tools and last messages, each in its own way, and cost a round trip.
"""

import asyncio
import inspect
import json
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import xxhash

from enginefleet.api.base import Json
from enginefleet.api.errors import InvalidRequestError, UnsupportedError
from enginefleet.api.generation import Chat
from enginefleet.weights.outline import Outline

_CONTEXT_TOKENS = 8
_THREADS = ThreadPoolExecutor(2, "lexicon")  # The default ones may all be busy with weights.


def aside[T](work: Callable[[], T]) -> asyncio.Future[T]:
    return asyncio.get_running_loop().run_in_executor(_THREADS, work)


def generation_config(outline: Outline) -> Json:
    return dict(json.loads(outline.files.get("generation_config.json", b"{}")))


class Lexicon:
    def __init__(self, outline: Outline) -> None:
        from transformers import AutoTokenizer

        with tempfile.TemporaryDirectory() as folder:
            for name, content in outline.files.items():
                (Path(folder) / name).write_bytes(content)
            try:
                self._tokenizer = tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            except Exception as error:  # transformers and tokenizers raise all kinds.
                raise UnsupportedError(f"transformers cannot read the model's tokenizer: {error}") from error
        self.encode("a")  # This undoes any saved truncation, which two threads could not do at once.
        self.bos: int | None = tokenizer.bos_token_id
        configs = outline.config, outline.config.get("text_config") or {}, generation_config(outline)
        named = (tokenizer.eos_token_id, *(each.get("eos_token_id") for each in configs))
        ends = {token for ids in named for token in (ids if isinstance(ids, list) else [ids])}
        self.eos = sorted(each for each in ends if isinstance(each, int) and 0 <= each < outline.vocabulary)
        self.special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        self.has_template = bool(getattr(tokenizer, "chat_template", None))
        self.fingerprint = xxhash.xxh3_64_intdigest(
            msgspec.msgpack.encode(tokenizer.get_vocab(), order="sorted")
        )
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, "self"} - {
            "documents"
        }

    def encode(self, text: str, *, special_tokens: bool = False) -> list[int]:
        tokens: list[int] = self._tokenizer.encode(text, add_special_tokens=special_tokens, verbose=False)
        return tokens[1:] if special_tokens and tokens[:2] == [self.bos] * 2 else tokens

    def render(self, chat: Chat) -> list[int]:
        if clashes := self._reserved & chat.template_options.keys():
            raise InvalidRequestError(f"template_options: {min(clashes)} is not a variable of the template")
        try:
            text = self._tokenizer.apply_chat_template(
                chat.messages,
                tools=chat.tools,
                add_generation_prompt=chat.ending == "prompt",
                continue_final_message=chat.ending == "continue",
                tokenize=False,
                **chat.template_options,
            )
        except Exception as error:  # A template raises whatever it likes.
            raise InvalidRequestError(f"the chat template refuses these messages: {error}") from error
        return self.encode(text)

    def decode(self, tokens: Sequence[int], before: Sequence[int] = ()) -> str:
        """Without special tokens. What stands before them decides whether a leading space is kept."""
        lead = list(before[-_CONTEXT_TOKENS:])
        known, text = self._text(lead), self._text([*lead, *tokens])
        return text[len(known) :] if text.startswith(known) else self._text(tokens)

    def spell(self, token: int) -> str:
        return str(self._tokenizer.decode([token]))

    def _text(self, tokens: Sequence[int]) -> str:
        return str(
            self._tokenizer.decode(list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )
