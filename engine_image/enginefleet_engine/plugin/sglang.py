"""The hooks that SGLang finds through the `sglang.srt.plugins` entry point."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from enginefleet_engine.plugin.orders import SOCKETS_ENV

_SCHEDULER = "sglang.srt.managers.scheduler.Scheduler"


def register() -> None:
    if SOCKETS_ENV not in os.environ:
        return  # Somebody runs SGLang from this image without the agent.
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    label = LateLabel()
    HookRegistry.register("sglang.srt.model_executor.model_runner.ModelRunner.load_model", _attach)
    HookRegistry.register(f"{_SCHEDULER}.record_weight_version_change", label.change, HookType.AROUND)
    HookRegistry.register(f"{_SCHEDULER}.process_batch_result", label.step_done)


def _attach(_result: None, runner: Any) -> None:
    import torch
    from sglang.srt.runtime_context import get_parallel

    from enginefleet_engine.plugin.worker import attach

    if not runner.is_draft_worker:
        device = torch.device("cpu") if runner.device == "cpu" else torch.device(runner.device, runner.gpu_id)
        attach(get_parallel().tp_rank, get_parallel().tp_size, device)


@dataclass
class LateLabel:
    """Holds a new version label back until the steps that ran under the old weights are booked.

    The overlap scheduler books a step's tokens after it has launched the next step. A pause in place
    leaves that step unbooked, so SGLang would credit its token to weights that did not make it.
    """

    steps_left: int = 0
    apply: Callable[[], None] | None = None

    def change(self, original: Callable[..., None], scheduler: Any, new_version: str | None) -> None:
        if new_version is None:
            return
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
