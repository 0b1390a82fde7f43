"""What a GRPOTrainer's settings mean for a fleet. Each is passed on, or refused by name."""

from importlib.metadata import version
from typing import Any, cast

from trl import GRPOConfig, GRPOTrainer
from trl.distributed import DistributedBackend

from enginefleet.api.errors import InvalidRequestError, UnsupportedError
from enginefleet.api.generation import GenerateRequest
from enginefleet.client.options import Generating, validated

_SUPPORTED = "1.21."
_OPTIONS = {
    "allowed_token_ids",
    "bad_words",
    "frequency_penalty",
    "ignore_eos",
    "json_schema",
    "logit_bias",
    "max_tokens",
    "min_p",
    "min_tokens",
    "presence_penalty",
    "regex",
    "repetition_penalty",
    "stop",
    "stop_token_ids",
    "top_k",
    "top_p",
}
_FROM_TRANSFORMERS = {
    "bad_words_ids": "bad_words",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
}
_REASONS = {
    "seed": "all groups would draw the same random numbers at every step",
    "temperature": "the loss would not know of it, so set GRPOConfig.temperature",
}


def check(trainer: GRPOTrainer) -> None:
    if not isinstance(trainer, GRPOTrainer):
        raise UnsupportedError(f"a fleet attaches to a GRPOTrainer, not to a {type(trainer).__name__}")
    if not (release := version("trl")).startswith(_SUPPORTED):
        raise UnsupportedError(f"TRL {release} is not supported; install {_SUPPORTED}x")
    if trainer.use_vllm:
        raise InvalidRequestError(
            "this trainer has a fleet already, or use_vllm=True, which must be left out"
        )
    if trainer.rollout_func:
        raise UnsupportedError("a rollout_func would generate past the fleet's checks; leave it out")
    sharding, parallel = DistributedBackend(trainer.accelerator), trainer.accelerator.parallelism_config
    for name, used in {
        "DeepSpeed ZeRO-3": sharding.is_zero3,
        "FSDP1": sharding.fsdp_version == 1,
        "tensor parallelism": parallel and parallel.tp_enabled,
    }.items():
        if used:
            raise UnsupportedError(f"a trainer with {name} cannot use a fleet; use DDP or FSDP2")
    _check_correction(trainer.args)


def _check_correction(config: GRPOConfig) -> None:
    corrects = config.vllm_importance_sampling_correction
    for used, remedy in [
        (corrects, "vllm_importance_sampling_correction=False"),
        (config.off_policy_mask_threshold is not None, "off_policy_mask_threshold=None"),
    ]:
        if used and config.temperature != 1:
            raise InvalidRequestError(
                f"temperature={config.temperature} needs {remedy}: the fleet's logprobs are those before "
                "temperature, and TRL would compare them with its own after it"
            )
    if corrects and config.loss_type == "vespo" and "token" not in config.vllm_importance_sampling_mode:
        raise InvalidRequestError(
            "loss_type='vespo' needs vllm_importance_sampling_mode 'token_truncate' or 'token_mask'"
        )


def sampling(config: GRPOConfig, eos: list[int]) -> Generating:
    options: dict[str, Any] = {
        "max_tokens": config.max_completion_length,
        "temperature": config.temperature,
        "top_p": config.top_p,
        "top_k": config.top_k,
        "min_p": config.min_p or 0.0,
        "repetition_penalty": config.repetition_penalty,
        "regex": config.vllm_structured_outputs_regex,
        "stop_token_ids": eos,
    }
    for given, value in (config.generation_kwargs or {}).items():
        if (name := _FROM_TRANSFORMERS.get(given, given)) not in _OPTIONS:
            reason = _REASONS.get(name, f"it takes {', '.join(sorted(_OPTIONS))}")
            raise InvalidRequestError(f"a fleet does not take generation_kwargs[{given!r}]: {reason}")
        options[name] = [value] if name == "stop" and isinstance(value, str) else value
    if options["top_k"] in (0, -1):  # Both mean all tokens, to transformers and to vLLM.
        options["top_k"] = None
    request = validated(GenerateRequest, prompt=[0], **options)
    # All of them, or the Fleet's own defaults would change the samples behind the loss's back.
    fields = request.model_dump(exclude={"prompt"}, by_alias=False)
    return cast(Generating, fields | {"share_samples": False, "partial": False})
