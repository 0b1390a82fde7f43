"""SGLang."""

import base64
import math
import os
import secrets
from pathlib import Path

import msgspec
import numpy as np

from enginefleet.api.agent import EngineConfig
from enginefleet.api.base import Json
from enginefleet.api.errors import InvalidRequestError, LoadFailedError
from enginefleet.api.generation import Chat, GenerateRequest
from enginefleet.api.revision import Stamp
from enginefleet.transport.calls import http_url
from enginefleet_engine.drivers.base import (
    CHAT,
    HOST,
    Driver,
    adapter_name,
    label_of,
    penalties_of,
    ranks_address,
)
from enginefleet_engine.drivers.jobs import Chunk, Job, Labelled, Take, array_of, finish_of, refuse
from enginefleet_engine.drivers.lexicon import generation_config
from enginefleet_engine.plugin.orders import OWN_FIELD

_DETERMINISTIC = "--enable-deterministic-inference"
_CPU_KV_TOKENS = 16384
_MAX_STOP_WORDS = 32
_SEED_STRIDE = 0x9E3779B97F4A7C15
_DEFAULTS = "repetition_penalty temperature top_k top_p min_p"
_NOT_TAKEN = ("bad_words", "allowed_token_ids", "use_beam_search", "structured_outputs", "prompt_logprobs")
"""vLLM's additions to the OpenAI routes, which SGLang would ignore."""
_Row = tuple[float, int, None]


class _Finish(msgspec.Struct, gc=False):
    type: str
    status_code: int | None = None
    message: str | None = None


class _Meta(msgspec.Struct, gc=False):
    finish_reason: _Finish | None
    output_token_logprobs: list[_Row] = []
    output_top_logprobs: list[list[_Row]] = []
    weight_versions: list[Labelled] = []
    routed_experts: str | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0


class _Event(msgspec.Struct, gc=False):
    meta_info: _Meta
    output_ids: list[int] = []
    index: int = 0


_EVENT = msgspec.json.Decoder(_Event)


class SglangDriver(Driver):
    package = "sglang"
    key_variable = "SGLANG_ADMIN_API_KEY"
    loop_path = "/server_info"
    supported = "1.0"
    _paused = False

    @classmethod
    def environment(cls, config: EngineConfig) -> dict[str, str]:
        variables = super().environment(config) | {
            "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",  # Or /health hangs while the engine is paused.
            "SGLANG_RETURN_ORIGINAL_LOGPROB": "1",  # Before temperature, like vLLM's.
            # Or it opens a socket to a public address to learn its own.
            "SGLANG_HOST_IP": ranks_address(config),
        }
        if config.bundle.device == "cpu":
            variables["SGLANG_USE_CPU_ENGINE"] = "1"
            # Its ranks use NCCL if they can load it, even on a CPU, and torch's CUDA build brings it along.
            variables["SGLANG_NCCL_SO_PATH"] = os.devnull
            if config.shape.ranks > 1:
                cores = sorted(os.sched_getaffinity(0))
                bound = (str(cores[rank % len(cores)]) for rank in range(config.shape.ranks))
                variables["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(bound)
        return variables

    def arguments(self, model: Path, scratch: Path) -> list[str]:
        config, bundle, meeting = self.config, self.config.bundle, self.meeting
        arguments = [
            *("-m", "sglang.launch_server"),
            f"--model-path={model}",
            f"--served-model-name={config.model_name}",
            f"--host={HOST}",
            f"--port={self.port}",
            f"--dtype={config.dtype}",
            f"--tp-size={bundle.tensor_parallel}",
            f"--pp-size={bundle.pipeline_parallel}",
            "--sleep-on-idle",  # A spinning scheduler would starve the plug-in's threads.
            "--log-level-http=warning",
            "--incremental-streaming-output",  # Or each event repeats all tokens and logprobs so far.
            "--enable-custom-logit-processor",  # The plug-in's, and no other.
            "--enable-metrics",
        ]
        if bundle.data_parallel > 1:
            arguments.append(f"--attn-dp-size={bundle.data_parallel}")
        if bundle.expert_parallel:
            arguments.append(f"--ep-size={bundle.tensor_parallel}")
        if config.shape.pods > 1:
            arguments += [
                f"--nnodes={config.shape.pods}",
                f"--node-rank={meeting.node_rank}",
                f"--dist-init-addr={http_url(meeting.address, meeting.port).removeprefix('http://')}",
            ]
        if config.lora_rank:
            arguments += ["--enable-lora", f"--max-lora-rank={config.lora_rank}", "--lora-target-modules=all"]
        if config.max_model_len:
            arguments.append(f"--context-length={config.max_model_len}")
        if config.bundle.device == "cpu":
            arguments += [
                "--device=cpu",
                "--attention-backend=torch_native",
                "--sampling-backend=pytorch",
                "--lora-backend=torch_native",
                f"--max-total-tokens={_CPU_KV_TOKENS}",
            ]
        return arguments

    async def pause(self) -> None:
        await self._control("/pause_generation", mode="in_place")
        self._paused = True

    async def load(self, checkpoint: Path) -> None:
        # A flush would be refused while requests are running. The cache is salted instead.
        body = {"model_path": str(checkpoint), "flush_cache": False}
        await self._call("/update_weights_from_disk", body, LoadFailedError)

    async def label(self, stamp: Stamp) -> None:
        # In a pipeline some batch is always half done, and only a pause waits for it.
        if pauses := self.config.bundle.pipeline_parallel > 1 and not self._paused:
            await self.pause()
        await self._control("/update_weight_version", new_version=label_of(stamp), abort_all_requests=False)
        if pauses:
            await self.resume()

    async def resume(self) -> None:
        await self._control("/continue_generation", torch_empty_cache=False)
        self._paused = False

    async def load_adapter(self, serial: int, folder: Path) -> None:
        body = {"lora_name": adapter_name(serial), "lora_path": str(folder)}
        await self._call("/load_lora_adapter", body, LoadFailedError)

    async def unload_adapter(self, serial: int) -> None:
        await self._control("/unload_lora_adapter", lora_name=adapter_name(serial))

    def model_name(self, adapter: int | None) -> str:
        return self.config.model_name + (f":{adapter_name(adapter)}" if adapter else "")

    def check(self, request: GenerateRequest) -> None:
        if request.logits:
            refuse("logits", "SGLang does not give them; top_logprobs may do")
        if request.routed_experts and not self.has_argument("--enable-return-routed-experts"):
            refuse("routed_experts", "the engine needs the argument --enable-return-routed-experts")
        if self.has_argument("--speculative-algorithm"):
            for name in _edits(request):
                refuse(name, "with speculative decoding, SGLang would let it change the logprobs")
            if _narrows(request):
                refuse("top_p with top_k or min_p", "with speculative decoding, it would change the logprobs")
            if request.seed is not None and not self.has_argument(_DETERMINISTIC):
                refuse("seed", f"with speculative decoding, SGLang ignores it without {_DETERMINISTIC}")

    def samples_otherwise(self, request: GenerateRequest) -> bool:
        return request.repetition_penalty != 1 or _narrows(request)

    async def generate(self, job: Job, take: Take) -> None:
        options, rules = job.options, _rules(job)
        penalties = penalties_of(options)
        if "penalties" in rules:
            penalties = {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}
        schema, seed = options.json_schema, job.seed
        if seed is None and self.has_argument(_DETERMINISTIC):
            seed = secrets.randbits(62)  # Or all requests would have the same one.
        sampling = penalties | {
            "n": job.n,
            "max_new_tokens": job.max_tokens,
            "min_new_tokens": job.min_tokens,
            "temperature": options.temperature,
            "top_p": options.top_p,
            "top_k": options.top_k or -1,
            "min_p": options.min_p,
            "sampling_seed": seed,
            "logit_bias": options.logit_bias or None,
            "json_schema": None if schema is None else msgspec.json.encode(schema).decode(),
            "regex": options.regex,
            "stop": job.stop[:_MAX_STOP_WORDS] if options.routed_experts else (),
            "stop_token_ids": job.stop_token_ids,
            "ignore_eos": options.ignore_eos,
            "stream_interval": job.interval,
            "custom_params": rules or None,
        }
        body = self._request(job.prompt, sampling, job.salt, job.adapter) | {
            "top_logprobs_num": options.top_logprobs,
            "return_routed_experts": options.routed_experts,
            "custom_logit_processor": OWN_FIELD if rules else None,
        }
        await self._stream("/generate", body, _EVENT, lambda event: take(self._chunk(event)))

    def _chunk(self, event: _Event) -> Chunk:
        meta, reason = event.meta_info, event.meta_info.finish_reason
        if reason and reason.status_code == 400:
            raise InvalidRequestError(f"{self.package}: {reason.message}")
        logprobs, finish = (
            [row[0] for row in meta.output_token_logprobs],
            finish_of(reason.type if reason else None),
        )
        top = [{token: logprob for logprob, token, _ in rows} for rows in meta.output_top_logprobs]
        chunk = Chunk(event.index, event.output_ids, logprobs, meta.weight_versions, finish, top)
        if meta.routed_experts:
            config = self.outline.config.get("text_config") or self.outline.config
            experts = np.frombuffer(base64.b64decode(meta.routed_experts), "<i4")
            tokens = meta.prompt_tokens + meta.completion_tokens - 1
            chunk.routed_experts = array_of(experts.reshape(tokens, config["num_hidden_layers"], -1))
        return chunk

    async def score(self, tokens: list[int], salt: str, adapter: int | None) -> list[float]:
        body = self._request(tokens, {"max_new_tokens": 0}, salt, adapter) | {"logprob_start_len": 0}
        return [
            row[0] for row in (await self._call("/generate", body))["meta_info"]["input_token_logprobs"][1:]
        ]

    def _request(self, prompt: list[int], sampling: Json, salt: str, adapter: int | None) -> Json:
        return {
            "input_ids": prompt,
            "sampling_params": sampling,
            "cache_salt": salt,
            "return_logprob": True,
            "lora_path": adapter_name(adapter) if adapter else None,
        }

    def _no_generation_prompt(self, chat: Chat) -> Json:
        return {} if chat.ending == "continue" else super()._no_generation_prompt(chat)

    async def adapt(self, path: str, body: Json, salt: str) -> Json:
        for name in _NOT_TAKEN:
            if body.get(name) not in (None, [], {}) and body[name] is not False:
                refuse(name, "SGLang's OpenAI routes do not have it")
        return await super().adapt(path, body, salt)

    def sampling_defaults(self, path: str) -> Json | None:
        if self.has_argument("--sampling-defaults", "--preferred-sampling-params"):
            return None
        config = generation_config(self.outline) if path == CHAT else {}
        return {name: config.get(name) for name in _DEFAULTS.split()}

    def token_id_fields(self, path: str) -> Json:
        if path == CHAT:
            return {"return_input_ids_in_sglext": True, "custom_params": {OWN_FIELD: True}}
        return super().token_id_fields(path)

    def seed_of(self, seed: int, index: int) -> int:
        return (seed + index * _SEED_STRIDE + 2**63) % 2**64 - 2**63

    async def parse(self, body: Json, prompt: list[int], tokens: list[int]) -> Json:
        reply = await self._call(CHAT, body | {"custom_params": {OWN_FIELD: tokens}})
        return dict(reply["choices"][0]["message"])


def _edits(request: GenerateRequest) -> list[str]:
    """The fields in use that change the logits."""
    names = "logit_bias allowed_token_ids json_schema regex bad_words min_tokens"
    return request.chosen(*penalties_of(request), *names.split())


def _narrows(options: GenerateRequest) -> bool:
    return bool(options.temperature and options.top_p < 1 and (options.top_k or options.min_p))


def _rules(job: Job) -> Json:
    """What the plug-in's logit processor is to do, since SGLang does it otherwise or not at all."""
    options, rules = job.options, Json()
    if job.bad_runs:
        rules["bad"] = [token for run in job.bad_runs for token in (*run, -1)]
    if options.allowed_token_ids:
        rules["allowed"] = options.allowed_token_ids
    if options.repetition_penalty != 1:
        rules["penalties"] = list(penalties_of(options).values())
    if _narrows(options):
        distance = -options.temperature * math.log(options.min_p) if options.min_p else 1e30
        rules["narrow"] = [min(distance, 1e30), options.top_k or 0]
    return rules
