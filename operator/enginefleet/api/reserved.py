"""The arguments and variables of an engine that are not the user's to set."""

from collections.abc import Iterator

from enginefleet.api.engine import EngineSpec

_AGENT = "the agent"
_SOURCE = "spec.model.source"
_PARALLEL = "spec.bundle"

FLAGS: dict[str, dict[str, str]] = {
    "vllm": {
        "model tokenizer load-format hf-config-path": _SOURCE,
        "served-model-name": "metadata.name",
        "dtype": "spec.model.dtype",
        "enable-lora max-lora-rank lora-modules": "spec.lora",
        "max-model-len": "spec.model.maxModelLen",
        "tensor-parallel-size tp pipeline-parallel-size pp data-parallel-* dp dpn dpr dpl dpa dpp dpb "
        "dph dpe dpm enable-expert-parallel ep prefill-context-parallel-size pcp "
        "nnodes n node-rank r": _PARALLEL,
        "host port uds api-key ssl-* config grpc headless master-addr master-port seed worker-cls "
        "distributed-executor-backend api-server-count asc logprobs-mode enable-scale-out "
        "max-logprobs kv-transfer-config weight-transfer-config": _AGENT,
    },
    "sglang": {
        "model-path tokenizer-path load-format": _SOURCE,
        "served-model-name": "metadata.name",
        "dtype": "spec.model.dtype",
        "enable-lora max-lora-rank lora-paths": "spec.lora",
        "context-length": "spec.model.maxModelLen",
        "tp-size tensor-parallel-size pp-size pipeline-parallel-size dp-size data-parallel-size attn-dp-size "
        "attention-data-parallel-size ep-size expert-parallel-size nnodes node-rank device": _PARALLEL,
        "host port api-key admin-api-key ssl-* config grpc-mode dist-init-addr nccl-init-addr random-seed "
        "weight-version skip-tokenizer-init disaggregation-mode incremental-streaming-output "
        "enable-custom-logit-processor "
        "enable-dp-attention-local-control-broadcast": _AGENT,
    },
    "trtllm": {
        "tokenizer backend": _SOURCE,
        "served-model-name": "metadata.name",
        "max-seq-len": "spec.model.maxModelLen",
        "tp-size tensor-parallel-size pp-size pipeline-parallel-size ep-size moe-expert-parallel-size "
        "enable-attention-dp gpus-per-node": _PARALLEL,
        "max-batch-size max-num-tokens max-beam-width enable-chunked-prefill": "spec.engine.trtllm",
        "host port grpc config extra-llm-api-options telemetry": _AGENT,
    },
}
"""By engine: flags without their dashes, and what sets them."""

VARIABLES = (
    "ENGINEFLEET_",
    "DO_NOT_TRACK",
    "HF_HUB_DISABLE_TELEMETRY",
    "HF_HUB_OFFLINE",
    "SGLANG_ADMIN_API_KEY",
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION",
    "SGLANG_HOST_IP",
    "SGLANG_PLUGINS",
    "SGLANG_RETURN_ORIGINAL_LOGPROB",
    "TRTLLM_NO_USAGE_STATS",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING",
    "VLLM_API_KEY",
    "VLLM_HOST_IP",
    "VLLM_MAX_BAD_WORDS_TOTAL_TOKENS",
    "VLLM_MAX_NUM_BAD_WORDS",
    "VLLM_NO_USAGE_STATS",
    "VLLM_PLUGINS",
    "VLLM_SERVER_DEV_MODE",
)


def argument_clashes(engine: EngineSpec) -> Iterator[str]:
    for word in engine.args:
        flag = word.partition("=")[0]
        if flag.startswith("-") and (owner := owner_of(engine.type, flag)):
            yield f"spec.engine.args: {flag} is set by {owner}"


def owner_of(engine: str, flag: str) -> str | None:
    """The parsers also take underscores, negations, dotted keys, and any start of a long flag."""
    given = flag.lstrip("-").partition(".")[0].replace("_", "-").removeprefix("no-")
    spellings = {given, given.replace("disable-", "enable-", 1)}
    may_be_cut = flag.startswith("--") and engine != "trtllm"
    for names, owner in FLAGS.get(engine, {}).items():
        for name in names.split():
            if name in spellings or (may_be_cut and name.startswith(given)):
                return owner
            if name.endswith("*") and given.startswith(name[:-1]):
                return owner
    return None
