apiVersion: enginefleet.io/v1alpha1
kind: EngineFleet
metadata: {name: policy, namespace: training}
spec:
  replicas: 2
  model: {source: "pvc://models/base", dtype: bfloat16, maxModelLen: 2048}
  engine:
    type: vllm
    args: [--max-num-seqs, "8"]
    env: [{name: A, value: b}]
    podTemplate:
      metadata: {labels: {team: a}}
      spec:
        tolerations: [{key: a, operator: Exists}]
        volumes: [{name: extra, emptyDir: {}}]
        initContainers: [{name: before, image: a}]
        containers:
          - name: engine
            env: [{name: C, value: d}]
            volumeMounts: [{name: extra, mountPath: /extra}]
            resources: {limits: {memory: 80Gi}}
  bundle: {tensorParallel: 8, pipelineParallel: 2, gpusPerNode: 8, memory: 64Gi, cpu: "8", disk: 500Gi}
  sync: {method: delta, store: {resources: {requests: {cpu: 1}}}}
  placement: {policy: Spread, gang: {scheduler: volcano}}
  gateway:
    replicas: 2
    resources: {requests: {memory: 1Gi}}
    podTemplate: {spec: {containers: [{name: gateway, env: [{name: E, value: f}]}]}}
