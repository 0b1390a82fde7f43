"""The fleet in the place where GRPOTrainer keeps its vLLM.

The public seam, `rollout_func`, covers only the first turn: TRL's tool loop would go on with the trainer's
own model, and its importance correction would stay off. The price of this place is a pinned release.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from transformers import TrainerCallback, TrainerControl, TrainerState
from transformers.core_model_loading import revert_weight_conversion
from trl import GRPOConfig, GRPOTrainer
from trl.models.utils import disable_gradient_checkpointing

from enginefleet.api.errors import TrainerFencedError, UnsupportedError, VersionConflictError
from enginefleet.client.blocking import Fleet
from enginefleet.client.experience import Experience
from enginefleet.integrations.trl import settings
from enginefleet.weights.naming import Pairs

_PROBED_TOKENS = 256
"""The probe holds all logits of this many tokens."""
_NEVER = -1


def attach(trainer: GRPOTrainer, fleet: Fleet) -> None:
    """From now on the trainer samples from the fleet, and publishes each step's weights before it does.

    With several processes, each makes this call with a `Fleet` of its own.
    """
    settings.check(trainer)
    backend = _Backend(trainer, fleet)
    trainer.vllm_generation, trainer._last_loaded_step = backend, _NEVER
    # In TRL's own two modes, processes wait for each other in every turn of the tool loop.
    trainer.use_vllm, trainer.vllm_mode = True, "fleet"
    trainer.add_callback(backend)


class _Backend(TrainerCallback):  # type: ignore[misc]
    """TRL calls `sync_weights`, `generate` for each turn, and `sleep`, in every process."""

    def __init__(self, trainer: GRPOTrainer, fleet: Fleet) -> None:
        self._trainer = trainer
        self._fleet = fleet
        self._sampling = settings.sampling(trainer.args, trainer.eos_token_ids)
        self._serial: int | None = None
        self._probed: Experience | None = None

    def on_train_begin(self, *_: object, **__: object) -> None:
        """A checkpoint may have been loaded, whose step is by chance the last one published."""
        self._trainer._last_loaded_step = _NEVER

    def on_train_end(self, args: GRPOConfig, state: TrainerState, _: TrainerControl, **__: object) -> None:
        is_best = args.load_best_model_at_end and state.best_model_checkpoint
        self._publish(state.best_global_step if is_best else state.global_step)
        self._trainer._last_loaded_step = state.global_step

    def sync_weights(self) -> None:
        self._publish(self._trainer.state.global_step)

    def generate(
        self, prompts: list[list[int]], images: object, **_: object
    ) -> tuple[list[list[int]], list[list[int]], list[list[list[float]]], None, None]:
        """TRL repeats a prompt for each sample. The client joins equal ones, and samples each anew."""
        if images:
            raise UnsupportedError("a GRPOTrainer cannot send images to a fleet")
        samples = [sample for (sample,) in self._fleet.generate(prompts, **self._sampling)]
        serials = {serial for sample in samples if not sample.fallback for serial in sample.serials}
        if foreign := serials - {self._serial}:
            raise TrainerFencedError(
                f"the fleet sampled from serial {max(foreign)}, but this trainer's weights are serial "
                f"{self._serial}; something else has changed the fleet's version"
            )
        self._probed = self._probed or next(iter(samples), None)
        logprobs = [[[each] for each in _logprobs(sample)] for sample in samples]
        return prompts, [sample.reply for sample in samples], logprobs, None, None

    def sleep(self) -> None:
        """The rollout is over. TRL's own figures for the gap need its correction, and so temperature 1."""
        if sample := self._probed:
            self._probed = None
            self._trainer._log_metric("fleet/logprob_gap", self._gap(sample))

    def _publish(self, version: int) -> None:
        model = self._trainer.accelerator.unwrap_model(self._trainer.model, keep_torch_compile=False)
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        publish = partial(
            self._fleet.publish,
            model,
            version=version,
            convert=partial(_as_saved, base),
            process_group=dist.group.WORLD,
        )
        try:
            self._serial = publish().serial
        except VersionConflictError:  # A resumed run, a new one, or the best checkpoint.
            self._serial = publish(rewind=True).serial

    @torch.no_grad()
    def _gap(self, sample: Experience) -> float:
        trainer, start = self._trainer, sample.prompt_length
        tokens = torch.tensor(sample.tokens[: start + _PROBED_TOKENS], device=trainer.accelerator.device)
        count = len(tokens) - start
        with (
            disable_gradient_checkpointing(trainer.model, trainer.args.gradient_checkpointing_kwargs),
            trainer.accelerator.autocast(),
        ):
            logits = trainer.model(input_ids=tokens[None, :-1], logits_to_keep=count, use_cache=False).logits
        own = -torch.nn.functional.cross_entropy(logits[0, -count:].float(), tokens[start:], reduction="none")
        return float((own.cpu() - torch.tensor(_logprobs(sample)[:count])).abs().mean())


def _logprobs(sample: Experience) -> list[float]:
    if sample.logprobs is None:
        raise UnsupportedError("TRL needs the logprobs of its samples, and this fleet gives none")
    return sample.logprobs


def _as_saved(model: Any, name: str, tensor: torch.Tensor) -> Pairs:
    """transformers renames and fuses some tensors as it loads them."""
    saved: dict[str, torch.Tensor] = revert_weight_conversion(model, {name: tensor})
    return saved.items()
