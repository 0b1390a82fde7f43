apiVersion: v2
name: enginefleet
description: An operator for vLLM, SGLang and TensorRT-LLM fleets whose weights change while they serve
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.31.0-0"
