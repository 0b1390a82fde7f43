"""Why settings are left out."""

from collections.abc import Iterable

_TRAINER = "the trainer's and its workflows' own"
_REQUEST = "pass these with each request"
_PLACED = "Kubernetes places the pods"

# By the last part of a setting's path.
_REASONS = {
    key: reason
    for keys, reason in {
        "project group checkpoint_root_dir continue_from_checkpoint ignore_validator_suggestions algorithm "
        "data_processor buffer trainer monitor service log critic_model_path runner_per_model runner_num "
        "runner_prepare_concurrency runner_prepare_max_retries runner_state_report_interval max_timeout "
        "max_retry_times concurrent_mode max_repeat_times_per_runner eval_interval eval_on_startup db_url "
        "bench_on_latest_checkpoint over_rollout dynamic_timeout max_inflight_batches "
        "enable_history": _TRAINER,
        "temperature top_p top_k logprobs repetition_penalty ignore_eos max_prompt_tokens "
        "max_response_tokens min_response_tokens enable_prompt_truncation": _REQUEST,
        "node_num ray_address ray_namespace nnodes node_rank cuda_visible_devices": _PLACED,
        "sync_style sync_interval sync_offset explorer_sync_interval trainer_sync_interval "
        "wait_for_checkpoint": "the trainer decides when to publish",
        "seed base_port use_v1 group_name weight_sync_buffer_size": "set by enginefleet",
        "api_key enable_openai_api proxy_port listen_address service_status_check_interval "
        "min_running_model_num": "the gateway serves the OpenAI API, with tokens of its own",
        "lora_configs fully_sharded_loras max_cpu_loras enable_lora enable_runtime_lora_updating "
        "lora_modules lora_kwargs": "publish merges an adapter in training; saved ones go in spec.lora",
        "chat_template custom_chat_template chat_template_path": "save it with the checkpoint's tokenizer",
        "env_vars": "values may be secrets; put what the engines need in spec.engine.env",
        "stages": "only the top level is imported, without a stage's own mode or explorer",
        "name": "fleets are named after the run, or --name",
    }.items()
    for key in keys.split()
}
_OTHERWISE = "unused with this engine type, overridden, or misspelt"


def omissions(left_out: Iterable[tuple[str, str | None]]) -> list[str]:
    """One line for each reason."""
    paths: dict[str, list[str]] = {}
    for path, reason in left_out:
        paths.setdefault(reason or _REASONS.get(path.rpartition(".")[2], _OTHERWISE), []).append(path)
    return [f"{_joined(each)}: {reason}" for reason, each in paths.items()]


def _joined(paths: list[str]) -> str:
    keys: dict[str, list[str]] = {}
    for path in paths:
        parent, dot, key = path.rpartition(".")
        keys.setdefault(parent + dot, []).append(key)
    return ", ".join(
        f"{parent}{{{', '.join(each)}}}" if parent and len(each) > 1 else parent + ", ".join(each)
        for parent, each in keys.items()
    )
