name: run
mode: both
model:
  model_path: /models/policy
  max_model_len: 4096
  max_prompt_tokens: 3072
  max_response_tokens: 1024
  rope_theta: 10000
  rope_scaling: {rope_type: yarn, factor: 2.0}
  lora_configs: [{name: one, lora_rank: 8}]
cluster: {node_num: 2, gpu_per_node: 8}
explorer:
  rollout_model:
    engine_type: vllm
    engine_num: 2
    tensor_parallel_size: 2
    data_parallel_size: 2
    dtype: bfloat16
    gpu_memory_utilization: 0.8
    enforce_eager: true
    seed: 1
    tool_call_parser: hermes
    chat_template: "{{ messages }}"
  auxiliary_models:
    - {name: judge, model_path: "${model.model_path}", engine_type: sglang, tensor_parallel_size: 4}
    - engine_type: external
      model_path: large
      external_model_config: {model_name: large, base_url_env: JUDGE_URL, api_key_env: JUDGE_KEY}
synchronizer: {sync_method: nccl, sync_timeout: 1200}
