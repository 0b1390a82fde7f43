# Two vLLM engines that take a trainer's weights. For SGLang, change engine.type.
apiVersion: enginefleet.io/v1alpha1
kind: EngineFleet
metadata:
  name: policy
spec:
  replicas: 2
  model:
    source: hf://HuggingFaceTB/SmolLM2-135M-Instruct
    dtype: bfloat16
    maxModelLen: 2048
  engine:
    type: vllm
  bundle:
    device: cpu  # Leave this out on a cluster with GPUs.
  sync:
    method: delta  # The default. With nccl, the trainer broadcasts all weights instead.
