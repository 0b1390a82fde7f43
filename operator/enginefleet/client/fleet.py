"""The asynchronous client."""

import asyncio
import operator
import time
from collections.abc import Coroutine, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypedDict, Unpack

from pydantic import ValidationError
from yarl import URL

from enginefleet.api.base import MAX_INT64, describe
from enginefleet.api.errors import InvalidRequestError, UnavailableError
from enginefleet.api.generation import (
    GENERATE_PATH,
    GenerateReply,
    GenerateRequest,
)
from enginefleet.api.publishing import FLEET_PATH, VERIFY_PATH, FleetInfo, Published, Verification
from enginefleet.api.scheduling import DEFAULT_TIMEOUT_SECONDS, TIMEOUT_HEADER
from enginefleet.client.announcing import Announcer
from enginefleet.client.experience import Experience, from_sample
from enginefleet.transport.calls import ConnectionLost, Peer, limit, new_session
from enginefleet.transport.waiting import together

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from enginefleet.client.publisher import Publisher
    from enginefleet.weights.naming import Convert, Weights

Prompt = str | Sequence[int]
Source = str | Path

_PROMPTS_AT_ONCE = 512
_RECONNECT_SECONDS = 30.0


class Sampling(TypedDict, total=False):
    n: int
    max_tokens: int
    temperature: float
    top_p: float
    top_k: int | None
    stop_token_ids: list[int]
    ignore_eos: bool
    adapter: str | None


class Publishing(TypedDict, total=False):
    rewind: bool
    convert: "Convert | None"
    process_group: "ProcessGroup | None"
    timeout: float | None


class AsyncFleet:
    """A fleet, by its gateway's URL and a token. Only the admin token may publish.

    `timeout` limits each call, in seconds. `master_address` is this host's address as the engines reach
    it; by default, the one that it has on its way to the fleet.
    """

    def __init__(
        self,
        url: str,
        *,
        token: str,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        master_address: str | None = None,
    ) -> None:
        if URL(url).scheme not in ("http", "https") or not URL(url).host:
            raise InvalidRequestError(
                f"the fleet's URL must start with http:// or https://, and {url!r} does not"
            )
        self.url = url.rstrip("/").removesuffix("/v1")
        self.token = token.strip()
        self._timeout = timeout
        self._master_address = master_address
        self._toward = self.url
        self._resources = AsyncExitStack()
        self._peer: Peer | None = None
        self._announcer: Announcer | None = None
        self._publisher: Publisher | None = None
        self._slots = asyncio.Semaphore(_PROMPTS_AT_ONCE)

    @classmethod
    async def from_cluster(
        cls,
        name: str,
        *,
        namespace: str | None = None,
        kubeconfig: str | Path | None = None,
        context: str | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        master_address: str | None = None,
    ) -> Self:
        """Find a fleet's gateway and admin token through kubeconfig, or a pod's service account."""
        from enginefleet.client.tunnel import locate

        async with AsyncExitStack() as resources:
            url, token, toward = await locate(resources, name, namespace, kubeconfig, context, timeout)
            fleet = cls(url, token=token, timeout=timeout, master_address=master_address)
            fleet._toward, fleet._resources = toward, resources.pop_all()
        return fleet

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close all connections, and stop supplying the last published version to new engines."""
        await self._resources.aclose()
        self._peer = self._announcer = self._publisher = None

    async def version(self) -> int | None:
        """The version that the fleet serves, or None before its first."""
        return (
            await self._gateway().call("GET", FLEET_PATH, FleetInfo, timeout=limit(self._timeout))
        ).version

    async def generate(
        self, prompts: Sequence[Prompt], *, timeout: float | None = None, **sampling: Unpack[Sampling]
    ) -> list[list[Experience]]:
        """`n` samples for each prompt, in the prompts' order. A prompt is text or token ids."""
        if isinstance(prompts, str):
            raise InvalidRequestError("prompts must be a list; write [prompt] for a single one")
        try:
            requests = [
                GenerateRequest.model_validate({"prompt": _plain(each), **sampling}) for each in prompts
            ]
        except ValidationError as error:
            raise InvalidRequestError(describe(error)) from None
        end = time.monotonic() + (timeout or self._timeout)
        return await together(*(self._generate(request, end) for request in requests))

    async def publish(
        self, weights: "Weights | Source", *, version: int, **options: Unpack[Publishing]
    ) -> Published:
        """Make these weights the fleet's version, and return once no request can get an older one.

        `weights` is a module, a state dict or (name, tensor) pairs. `convert` turns each name and tensor into
        the checkpoint's, where they differ. Versions must rise, unless `rewind` says that the trainer has
        resumed from an earlier step. With sharded weights or a `process_group`, every rank makes this call.

        `weights` may also be the source of a checkpoint, as in a ModelRollout, or its absolute path.
        """
        return await self._prepare_publish(weights, version, options)

    async def dry_run(self, weights: "Weights", *, convert: "Convert | None" = None) -> dict[str, str]:
        """Check names, shapes and types as `publish` would, and send nothing.

        Returns, for each tensor of the served checkpoint, the name of the trainer's that fills it.
        """
        from enginefleet.client.merging import unwrapped
        from enginefleet.client.ranks import placeholders

        return await self._publishing().dry_run(placeholders(unwrapped(weights)), convert, self._timeout)

    async def verify(self) -> list[str]:
        """Check all live weights of every engine, while they serve. Returns the pods checked.

        An engine that differs leaves rotation and restarts, and this raises WeightsDivergedError.
        """
        reply = await self._gateway().call("POST", VERIFY_PATH, Verification, timeout=limit(self._timeout))
        for pod, failure in reply.engines.items():
            if failure:
                raise failure.replace(message=f"{pod}: {failure.message}").to_error()
        return sorted(reply.engines)

    def _prepare_publish(
        self, weights: "Weights | Source", version: int, options: Publishing
    ) -> Coroutine[object, object, Published]:
        """On the caller's thread, whose GPU it notes."""
        if unknown := options.keys() - Publishing.__annotations__.keys():
            raise InvalidRequestError(f"publish has no option {min(unknown)}")
        if not hasattr(version, "__index__") or not 0 <= version <= MAX_INT64:
            raise InvalidRequestError(
                f"version must be a whole number from 0 to {MAX_INT64}, not {version!r}"
            )
        if isinstance(weights, str | Path):
            return self._publish_source(str(weights), operator.index(version), options)
        from enginefleet.client.publisher import current_gpu

        return self._publish(weights, operator.index(version), current_gpu(), options)

    async def _publish_source(self, source: str, version: int, options: Publishing) -> Published:
        if unusable := [name for name in ("convert", "process_group") if options.get(name)]:
            raise InvalidRequestError(f"{unusable[0]} does not apply to a source")
        announcer = self._announcing()
        async with announcer.turn(
            f"version {version} was not served", options.get("timeout") or self._timeout
        ):
            source = f"file://{source}" if source.startswith("/") else source
            return await announcer.announce(version, rewind=options.get("rewind", False), source=source)

    async def _publish(
        self, weights: "Weights", version: int, gpu: int | None, options: Publishing
    ) -> Published:
        from enginefleet.client import merging, ranks
        from enginefleet.weights import naming

        async def publish(pairs: naming.Pairs) -> Published:
            return await self._publishing().publish(
                pairs,
                version,
                rewind=options.get("rewind", False),
                convert=options.get("convert"),
                seconds=options.get("timeout") or self._timeout,
                gpu=gpu,
            )

        pairs, group = merging.unwrapped(weights), options.get("process_group")
        if group is None and not ranks.is_sharded(
            pairs.stored if isinstance(pairs, merging.Merged) else pairs
        ):
            return await publish(pairs)
        together = ranks.Ranks(pairs, group, gpu)
        outcome = (
            (await asyncio.gather(publish(together.whole), return_exceptions=True))[0]
            if together.leads
            else None
        )
        return await asyncio.to_thread(together.conclude, outcome)

    def _publishing(self) -> "Publisher":
        from enginefleet.client.publisher import Publisher

        if self._publisher is None:
            self._publisher = Publisher(self._announcing(), self._master_address, self._toward)
            self._resources.push_async_callback(self._publisher.close)
        return self._publisher

    def _announcing(self) -> Announcer:
        self._announcer = self._announcer or Announcer(self._gateway())
        return self._announcer

    def _gateway(self) -> Peer:
        if self._peer is None:
            session = new_session()
            self._resources.push_async_callback(session.close)
            self._peer = Peer(session, self.url, lambda: self.token)
        return self._peer

    async def _generate(self, request: GenerateRequest, end: float) -> list[Experience]:
        async with self._slots:
            lost_since = None
            while True:
                began = time.monotonic()
                left = max(end - began, 0.001)
                try:
                    # The gateway's deadline comes first, because its error can name the cause.
                    reply = await self._gateway().call(
                        "POST",
                        GENERATE_PATH,
                        GenerateReply,
                        request,
                        headers={TIMEOUT_HEADER: f"{left:.3f}"},
                        timeout=limit(left + 5),
                    )
                    return [from_sample(reply.prompt, sample) for sample in reply.samples]
                except ConnectionLost as error:
                    # Generating changes nothing, so it is safe to ask the gateway's replacement.
                    now = time.monotonic()
                    lost_since = now if lost_since is None or now - began > _RECONNECT_SECONDS else lost_since
                    if now >= min(end, lost_since + _RECONNECT_SECONDS):
                        raise UnavailableError(str(error)) from error
                await asyncio.sleep(0.25)


def _plain(prompt: Prompt) -> object:
    """Token ids may come as a tensor or an array."""
    return prompt.tolist() if hasattr(prompt, "tolist") else prompt
