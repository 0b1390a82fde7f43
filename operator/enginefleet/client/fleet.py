"""The asynchronous client."""

import asyncio
import os
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self, TypedDict, Unpack, cast, overload

import aiohttp

from enginefleet.api import errors, scheduling
from enginefleet.api.base import Json
from enginefleet.api.generation import Chat, EncodeReply
from enginefleet.api.publishing import FLEET_PATH, VERIFY_PATH, FleetInfo, Published, Verification
from enginefleet.client import addressing, scoring, templates, words
from enginefleet.client.batch import plan
from enginefleet.client.calling import Call, Caller, Counters, room_for_requests
from enginefleet.client.conversation import AsyncConversation, check_single
from enginefleet.client.experience import Experience
from enginefleet.client.fallback import Fallback
from enginefleet.client.generating import Generation
from enginefleet.client.options import (
    Calling,
    Generating,
    PerPrompt,
    Prompt,
    Scoring,
    Tokens,
    Words,
    check_names,
    plain,
    whole_number,
)
from enginefleet.client.outcome import Groups
from enginefleet.client.pacing import Clock, Retry
from enginefleet.client.pending import PendingPublish
from enginefleet.client.progress import progress
from enginefleet.client.publishing import Publishing, PublishOptions, Source, gpu_of_caller
from enginefleet.client.sending import HttpReply, HttpRequest, Transport, send
from enginefleet.client.succession import Succession
from enginefleet.transport.calls import Peer, limit, new_session
from enginefleet.transport.waiting import Requests, deadline

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from enginefleet.client.tunnel import Access
    from enginefleet.weights.naming import Convert, Weights

_IN_A_TUNNEL = 512
"""Requests at once. Each is a port-forward through the API server, and takes three sockets here."""
_MAX_ID = 100
"""A header has room for this and the number of a part."""


class Connecting(TypedDict, total=False):
    """Each field's meaning is in docs/client.md."""

    timeout: float
    defaults: Generating
    tag: str | None
    retry: Retry
    fallback: Fallback | None
    master_address: str | None
    transport: Transport
    clock: Clock


class AsyncFleet:
    """A fleet, by its gateway's URL and a token. Only the admin token may publish."""

    def __init__(self, url: str, *, token: str, **options: Unpack[Connecting]) -> None:
        check_names("a client", options, Connecting)
        self._defaults = options.get("defaults", {}).copy()
        check_names("defaults", self._defaults, Generating)
        self.url = addressing.base_url(url)
        self._token = token.strip()
        self._access: Access | None = None
        tag = options.get("tag", addressing.default_tag(os.environ))
        self.tag = None if tag is None else addressing.label("the tag", tag)
        self._options = options
        self._timeout = options.get("timeout", scheduling.DEFAULT_TIMEOUT_SECONDS)
        self._toward = self.url
        self._caller = Caller(
            self.url,
            lambda: self.token,
            self.tag,
            options.get("transport", self._send),
            options.get("retry", Retry()),
            options.get("clock", Clock()),
        )
        self.counters: Counters = self._caller.counters
        self._calls: dict[str, Requests] = {}
        self._succession = Succession()
        self._resources = AsyncExitStack()
        self._open_session: aiohttp.ClientSession | None = None
        self._open_publishing: Publishing | None = None

    @classmethod
    async def from_cluster(
        cls,
        name: str,
        *,
        namespace: str | None = None,
        kubeconfig: str | Path | None = None,
        context: str | None = None,
        **options: Unpack[Connecting],
    ) -> Self:
        """Find a fleet's gateway and admin token through kubeconfig, or a pod's service account."""
        from enginefleet.client.tunnel import is_tunnel, locate

        timeout = options.get("timeout", scheduling.DEFAULT_TIMEOUT_SECONDS)
        async with AsyncExitStack() as resources:
            access, toward = await locate(resources, name, namespace, kubeconfig, context, timeout)
            fleet = cls(access.url, token=access.token, **options)
            fleet._access, fleet._toward, fleet._resources = access, toward, resources.pop_all()
        if is_tunnel(access.url):
            fleet._caller.slots = asyncio.Semaphore(min(room_for_requests() // 3, _IN_A_TUNNEL))
        return fleet

    @property
    def token(self) -> str:
        """After `from_cluster`, it follows rotations."""
        return self._access.token if self._access else self._token

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error: object, *_: object) -> None:
        await self.close(wait=error is None)

    async def close(self, *, wait: bool = True) -> None:
        """Close all connections, and stop supplying the last published version to new engines.

        With `wait`, a publish in the background completes first, and its error is raised.
        """
        try:
            if wait:
                await self._succession.finish()
        finally:
            await self._succession.abandon()
            for requests in self._calls.values():
                requests.interrupt(errors.InvalidRequestError("this Fleet was closed during the call"))
            await self._caller.gate.close()
            await self._resources.aclose()
            self._open_session = self._open_publishing = None

    async def version(self) -> int | None:
        """The version that the fleet serves, or None before its first."""
        return (await self._caller.read(FLEET_PATH, FleetInfo, self._timeout)).version

    async def pending(self) -> scheduling.Pending:
        """The requests that run and wait in the gateway, in all and by tag."""
        return await self._caller.read(scheduling.PENDING_PATH, scheduling.Pending, self._timeout)

    async def abort(self, *request_ids: str) -> None:
        """End this client's calls, or anybody's requests, that have these ids. Unknown ones are ignored."""
        for name in self._calls.keys() & request_ids:
            self._calls[name].interrupt(errors.GenerationAbortedError(f"request {name} was aborted"))
        if others := [name for name in request_ids if name not in self._calls]:
            await self._caller.abort(others, self._timeout)

    async def generate(self, prompts: Sequence[Prompt], **options: Unpack[Generating]) -> Groups:
        """`n` samples for each prompt, in the prompts' order. A prompt is text, token ids or a `Chat`."""
        return await self._generate(prompts, self._defaults | options)

    async def chat(
        self,
        conversations: Sequence[Sequence[Json]] | Sequence[Json],
        *,
        tools: Sequence[Json] | None = None,
        template_options: Json | None = None,
        **options: Unpack[Generating],
    ) -> Groups:
        """As `generate`, for lists of messages. One such list counts as a batch of one."""
        single = any(isinstance(each, Mapping) for each in conversations)
        batch = cast(Sequence[Sequence[Json]], [conversations] if single else conversations)
        return await self.generate(
            [templates.chat(each, tools, template_options) for each in batch], **options
        )

    def conversation(
        self,
        messages: Sequence[Json],
        *,
        tools: Sequence[Json] | None = None,
        template_options: Json | None = None,
        **options: Unpack[Generating],
    ) -> AsyncConversation:
        """For an agent's turns, which end as one `Experience`. The options hold for every turn."""
        check_names("conversation", options, Generating)
        check_single(options)
        opening = templates.chat(messages, tools, template_options)
        return AsyncConversation(self._generate, self._encode, opening, self._defaults | options)

    @overload
    async def logprobs(self, tokens: Sequence[Tokens], **options: Unpack[Scoring]) -> list[list[float]]: ...
    @overload
    async def logprobs(self, tokens: Tokens, **options: Unpack[Scoring]) -> list[float]: ...
    async def logprobs(
        self, tokens: Tokens | Sequence[Tokens], **options: Unpack[Scoring]
    ) -> list[float] | list[list[float]]:
        """Of one sequence of ids, or of each of several. Entry j scores token j + 1."""
        given = list(map(plain, cast(Sequence[object], plain(tokens))))
        several = all(isinstance(each, Sequence) for each in given)
        options = self._scoring("logprobs", options)
        async with self._call(options) as call:
            sequences = cast(list[Tokens], given if several else [given])
            replies = await scoring.score(self._caller, call, sequences, options)
        return [reply.logprobs for reply in replies] if several else replies[0].logprobs

    async def to_experience(
        self,
        messages: Sequence[Json],
        *,
        tools: Sequence[Json] | None = None,
        template_options: Json | None = None,
        turns: templates.Turns = "all",
        max_prompt_tokens: int | None = None,
        **options: Unpack[Scoring],
    ) -> Experience:
        """A finished conversation, scored by the fleet, with a mask of 1 on the assistant's tokens."""
        chat = templates.chat(messages, tools, template_options)
        cap = self._defaults.get("max_prompt_tokens") if max_prompt_tokens is None else max_prompt_tokens
        cap = None if cap is None else whole_number("max_prompt_tokens", cap, 1)
        options = self._scoring("to_experience", options)
        async with self._call(options) as call:
            made = await scoring.to_experience(self._caller, call, chat, turns, cap, options)
        if made.finish_reason == "overlong" and self._defaults.get("overlong") == "refuse":
            raise errors.InvalidRequestError(f"the prompt has more than {made.prompt_length} tokens")
        return made

    async def encode(self, prompts: Sequence[str | Chat], *, special_tokens: bool = True) -> list[list[int]]:
        """By the served tokenizer. `special_tokens` are those that it adds to text."""
        if isinstance(prompts, str):
            raise errors.InvalidRequestError("prompts must be a list; write [prompt] for a single one")
        return (await self._encode(prompts, {}, special_tokens)).tokens if prompts else []

    async def word_array(self, lists: PerPrompt[Words]) -> "NDArray[np.int32]":
        """Word lists as NeMo's array of [batch, 2, width], which `word_lists` reads."""
        return await words.word_array(lists, lambda texts: self.encode(texts, special_tokens=False))

    @overload
    async def publish(
        self,
        weights: "Weights | Source",
        *,
        version: int,
        wait: Literal[True] = True,
        **options: Unpack[PublishOptions],
    ) -> Published: ...
    @overload
    async def publish(
        self,
        weights: "Weights | Source",
        *,
        version: int,
        wait: Literal[False],
        **options: Unpack[PublishOptions],
    ) -> PendingPublish: ...
    async def publish(
        self,
        weights: "Weights | Source",
        *,
        version: int,
        wait: bool = True,
        **options: Unpack[PublishOptions],
    ) -> Published | PendingPublish:
        """Make these weights the fleet's version, and return once no request can get an older one.

        `weights` is a module, a state dict or (name, tensor) pairs. `convert` turns each name and tensor into
        the checkpoint's, where they differ. Versions must rise, unless `rewind` says that the trainer has
        resumed from an earlier step. With sharded weights or a `process_group`, every rank makes this call.

        `weights` may also be the source of a checkpoint, as in a ModelRollout, or its absolute path.

        Without `wait`, this returns as soon as the weights may change again.
        """
        return await self._publish(weights, version, gpu_of_caller(weights), wait, options)

    async def dry_run(self, weights: "Weights", *, convert: "Convert | None" = None) -> dict[str, str]:
        """Check names, shapes and types as `publish` would, and send nothing.

        Returns, for each tensor of the served checkpoint, the name of the trainer's that fills it.
        """
        return await self._publishing().dry_run(weights, convert)

    async def verify(self) -> list[str]:
        """Check all live weights of every engine, while they serve. Returns the pods checked.

        An engine that differs leaves rotation and restarts, and this raises WeightsDivergedError.
        """
        reply = await self._gateway().call("POST", VERIFY_PATH, Verification, timeout=limit(self._timeout))
        for pod, failure in reply.engines.items():
            if failure:
                raise failure.replace(message=f"{pod}: {failure.message}").to_error()
        return sorted(reply.engines)

    async def _generate(self, prompts: Sequence[Prompt], options: Generating) -> Groups:
        check_names("generate", options, Generating)
        batch, generation, ended_by = plan(prompts, options), None, None
        with progress(
            options.get("progress", False), sum(len(want.samples) for want in batch.wants)
        ) as report:
            try:
                async with self._call(options) as call:
                    generation = Generation(self._caller, call, batch, options, report)
                    await generation.run(self._options.get("fallback"))
            except errors.FleetError as error:
                if generation is None:
                    raise
                ended_by = error
        assert generation
        return generation.finish(ended_by)

    async def _encode(
        self, prompts: Sequence[str | Chat], options: Calling, special: bool = False
    ) -> EncodeReply:
        async with self._call(
            {"timeout": options.get("timeout"), "request_id": options.get("request_id")}
        ) as call:
            return await scoring.encode(self._caller, call, prompts, special_tokens=special)

    async def _publish(
        self, weights: "Weights | Source", version: int, gpu: int | None, wait: bool, options: PublishOptions
    ) -> Published | PendingPublish:
        return await self._publishing().publish(weights, version, gpu, wait, options)

    def _scoring(self, call: str, options: Scoring) -> Scoring:
        """The default temperature is for sampling, and logprobs are from before it."""
        check_names(call, options, Scoring)
        names = Scoring.__annotations__.keys() - {"temperature"}
        return (
            cast(Scoring, {name: value for name, value in self._defaults.items() if name in names}) | options
        )

    @asynccontextmanager
    async def _call(self, options: Calling) -> AsyncIterator[Call]:
        name = addressing.label("request_id", options.get("request_id") or secrets.token_hex(12), _MAX_ID)
        seconds = self._timeout if (given := options.get("timeout")) is None else given
        if not seconds > 0:
            raise errors.InvalidRequestError(f"timeout must be above 0, not {seconds!r}")
        if name in self._calls:
            raise errors.DuplicateRequestError(f"a call with request_id {name} is running")
        call = Call(name, self._caller.clock.now(), seconds)
        self._calls[name] = requests = Requests()
        try:
            async with requests.track():
                call.headers = await self._demands(options, seconds)
                yield call
        finally:
            del self._calls[name]

    async def _demands(self, options: Calling, seconds: float) -> dict[str, str]:
        exact, least, staleness = (
            None if (value := options.get(name)) is None else whole_number(name, value, 0)
            for name in ("version", "min_version", "max_staleness")
        )
        if exact is least is staleness is None:
            return {}
        message = f"the publish that the call depends on did not complete within {seconds:g} s"
        async with deadline(seconds, lambda: errors.DeadlineExceededError(message)):
            least = await self._succession.least_version(staleness, max(least or 0, exact or 0))
        if exact is None:
            return {scheduling.MIN_VERSION_HEADER: str(least)} if least else {}
        if exact < least:
            raise errors.InvalidRequestError(
                f"version is {exact}, but the other options demand {least} or later"
            )
        return {scheduling.VERSION_HEADER: str(exact)}

    async def _send(self, request: HttpRequest) -> HttpReply:
        return await send(self._session(), request)

    def _publishing(self) -> Publishing:
        if self._open_publishing is None:
            address = self._options.get("master_address")
            self._open_publishing = Publishing(
                self._gateway(), self._succession, address, self._toward, self._timeout
            )
            self._resources.push_async_callback(self._open_publishing.close)
        return self._open_publishing

    def _gateway(self) -> Peer:
        return Peer(self._session(), self.url, lambda: self.token)

    def _session(self) -> aiohttp.ClientSession:
        if self._open_session is None:
            self._open_session = new_session(self._access.trust if self._access else None)
            self._resources.push_async_callback(self._open_session.close)
        return self._open_session
