"""The hooks that SGLang finds through the `sglang.srt.plugins` entry point."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from enginefleet.api.errors import LoadFailedError
from enginefleet_engine.plugin import sglang_replies as replies
from enginefleet_engine.plugin.orders import SOCKETS_ENV
from enginefleet_engine.plugin.reloads import Reloads
from enginefleet_engine.plugin.sglang_sampling import RawLogprobs, Rules

if TYPE_CHECKING:
    from enginefleet_engine.plugin.swap import Swapper

_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"
_UPDATER = "sglang.srt.model_executor.model_runner_components.weight_updater.WeightUpdater"
_CHAT = "sglang.srt.entrypoints.openai.serving_chat.OpenAIServingChat"
_PROCESSOR = "sglang.srt.sampling.custom_logit_processor.CustomLogitProcessor"
_STREAM = "sglang.srt.managers.scheduler_components.output_streamer._GenerationStreamAccumulator"


def register() -> None:
    if SOCKETS_ENV not in os.environ:
        return  # Somebody runs SGLang from this image without the agent.
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    hooks = Hooks()
    HookRegistry.register("sglang.srt.model_executor.model_runner.ModelRunner.load_model", hooks.attach)
    HookRegistry.register(f"{_SCHEDULER}.record_weight_version_change", hooks.change, HookType.AROUND)
    HookRegistry.register(f"{_SCHEDULER}.process_batch_result", hooks.step_done)
    HookRegistry.register(f"{_UPDATER}.update_weights_from_disk", hooks.reload, HookType.AROUND)
    raw = RawLogprobs()
    HookRegistry.register(
        "sglang.srt.sampling.sampling_pipeline.SamplingPipeline.sample", raw.keep, HookType.BEFORE
    )
    HookRegistry.register("sglang.srt.layers.sampler.Sampler.forward", raw.use, HookType.AROUND)
    HookRegistry.register(f"{_PROCESSOR}.from_str", lambda *_: Rules(), HookType.REPLACE)
    HookRegistry.register(f"{_STREAM}.accept", replies.add_versions)
    HookRegistry.register(f"{_CHAT}._generate_stream_content", replies.add_token_ids, HookType.AROUND)
    HookRegistry.register(f"{_CHAT}._chat_completion_response", replies.parse_given, HookType.AROUND)


@dataclass
class Hooks:
    swapper: "Swapper | None" = None
    reloads: Reloads = field(default_factory=Reloads)
    steps_left: int = 0
    apply: Callable[[], None] | None = None

    def attach(self, _result: None, runner: Any) -> None:
        import torch
        from sglang.srt.runtime_context import get_parallel

        from enginefleet_engine.plugin.worker import attach

        if not runner.is_draft_worker:
            device = (
                torch.device("cpu") if runner.device == "cpu" else torch.device(runner.device, runner.gpu_id)
            )
            parallel = get_parallel()
            rank = parallel.pp_rank * parallel.tp_size + parallel.tp_rank
            self.swapper = attach(rank, device, runner.model, self.reloads)

    def reload(
        self,
        original: Callable[..., tuple[bool, str]],
        updater: Any,
        model_path: str,
        *rest: Any,
        **options: Any,
    ) -> tuple[bool, str]:
        try:
            with self.reloads.reading(model_path) as path:
                has_loaded, message = original(updater, path, *rest, **options)
                if not has_loaded:
                    raise LoadFailedError(message)
        except LoadFailedError as error:
            return False, str(error)
        return True, message

    def change(self, original: Callable[..., None], scheduler: Any, new_version: str | None) -> None:
        """Swap, and hold the label back until the steps that ran under the old weights are booked.

        Every rank gets here between the same two steps. The overlap scheduler books a step's tokens only
        after it has launched the next, so SGLang would credit one token to weights that did not make it.
        """
        if new_version is None or self.swapper is None:
            return
        scheduler.wait_for_launched_forward()
        self.swapper.commit(new_version)
        self.steps_left = len(getattr(scheduler, "inflight_steps", ()))
        self.apply = partial(original, scheduler, new_version)
        self._apply_if_due()

    def step_done(self, *_: object, **__: object) -> None:
        if self.apply:
            self.steps_left -= 1
            self._apply_if_due()

    def _apply_if_due(self) -> None:
        if self.apply and self.steps_left == 0:
            self.apply()
            self.apply = None
