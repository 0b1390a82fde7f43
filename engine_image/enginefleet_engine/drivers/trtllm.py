"""TensorRT-LLM's `trtllm-serve`. It has no live route to its weights, so each version restarts it."""

import json
import secrets
from functools import cached_property
from pathlib import Path

import numpy as np

from enginefleet.api.adapters import MAX_ADAPTERS
from enginefleet.api.agent import EngineConfig
from enginefleet.api.base import Json
from enginefleet.api.errors import InvalidRequestError, LoadFailedError
from enginefleet.api.generation import Chat, GenerateRequest
from enginefleet.api.revision import Stamp
from enginefleet_engine.drivers.base import COMPLETIONS, HOST, Driver, adapter_name, label_of, sampling_of
from enginefleet_engine.drivers.jobs import Chunk, Job, Labelled, Take, array_of, finish_of, refuse

_LORA_MODULES = ("attn_q", "attn_k", "attn_v", "attn_dense", "mlp_h_to_4h", "mlp_gate", "mlp_4h_to_h")
# The first names a folder of the pod, and the second brings a KV cache from outside.
_NOT_PASSED_ON = ("lora_request", "disaggregated_params", "prompt_token_ids")


class TrtllmDriver(Driver):
    package = "tensorrt_llm"
    key_variable = None
    supported = "1.3"
    has_plugin = False
    searches_beams = True
    _label = ""

    @classmethod
    def environment(cls, config: EngineConfig) -> dict[str, str]:
        return super().environment(config) | {
            "TRTLLM_NO_USAGE_STATS": "1",
            "TLLM_ALLOW_N_GREEDY_DECODING": "1",
        }

    def arguments(self, model: Path, scratch: Path) -> list[str]:
        config, bundle, settings = self.config, self.config.bundle, self.config.trtllm
        (options := scratch / "options.yaml").write_text(json.dumps(self._options()))
        values = {
            "served_model_name": config.model_name,
            "host": HOST,
            "port": self.port,
            "tp_size": bundle.tensor_parallel,
            "pp_size": bundle.pipeline_parallel,
            "ep_size": bundle.tensor_parallel if bundle.expert_parallel else None,
            "gpus_per_node": config.shape.ranks,
            "max_seq_len": config.max_model_len,
            "max_batch_size": settings.max_batch_size,
            "max_num_tokens": settings.max_num_tokens,
            "max_beam_width": settings.beam_width,
            "config": options,
        }
        switches = {
            "enable_attention_dp": bundle.data_parallel > 1,
            "enable_chunked_prefill": settings.chunked_context,
            "no-telemetry": True,
        }
        return [
            *("-m", "tensorrt_llm.commands.serve", "serve", str(model)),
            *(f"--{flag}={value}" for flag, value in values.items() if value),
            *(f"--{flag}" for flag, is_on in switches.items() if is_on),
        ]

    def _options(self) -> Json:
        settings = self.config.trtllm
        options: Json = {"dtype": self.config.dtype}
        if settings.kv_cache_tokens:
            options["kv_cache_config"] = {"max_tokens": settings.kv_cache_tokens}
        if rank := self.config.lora_rank:
            # With `lora_dir` it would take only one adapter, and that folder's tokenizer.
            options["lora_config"] = {
                "lora_target_modules": _LORA_MODULES,
                "max_lora_rank": rank,
                "max_loras": 4,
                "max_cpu_loras": 2 * MAX_ADAPTERS,
            }
        return options

    async def metrics(self) -> bytes:
        return b""  # Its /metrics is a queue of JSON records, which a read would empty.

    async def pause(self) -> None:
        """There is no such route, and no load to pause for."""

    async def load(self, checkpoint: Path) -> None:
        raise LoadFailedError("TensorRT-LLM takes new weights only by a restart")

    async def label(self, stamp: Stamp) -> None:
        self._label = label_of(stamp)

    async def resume(self) -> None:
        """It is never paused."""

    @cached_property
    def _adapters(self) -> dict[str, Json]:
        return {}

    async def load_adapter(self, serial: int, folder: Path) -> None:
        """Each request names its adapter's folder, and the first has it loaded."""
        request = {"lora_name": adapter_name(serial), "lora_int_id": serial, "lora_path": str(folder)}
        self._adapters[adapter_name(serial)] = {"lora_request": request}

    async def unload_adapter(self, serial: int) -> None:
        del self._adapters[adapter_name(serial)]

    async def _render(self, chat: Chat) -> list[int]:
        refuse("a chat", "on TensorRT-LLM it needs the chat template of the checkpoint")

    async def context_length(self) -> int:
        """The server does not tell, and cuts a reply short in silence."""
        return self.config.max_model_len or int(self.outline.config.get("max_position_embeddings", 2**31))

    async def adapt(self, path: str, body: Json, salt: str) -> Json:
        """One run has one set of weights, so only a caller's own salt matters."""
        settings = self.config.trtllm
        refused = (*_NOT_PASSED_ON, *(["cache_salt"] if path == COMPLETIONS else []))
        if given := [field for field in refused if body.get(field)]:
            raise InvalidRequestError(f"{given[0]} is not supported on TensorRT-LLM")
        await self._check_limits(path, body)
        added: Json = {"model": self.config.model_name}
        if body.get("seed") is None:
            added["seed"] = secrets.randbits(31)  # Or all engines might draw the same samples.
        if (width := settings.beam_width) > 1:
            if body.get("best_of") not in (None, width) or body.get("n") not in (None, *range(1, width + 1)):
                raise InvalidRequestError(
                    f"this fleet searches {width} beams: best_of must be that, and n at most"
                )
            added |= {"use_beam_search": True, "best_of": width}
        return body | added | self._adapters.get(body["model"], {})

    async def _check_limits(self, path: str, body: Json) -> None:
        """To the server, the batch size is only a scheduling limit, and the input length is none at all."""
        settings, prompt = self.config.trtllm, body.get("prompt")
        if path != COMPLETIONS:
            return
        if not prompt:
            raise InvalidRequestError("the prompt is empty")
        prompts = [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt
        if len(prompts) > (settings.max_batch_size or len(prompts)):
            raise InvalidRequestError(
                f"{len(prompts)} prompts exceed maxBatchSize, {settings.max_batch_size}"
            )
        for each in prompts if settings.max_input_len else ():
            length = len(await self.encode(each) if isinstance(each, str) else each)
            if length > (settings.max_input_len or length):
                raise InvalidRequestError(
                    f"{length} prompt tokens exceed maxInputLen, {settings.max_input_len}"
                )

    def check(self, request: GenerateRequest) -> None:
        for name in request.chosen(
            "allowed_token_ids", "json_schema", "regex", "top_logprobs", "routed_experts"
        ):
            refuse(name, "TensorRT-LLM's completions route cannot do that with token ids")
        if request.logits == "reply":
            refuse("logits of the reply", "TensorRT-LLM gives only those of the prompt")
        if request.ignore_eos and request.stop_token_ids:
            refuse("ignore_eos", "on TensorRT-LLM it would switch stop_token_ids off too")
        width = self.config.trtllm.beam_width
        if (request.beams or 1) != width:
            refuse(f"beams={request.beams}", f"spec.engine.trtllm.beamWidth is {width} for all requests")

    async def generate(self, job: Job, take: Take) -> None:
        options = job.options
        if any(len(run) > 1 for run in job.bad_runs):
            refuse("bad_words of several tokens", "TensorRT-LLM can only bias single tokens")
        body = sampling_of(job) | {
            "model": self.model_name(job.adapter),
            "prompt": job.prompt,
            "logit_bias": options.logit_bias | {token: -100 for (token,) in job.bad_runs} or None,
            "stop": job.stop,
            "include_stop_str_in_output": True,
            "logprobs": 1,  # To it, 0 means none.
            "detokenize": False,  # A reply has either ids or text.
            "return_context_logits": options.logits == "prompt",
        }
        label, reply = (
            self._label,
            await self._call(COMPLETIONS, await self.adapt(COMPLETIONS, body, job.salt)),
        )
        for index, choice in enumerate(reply["choices"]):
            tokens, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
            chunk = Chunk(
                index, tokens, logprobs, [Labelled(label, len(tokens))], finish_of(choice["finish_reason"])
            )
            if options.logits:
                chunk.logits = array_of(np.array(choice["context_logits"], np.float32))
            take(chunk)

    async def score(self, tokens: list[int], salt: str, adapter: int | None) -> list[float]:
        refuse("scoring", "TensorRT-LLM has no logprobs of a prompt; ask `generate` for its logits")
