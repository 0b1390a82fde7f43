"""vLLM."""

import base64
import io
from pathlib import Path

import msgspec
import numpy as np
import xxhash

from enginefleet.api.adapters import MAX_ADAPTERS
from enginefleet.api.agent import EngineConfig
from enginefleet.api.base import Json
from enginefleet.api.errors import EngineFailedError, LoadFailedError
from enginefleet.api.generation import MAX_TOP_LOGPROBS, GenerateRequest
from enginefleet.api.revision import Stamp
from enginefleet_engine.drivers.base import (
    CHAT,
    HOST,
    Driver,
    adapter_name,
    images_in,
    label_of,
    ranks_address,
    sampling_of,
)
from enginefleet_engine.drivers.jobs import (
    MAX_BAD_RUNS,
    MAX_BAD_TOKENS,
    Chunk,
    Job,
    Labelled,
    Take,
    array_of,
    finish_of,
    refuse,
)
from enginefleet_engine.drivers.lexicon import generation_config
from enginefleet_engine.plugin.orders import OWN_FIELD

_CPU_KV_CACHE = "1G"
_GENERATE = "/inference/v1/generate"
_MAX_STOP_WORDS = 4
_MAX_IDS = {"logit_bias": 1024, "allowed_token_ids": 1024, "stop_token_ids": 100}
"""A worker dies of more. It has room for 128 stop tokens, the model's own included."""
_DEFAULTS = "repetition_penalty presence_penalty frequency_penalty temperature top_k top_p min_p"


class _Logprob(msgspec.Struct, gc=False):
    token_id: int
    logprob: float


class _Entry(_Logprob, gc=False):
    top_logprobs: list[_Logprob] = []


class _Logprobs(msgspec.Struct, gc=False):
    content: list[_Entry]


class _Choice(msgspec.Struct, gc=False):
    index: int
    token_ids: list[int]
    logprobs: _Logprobs
    finish_reason: str | None = None
    weight_versions: list[Labelled] | None = None
    routed_experts: str | None = None


class _Event(msgspec.Struct, gc=False):
    choices: list[_Choice]
    prompt_token_ids: list[int] | None = None


_EVENT = msgspec.json.Decoder(_Event)


class VllmDriver(Driver):
    package = "vllm"
    key_variable = "VLLM_API_KEY"
    loop_path = "/is_paused"
    forks = False  # It shares the prompt's cache anyway, and refuses an n above its batch size.
    takes_images = True
    supported = "0.36"

    @classmethod
    def environment(cls, config: EngineConfig) -> dict[str, str]:
        variables = super().environment(config) | {
            "VLLM_SERVER_DEV_MODE": "1",  # The pause and reload routes.
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1" if config.lora_rank else "0",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_MAX_NUM_BAD_WORDS": str(MAX_BAD_RUNS),
            "VLLM_MAX_BAD_WORDS_TOTAL_TOKENS": str(MAX_BAD_TOKENS),
            # Or it opens a socket to a public address to learn its own.
            "VLLM_HOST_IP": ranks_address(config),
        }
        if config.bundle.device == "cpu":
            variables |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
            # With any value, copies of the model may share a NUMA node. With another, it would bind threads.
            variables |= {"VLLM_CPU_SIM_MULTI_NUMA": "0"} if config.bundle.data_parallel > 1 else {}
            # Without this, a lone CPU worker gets a process of its own, which takes half a minute to start.
            variables |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} if config.shape.ranks == 1 else {}
        return variables

    def arguments(self, model: Path, scratch: Path) -> list[str]:
        config, bundle, meeting = self.config, self.config.bundle, self.meeting
        arguments = [
            *("-m", "vllm.entrypoints.cli.main", "serve", str(model)),
            f"--served-model-name={config.model_name}",
            f"--host={HOST}",
            f"--port={self.port}",
            f"--dtype={config.dtype}",
            f"--tensor-parallel-size={bundle.tensor_parallel}",
            f"--pipeline-parallel-size={bundle.pipeline_parallel}",
            f"--data-parallel-size={bundle.data_parallel}",
            # The default is 0, with which all engines would draw the same samples for a prompt.
            f"--seed={meeting.seed}",
            "--worker-cls=enginefleet_engine.plugin.vllm.Worker",
            "--logprobs-mode=raw_logprobs",
            f"--max-logprobs={MAX_TOP_LOGPROBS}",
            "--enable-scale-out",  # The token-in, token-out route.
            "--disable-uvicorn-access-log",
        ]
        if bundle.expert_parallel:
            arguments.append("--enable-expert-parallel")
        if bundle.data_parallel > 1:
            arguments.append("--api-server-count=1")  # Or a pause would reach only one of several.
        if config.shape.pods > 1:
            arguments += [
                "--distributed-executor-backend=mp",
                f"--nnodes={config.shape.pods}",
                f"--node-rank={meeting.node_rank}",
                f"--master-addr={meeting.address}",
                f"--master-port={meeting.port}",
                *(["--headless"] if meeting.node_rank else []),
            ]
        if config.lora_rank:
            # An adapter that is being replaced is there twice.
            slots = ["--max-loras=4", f"--max-cpu-loras={2 * MAX_ADAPTERS}"]
            arguments += ["--enable-lora", f"--max-lora-rank={config.lora_rank}", *slots]
        if config.max_model_len:
            arguments.append(f"--max-model-len={config.max_model_len}")
        if config.bundle.device == "cpu":
            arguments += [
                "--enforce-eager",
                f"--kv-cache-memory-bytes={_CPU_KV_CACHE}",
                '-cc.custom_ops=["none"]',
            ]
        else:
            # By default the KV cache takes all that is free, but a reload needs room for three layers.
            arguments.append("--gpu-memory-utilization=0.9")
        return arguments

    async def pause(self) -> None:
        await self._control("/pause?mode=keep&clear_cache=false")

    async def load(self, checkpoint: Path) -> None:
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(checkpoint)}}
        await self._call("/collective_rpc", call, LoadFailedError)

    async def label(self, stamp: Stamp) -> None:
        await self._control("/update_weight_version", new_version=label_of(stamp))

    async def resume(self) -> None:
        await self._control("/resume")

    async def load_adapter(self, serial: int, folder: Path) -> None:
        body = {"lora_name": adapter_name(serial), "lora_path": str(folder)}
        async with self._open("POST", "/v1/load_lora_adapter", msgspec.json.encode(body), LoadFailedError):
            return  # The answer is plain text.

    async def unload_adapter(self, serial: int) -> None:
        body = msgspec.json.encode({"lora_name": adapter_name(serial)})
        async with self._open("POST", "/v1/unload_lora_adapter", body, EngineFailedError):
            return

    def check(self, request: GenerateRequest) -> None:
        self.check_counts(dict(request))
        if request.temperature and not 0.01 <= request.temperature <= 2:
            refuse("this temperature", "vLLM takes 0, or 0.01 to 2")
        if self.has_argument("--speculative-config"):
            for name in request.chosen("json_schema", "regex"):
                refuse(name, "with speculative decoding, vLLM would let it change the logprobs")
        if request.logits:
            refuse("logits", "vLLM does not give them; top_logprobs may do")
        if request.routed_experts and not self.has_argument("--enable-return-routed-experts"):
            refuse("routed_experts", "the engine needs the argument --enable-return-routed-experts")

    async def generate(self, job: Job, take: Take) -> None:
        options = job.options
        stop = job.stop[:_MAX_STOP_WORDS] if options.routed_experts else ()
        sampling = sampling_of(job) | {
            "logit_bias": options.logit_bias or None,
            "allowed_token_ids": options.allowed_token_ids,
            "stop": stop,
            "detokenize": bool(stop),
            "logprobs": options.top_logprobs,
            "stream_interval": job.interval,
            "extra_args": {OWN_FIELD: job.bad_runs} if job.bad_runs else None,
        }
        if options.regex or options.json_schema is not None:
            sampling["structured_outputs"] = {"regex": options.regex, "json": options.json_schema}
        body = self._request(job.prompt, sampling, job.salt, job.adapter)
        if options.images:
            parts = [{"type": "image_url", "url": url, "uuid": _key(url, job.salt)} for url in options.images]
            body |= {"content_parts": parts, "return_token_ids": True}

        def pass_on(event: _Event) -> bool:
            return any(take(_chunk(each, event.prompt_token_ids, options)) for each in event.choices)

        await self._stream(_GENERATE, body, _EVENT, pass_on)

    async def score(self, tokens: list[int], salt: str, adapter: int | None) -> list[float]:
        """The last token is asked for as the next one, so that the sequence may fill the whole context."""
        sampling = {"max_tokens": 1, "prompt_logprobs": 0, "logprobs": 1, "logprob_token_ids": tokens[-1:]}
        body = self._request(tokens[:-1], sampling | {"detokenize": False}, salt, adapter)
        reply = await self._call(_GENERATE, body)
        rows = zip(tokens[1:-1], reply["prompt_logprobs"][1:], strict=True)
        following = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        last = next(each["logprob"] for each in following if each["token_id"] == tokens[-1])
        return [*(row[str(token)]["logprob"] for token, row in rows), last]

    def _request(self, prompt: list[int], sampling: Json, salt: str, adapter: int | None) -> Json:
        model = self.model_name(adapter)
        return {"token_ids": prompt, "sampling_params": sampling, "cache_salt": salt, "model": model}

    async def adapt(self, path: str, body: Json, salt: str) -> Json:
        self.check_counts(body)
        for part in images_in(body):
            part["uuid"] = _key(part["image_url"]["url"], salt)
        return await super().adapt(path, body, salt)

    def sampling_defaults(self, path: str) -> Json | None:
        config = generation_config(self.outline)
        if self.has_argument("--generation-config", "--override-generation-config"):
            return None
        defaults = {name: config.get(name) for name in _DEFAULTS.split()}
        return defaults | ({"max_tokens": config.get("max_new_tokens")} if path == CHAT else {})

    async def parse(self, body: Json, prompt: list[int], tokens: list[int]) -> Json:
        choice = {"index": 0, "token_ids": tokens, "finish_reason": "length"}  # So that none is cut off.
        given = {"generate_response": {"choices": [choice]}, "prompt_token_ids": prompt, "chat_request": body}
        return dict((await self._call(f"{CHAT}/derender", given))["choices"][0]["message"])

    def check_counts(self, fields: Json) -> None:
        for name, most in _MAX_IDS.items():
            if isinstance(given := fields.get(name), list | dict) and len(given) > most:
                refuse(f"{name} with {len(given)} ids", f"vLLM takes {most}")


def _key(image: str, salt: str) -> str:
    """vLLM caches what its vision encoder makes of an image under this. By default it has no salt."""
    return f"{salt}-{xxhash.xxh3_128_hexdigest(image.encode())}"


def _chunk(choice: _Choice, prompt: list[int] | None, options: GenerateRequest) -> Chunk:
    entries, count = choice.logprobs.content, options.top_logprobs
    logprobs, finish = [entry.logprob for entry in entries], finish_of(choice.finish_reason)
    chunk = Chunk(
        choice.index, choice.token_ids, logprobs, choice.weight_versions or [], finish, prompt=prompt
    )
    for entry in entries if count else ():  # The sampled token is among them, however unlikely.
        best = sorted(entry.top_logprobs, key=lambda each: -each.logprob)[:count]
        chunk.top.append({each.token_id: each.logprob for each in best})
    if choice.routed_experts and options.routed_experts:
        saved = io.BytesIO(base64.b64decode(choice.routed_experts))
        chunk.routed_experts = array_of(np.load(saved, allow_pickle=False))
    return chunk
