"""A conversation of many turns that stays one sequence of tokens."""

import json
from collections.abc import Awaitable, Callable, Sequence
from copy import deepcopy
from typing import Unpack, cast

from enginefleet.api.base import Json
from enginefleet.api.errors import BadReplyError, InvalidRequestError
from enginefleet.api.generation import Chat, EncodeReply, GenerateRequest
from enginefleet.client import templates
from enginefleet.client.experience import Experience, joined
from enginefleet.client.images import data_urls
from enginefleet.client.options import Generating, PerPrompt, Prompt, Tokens, plain
from enginefleet.client.outcome import Groups

Generate = Callable[[Sequence[Prompt], Generating], Awaitable[Groups]]
Encode = Callable[[Sequence[str | Chat], Generating], Awaitable[EncodeReply]]

_SEED_STRIDE = (1 << 32) + 1
"""Between turns, which would otherwise draw the same random numbers."""


class AsyncConversation:
    """Sampled tokens stay as they are, and only new messages are rendered. It takes one turn at a time."""

    def __init__(self, generate: Generate, encode: Encode, opening: Chat, options: Generating) -> None:
        self._generate = generate
        self._encode = encode
        self._opening = deepcopy(opening)
        self._options = options.copy()
        self._images = data_urls(self._options.pop("images", ()))
        self._so_far: Experience | None = None
        self._sent: list[int] = []
        """The same tokens as an engine takes them: with one placeholder for each image, which it expands."""
        self._add_bos = options.get("add_bos")
        self._turns = 0
        self._text: list[str | list[int]] = []
        self._messages: list[Json] = []
        self._busy = False

    def add(self, *messages: Json) -> None:
        """Tool results or a user's messages, for the next turn. They close the assistant's last one."""
        self._check_idle()
        self._messages += deepcopy(messages)

    def extend(self, text: str | Tokens) -> None:
        """Text or ids inside the assistant's open turn, such as a tool's output after a stop word."""
        self._check_idle()
        if self._so_far is None or self._messages:
            raise InvalidRequestError(
                "only a turn that has been generated, and is not closed, can be extended"
            )
        if given := plain(text):
            self._text.append(given if isinstance(given, str) else list(cast(Sequence[int], given)))

    def experience(self) -> Experience:
        """All turns as one sample, up to the last sampled token. Its mask is 1 on sampled tokens only."""
        if self._so_far is None:
            raise InvalidRequestError("the conversation has no turn yet")
        return self._so_far

    async def generate(self, **options: Unpack[Generating]) -> Experience:
        """The next turn or, if no message was added, more of the last. If it fails, nothing has changed."""
        self._check_idle()
        check_single(options)
        self._busy = True
        try:
            return await self._take_turn(self._options | options)
        finally:
            self._busy = False

    async def _take_turn(self, options: Generating) -> Experience:
        if isinstance(options.get("seed"), PerPrompt):
            raise InvalidRequestError("a conversation has one prompt, and takes one seed")
        if isinstance(seed := plain(options.get("seed")), int):
            options["seed"] = seed + self._turns * _SEED_STRIDE
        images = self._images + data_urls(options.get("images", ()))
        options |= {"n": 1, "partial": False, "images": images}
        earlier, opening = self._so_far, self._opening
        if earlier is None:
            prompt: Prompt = templates.chat(
                [*opening.messages, *self._messages], opening.tools, opening.template_options
            )
            self._add_bos = options.get("add_bos")
            if images:
                (prompt,) = (await self._encode([cast(Chat, prompt)], options)).tokens
        elif earlier.finish_reason == "overlong":
            return earlier
        else:
            prompt, room = await self._prompt_after(earlier, options)
            most = options.get("max_tokens", GenerateRequest.model_fields["max_tokens"].default)
            # A reply that fills the context ends by length, and a prompt that does is overlong.
            options |= {
                "add_bos": self._add_bos if images else None,
                "max_tokens": None if isinstance(most, int) and most > room else most,
            }
            if room < 1:
                options["max_prompt_tokens"] = len(prompt) + room - 1
        ((turn,),) = await self._generate([prompt], options)
        if earlier is None or turn.finish_reason != "overlong":
            # Only the engine knows what it makes of an image's placeholder.
            if earlier and not (
                turn.prompt[: len(earlier.tokens)] == earlier.tokens if images else turn.prompt == prompt
            ):
                raise BadReplyError("the turn does not go on from the conversation's tokens")
            self._so_far = joined(earlier, turn) if earlier else turn
            self._sent = [*cast(list[int], prompt), *turn.reply] if images else turn.tokens
            self._images = images
            self._turns += 1
            self._text, self._messages = [], []
        return turn

    async def _prompt_after(self, earlier: Experience, options: Generating) -> tuple[list[int], int]:
        """And the room that it leaves."""
        try:
            reply = await self._encode_additions(dict, options)
        except InvalidRequestError:  # Some templates take a call's arguments only as text.
            reply = await self._encode_additions(json.dumps, options)
        encoded, prompt = iter(reply.tokens), list(self._sent)
        if earlier.finish_reason == "stop" and prompt[-1] in reply.eos and (self._text or not self._messages):
            self._text = []
            raise InvalidRequestError("the assistant has ended its turn; add a message first")
        for each in self._text:
            prompt += next(encoded) if isinstance(each, str) else each
        if self._messages:
            prompt += templates.bridge(list(encoded), self._messages, reply.eos, prompt[-1])
        return prompt, reply.context_length - len(earlier.tokens) - (len(prompt) - len(self._sent))

    async def _encode_additions(self, form: Callable[[Json], object], options: Generating) -> EncodeReply:
        texts = [each for each in self._text if isinstance(each, str)]
        chats = templates.bridge_renderings(self._opening, self._messages, form) if self._messages else []
        # With nothing to encode, this still tells the ids that end a turn.
        return await self._encode([*texts, *chats] or ["?"], options)

    def _check_idle(self) -> None:
        if self._busy:
            raise InvalidRequestError("the conversation is taking a turn; use one for each rollout")


def check_single(options: Generating) -> None:
    if options.get("n", 1) != 1 or options.get("partial"):
        raise InvalidRequestError("a conversation is one sample, and takes neither n nor partial")
