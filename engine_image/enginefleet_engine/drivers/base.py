"""What the agent needs from an engine."""

import asyncio
import ipaddress
import os
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import cached_property, partial
from importlib import metadata
from pathlib import Path
from typing import Any, ClassVar

import aiohttp
import msgspec

from enginefleet.api import errors
from enginefleet.api.agent import EngineConfig
from enginefleet.api.base import Json, Model
from enginefleet.api.generation import OPENAI_PATHS, Chat, GenerateRequest
from enginefleet.api.names import POD_IP_ENV
from enginefleet.api.revision import Stamp
from enginefleet.transport.calls import limit
from enginefleet.transport.serving import events_of
from enginefleet.weights.outline import Outline
from enginefleet_engine.drivers.jobs import Job, Take, refuse
from enginefleet_engine.drivers.lexicon import Lexicon, aside

HOST = "127.0.0.1"
COMPLETIONS, CHAT = OPENAI_PATHS
DONE = b"[DONE]"
_SLOWEST_STEP_SECONDS = 30
# Not those of its process, whose names the agent's have too, or of HTTP, which are labelled with paths.
_OWN_METRIC = re.compile(rb"^(?:# HELP |# TYPE )?(?:vllm|sglang):(?!http_).*\n", re.MULTILINE)
_CPU_SHIMS = Path(__file__).parent.parent / "cpu_shims"


class Meeting(Model):
    """What the pods of one run of an engine have in common, and which of them this is."""

    address: str
    port: int
    seed: int
    node_rank: int = 0


class Driver(ABC):
    """Speaks to one run of an engine on a loopback port."""

    package: ClassVar[str]
    key_variable: ClassVar[str | None]
    loop_path: ClassVar[str] = "/health"
    """A route that is answered from the engine's loop, and so not by one that is stuck."""
    has_plugin: ClassVar[bool] = True
    forks: ClassVar[bool] = True
    """Whether one job for several samples is better than one for each."""
    searches_beams: ClassVar[bool] = False
    """Otherwise the agent does: the others' own searches give no versions, or no logprobs."""
    takes_images: ClassVar[bool] = False
    """Only if what the vision encoder caches can be kept from outlasting its weights."""
    supported: ClassVar[str]
    """The one minor release whose routes and hooks this driver was checked against."""

    def __init__(
        self,
        config: EngineConfig,
        session: aiohttp.ClientSession,
        port: int,
        outline: Outline,
        meeting: Meeting,
    ) -> None:
        self.outline = outline
        self.meeting = meeting
        self.config = config
        self.port = port
        self._session = session
        self._context_length: int | None = None
        key = secrets.token_urlsafe()
        self.credentials = {self.key_variable: key} if self.key_variable else {}
        """For the engine's environment. Only the agent knows the key."""
        self._headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}

    @classmethod
    def check_installed(cls) -> None:
        try:
            found = metadata.version(cls.package)
        except metadata.PackageNotFoundError:
            found = "none"
        if not re.match(rf"{re.escape(cls.supported)}(\D|$)", found):
            raise errors.UnsupportedEngineError(
                f"the image's {cls.package} version is {found}, but only {cls.supported}.x is supported; "
                "set spec.engine.image"
            )

    @classmethod
    def environment(cls, config: EngineConfig) -> dict[str, str]:
        """The engine gets its weights from the agent, so it has no reason to call anybody."""
        variables = dict(os.environ) | {
            "DO_NOT_TRACK": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": "1",
            "PYTHONUNBUFFERED": "1",
        }
        variables.setdefault("GLOO_SOCKET_IFNAME", _interface_of(ranks_address(config)))
        if config.bundle.device == "cpu":
            path = filter(None, [str(_CPU_SHIMS / "site"), os.environ.get("PYTHONPATH")])
            variables |= {
                "PYTHONPATH": os.pathsep.join(path),
                "CUDA_VISIBLE_DEVICES": "-1",  # An empty value would tell vLLM that a GPU is yet to come.
                "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
                "TOKENIZERS_PARALLELISM": "false",
                "TORCHDYNAMO_DISABLE": "1",  # Compiling would need a C++ compiler, and minutes.
            }
        return variables

    def command(self, model: Path, scratch: Path) -> list[str]:
        """What follows `python`. The user's arguments come last, where they override our defaults."""
        return [*self.arguments(model, scratch), *self.config.args]

    @abstractmethod
    def arguments(self, model: Path, scratch: Path) -> list[str]: ...

    @abstractmethod
    async def pause(self) -> None:
        """Stop between two steps. Running requests keep their place and their KV cache."""

    @abstractmethod
    async def load(self, checkpoint: Path) -> None:
        """Replace the weights of a paused engine. After LoadFailedError they may be mixed."""

    @abstractmethod
    async def label(self, stamp: Stamp) -> None:
        """Set what the engine records for its next tokens, and commit a swap that is staged for it."""

    @abstractmethod
    async def resume(self) -> None: ...

    @abstractmethod
    def check(self, request: GenerateRequest) -> None:
        """Refuse, by its name, a field that this engine would ignore or die of."""

    def check_counts(self, fields: Json) -> None:  # noqa: B027
        """Refuse sampling fields of the engine's own routes that hold more ids than it survives."""

    def samples_otherwise(self, request: GenerateRequest) -> bool:
        """Whether the engine's OpenAI routes read these options otherwise than `generate` does."""
        return False

    @abstractmethod
    async def generate(self, job: Job, take: Take) -> None: ...

    @abstractmethod
    async def score(self, tokens: list[int], salt: str, adapter: int | None) -> list[float]: ...

    @abstractmethod
    async def load_adapter(self, serial: int, folder: Path) -> None: ...

    @abstractmethod
    async def unload_adapter(self, serial: int) -> None: ...

    def model_name(self, adapter: int | None) -> str:
        """By which a request asks the engine for the model, or for the adapter with that serial."""
        return adapter_name(adapter) if adapter else self.config.model_name

    async def adapt(self, path: str, body: Json, salt: str) -> Json:
        """An OpenAI request as the engine is to get it."""
        return body | {"cache_salt": salt}

    def sampling_defaults(self, path: str) -> Json | None:
        """What an OpenAI route puts in for missing fields. None if its streams cannot go on elsewhere."""
        return None

    def token_id_fields(self, path: str) -> Json:
        """What makes the events of an OpenAI stream carry token ids."""
        return {"return_token_ids": True}

    def seed_of(self, seed: int, index: int) -> int:
        """Of one choice on an OpenAI route."""
        return seed + index

    async def parse(self, body: Json, prompt: list[int], tokens: list[int]) -> Json:
        """The message that the chat route's reasoning and tool parsers make of these tokens."""
        raise NotImplementedError

    def has_argument(self, *flags: str) -> bool:
        """Whether the user has given one of these."""
        return any(
            word.partition("=")[0].partition(".")[0].replace("_", "-") in flags for word in self.config.args
        )

    @cached_property
    def vocabulary(self) -> int:
        return self.outline.vocabulary

    @cached_property
    def reading(self) -> asyncio.Future[Lexicon]:
        """It takes seconds, so it begins while the engine starts."""
        return aside(partial(Lexicon, self.outline))

    async def lexicon(self) -> Lexicon:
        return await asyncio.shield(self.reading)

    async def encode(self, prompt: str | Chat, *, special_tokens: bool = True) -> list[int]:
        lexicon = await self.lexicon()
        if isinstance(prompt, str):
            return await aside(partial(lexicon.encode, prompt, special_tokens=special_tokens))
        if lexicon.has_template and not self.has_argument("--chat-template"):
            return await aside(partial(lexicon.render, prompt))
        return await self._render(prompt)

    async def _render(self, chat: Chat) -> list[int]:
        """With a template that only the engine has."""
        if any(not isinstance(each.get("content"), str | None) for each in chat.messages):
            refuse("content in parts", "this fleet's chat template is the engine's, which might fetch them")
        body = {
            "model": self.config.model_name,
            "messages": chat.messages,
            "tools": chat.tools,
            "chat_template_kwargs": chat.template_options,
            "continue_final_message": chat.ending == "continue",
        }
        ending = {} if chat.ending == "prompt" else self._no_generation_prompt(chat)
        return list((await self._call("/tokenize", body | ending))["tokens"])

    def _no_generation_prompt(self, chat: Chat) -> Json:
        return {"add_generation_prompt": False}

    async def context_length(self) -> int:
        if self._context_length is None:
            async with self._open("GET", "/v1/models", None, errors.EngineFailedError) as response:
                self._context_length = int((await response.json())["data"][0]["max_model_len"])
        return self._context_length

    async def is_healthy(self) -> bool:
        """Whether the server and its loop answer. This says nothing about its weights."""
        try:
            for path in dict.fromkeys(["/health", self.loop_path]):
                url = f"http://{HOST}:{self.port}{path}"
                async with self._session.get(
                    url, headers=self._headers, timeout=limit(_SLOWEST_STEP_SECONDS)
                ) as response:
                    response.raise_for_status()
        except (aiohttp.ClientError, TimeoutError):
            return False
        return True

    async def metrics(self) -> bytes:
        """Nothing if the engine is too busy to answer, so that the agent's own still get through."""
        url = f"http://{HOST}:{self.port}/metrics"
        try:
            async with self._session.get(url, headers=self._headers, timeout=limit(3)) as response:
                return b"".join(_OWN_METRIC.findall(await response.read()))
        except (aiohttp.ClientError, TimeoutError):
            return b""

    def post(self, path: str, body: Json) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        return self._open("POST", path, msgspec.json.encode(body), None)

    @asynccontextmanager
    async def _open(
        self, method: str, path: str, data: bytes | None, refusal: type[errors.FleetError] | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A successful response. By default an error status blames the request if 4xx, else the engine."""
        url = f"http://{HOST}:{self.port}{path}"
        try:
            # uvicorn hangs up after a 500 without saying so. A control call must not meet that connection.
            send = (
                partial(aiohttp.request, timeout=aiohttp.ClientTimeout())
                if refusal
                else self._session.request
            )
            async with send(method, url, data=data, headers=self._headers) as response:
                if response.status >= 400:
                    blamed = errors.InvalidRequestError if response.status < 500 else errors.EngineFailedError
                    raise (refusal or blamed)(f"{self.package}: {_message(await response.read())}")
                yield response
        except aiohttp.ClientError as error:
            raise errors.EngineFailedError(f"{self.package} stopped answering: {error}") from error

    async def _call(self, path: str, body: Json, refusal: type[errors.FleetError] | None = None) -> Any:
        async with self._open("POST", path, msgspec.json.encode(body), refusal) as response:
            return msgspec.json.decode(await response.read())

    async def _stream[T](
        self, path: str, body: Json, kind: msgspec.json.Decoder[T], take: Callable[[T], bool]
    ) -> None:
        async with self.post(path, body | {"stream": True}) as response:
            async for events in events_of(response):
                for data in payloads(events):
                    if data != DONE and take(self.read(data, kind)):
                        return  # Which closes the connection, and so aborts the request.

    def read[T](self, data: bytes, kind: msgspec.json.Decoder[T]) -> T:
        """An event of a stream. Both engines report a late failure as an event."""
        try:
            return kind.decode(data)
        except msgspec.DecodeError as error:
            if not data.startswith(b'{"error"'):
                raise errors.EngineFailedError(f"{self.package} sent an unreadable event: {error}") from None
            is_refusal = re.search(rb'"code": ?4\d\d\b', data)
            blamed = errors.InvalidRequestError if is_refusal else errors.EngineFailedError
            raise blamed(f"{self.package}: {_message(data)}") from None

    async def _control(self, path: str, **body: object) -> None:
        await self._call(path, body, errors.EngineFailedError)


def ranks_address(config: EngineConfig) -> str:
    """Where this pod's ranks listen for each other: in the pod alone, unless the engine has more pods."""
    return os.environ[POD_IP_ENV] if config.shape.pods > 1 else HOST


def _interface_of(address: str) -> str:
    if ipaddress.ip_address(address).is_loopback:
        return "lo"
    import psutil  # The engines need it, and the store's image does not have it.

    return next(name for name, own in psutil.net_if_addrs().items() if address in (a.address for a in own))


def adapter_name(serial: int) -> str:
    return f"Adapter{serial}"  # No fleet's name has a capital.


def label_of(stamp: Stamp) -> str:
    return f"{stamp.serial}:{stamp.version}"


def serial_and_version(label: str) -> tuple[int, int]:
    serial, _, version = label.partition(":")
    return int(serial), int(version)


def payloads(events: bytes) -> list[bytes]:
    return [line[6:] for line in events.split(b"\n") if line.startswith(b"data: ")]


def images_in(body: Json) -> list[Json]:
    """The parts that are images, in messages whose shape has been checked."""
    contents = (each.get("content") for each in body.get("messages") or ())
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return [part for part in parts if isinstance(part, dict) and part["type"] == "image_url"]


def penalties_of(options: GenerateRequest) -> Json:
    return {
        name: getattr(options, name)
        for name in ("repetition_penalty", "frequency_penalty", "presence_penalty")
    }


def sampling_of(job: Job) -> Json:
    """The fields that vLLM and TensorRT-LLM spell and read alike."""
    options = job.options
    return penalties_of(options) | {
        "n": job.n,
        "max_tokens": job.max_tokens,
        "min_tokens": job.min_tokens,
        "temperature": options.temperature,
        "top_p": options.top_p,
        "top_k": options.top_k or 0,
        "min_p": options.min_p,
        "seed": job.seed,
        "stop_token_ids": job.stop_token_ids,
        "ignore_eos": options.ignore_eos,
    }


def _message(body: bytes) -> str:
    try:
        error = msgspec.json.decode(body)
        inner = error.get("error", error)
        return inner if isinstance(inner, str) else str(inner["message"])
    except (ValueError, LookupError, TypeError, AttributeError):
        return body[:500].decode(errors="replace")
