"""SGLang."""

import os
from pathlib import Path

from enginefleet.api.agent import EngineConfig
from enginefleet.api.errors import LoadFailedError
from enginefleet.api.generation import GenerateRequest, Sample
from enginefleet.api.revision import Stamp
from enginefleet.transport.calls import http_url
from enginefleet_engine.drivers.base import HOST, Driver, adapter_name, label_of, ranks_address, sample

_CPU_KV_TOKENS = 16384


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
                "--grammar-backend=none",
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

    async def generate(
        self, request: GenerateRequest, prompt: list[int], salt: str, adapter: int | None = None
    ) -> list[Sample]:
        sampling = {
            "n": request.n,
            "max_new_tokens": request.max_tokens,
            "temperature": request.temperature,
            "top_p": request.top_p,
            "top_k": request.top_k or -1,
            "stop_token_ids": request.stop_token_ids,
            "ignore_eos": request.ignore_eos,
        }
        body = {"input_ids": prompt, "sampling_params": sampling, "cache_salt": salt, "return_logprob": True}
        reply = await self._call(
            "/generate", body | {"lora_path": adapter_name(adapter) if adapter else None}
        )
        return [
            sample(
                output["output_ids"],
                [row[0] for row in output["meta_info"]["output_token_logprobs"]],
                output["meta_info"]["weight_versions"],
                output["text"],
                output["meta_info"]["finish_reason"]["type"],
            )
            for output in (reply if isinstance(reply, list) else [reply])
        ]
