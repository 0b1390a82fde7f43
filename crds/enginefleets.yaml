# Written by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: enginefleets.enginefleet.io
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: enginefleet.io
  scope: Namespaced
  names:
    kind: EngineFleet
    plural: enginefleets
    singular: enginefleet
    shortNames:
    - fleet
    categories:
    - enginefleet-all
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.replicas
        statusReplicasPath: .status.replicas
        labelSelectorPath: .status.selector
    additionalPrinterColumns:
    - name: Engine
      type: string
      jsonPath: .spec.engine.type
    - name: Desired
      type: integer
      jsonPath: .spec.replicas
    - name: Serving
      type: integer
      jsonPath: .status.readyReplicas
    - name: Version
      type: integer
      jsonPath: .status.version
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Reason
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].reason
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Message
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].message
      priority: 1
    schema:
      openAPIV3Schema:
        description: A set of identical inference engines behind one gateway.
        required:
        - spec
        type: object
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            required:
            - model
            - engine
            type: object
            x-kubernetes-validations:
            - fieldPath: .model.source
              message: must be hf://ORG/MODEL[@REVISION], s3://BUCKET/PATH, gs://BUCKET/PATH, pvc://CLAIM/PATH or
                file:///ABSOLUTE/PATH
              rule: self.engine.type == 'external' || self.model.source.matches('^(hf://[\\w.-]+(/[\\w.-]+)?(@[\\w./-]+)?|file:///[^[:cntrl:]]+|(s3|gs|pvc)://[\\w.-]+(/[^[:cntrl:]]*)?)$')
            - fieldPath: .model.source
              message: must be an http:// or https:// URL, with no password or query, for an external model
              rule: self.engine.type != 'external' || self.model.source.matches('^https?://[^/?#@[:space:]]+(/[^?#[:space:]]*)?$')
            - fieldPath: .sync.waitForRollout
              message: cannot be set with method none, which takes no rollout
              rule: '!(self.sync.waitForRollout && has(self.sync.method) && self.sync.method == ''none'')'
            - fieldPath: .sync.method
              message: must be restart or none for engine type trtllm
              rule: self.engine.type != 'trtllm' || !has(self.sync.method) || self.sync.method in ['restart', 'none']
            - fieldPath: .sync.method
              message: must be none for engine type external
              rule: self.engine.type != 'external' || !has(self.sync.method) || self.sync.method in ['none', 'none']
            - fieldPath: .lora
              message: needs engines of one pod each
              rule: '!has(self.lora) || (self.engine.type != ''external'' && self.bundle.tensorParallel * self.bundle.pipelineParallel
                <= self.bundle.gpusPerNode)'
            - fieldPath: .bundle.tensorParallel
              message: 'times pipelineParallel must fit one node, or fill whole nodes: see gpusPerNode'
              rule: self.bundle.tensorParallel * self.bundle.pipelineParallel <= self.bundle.gpusPerNode || (self.bundle.tensorParallel
                * self.bundle.pipelineParallel) % self.bundle.gpusPerNode == 0
            - fieldPath: .bundle.tensorParallel
              message: times pipelineParallel must not need more than 256 nodes
              rule: (self.bundle.tensorParallel * self.bundle.pipelineParallel / self.bundle.gpusPerNode) <= 256
            - fieldPath: .bundle.dataParallel
              message: must be 1 for a vLLM engine that spans nodes; use replicas
              rule: self.engine.type != 'vllm' || self.bundle.dataParallel == 1 || self.bundle.tensorParallel *
                self.bundle.pipelineParallel * self.bundle.dataParallel <= self.bundle.gpusPerNode
            - fieldPath: .bundle.dataParallel
              message: must divide tensorParallel in SGLang
              rule: self.engine.type != 'sglang' || self.bundle.tensorParallel % self.bundle.dataParallel == 0
            - fieldPath: .bundle.pipelineParallel
              message: must divide the number of nodes in SGLang, or be a multiple of it
              rule: self.engine.type != 'sglang' || self.bundle.tensorParallel * self.bundle.pipelineParallel <=
                self.bundle.gpusPerNode || (self.bundle.tensorParallel * self.bundle.pipelineParallel / self.bundle.gpusPerNode)
                % self.bundle.pipelineParallel == 0 || self.bundle.pipelineParallel % (self.bundle.tensorParallel
                * self.bundle.pipelineParallel / self.bundle.gpusPerNode) == 0
            - fieldPath: .bundle.tensorParallel
              message: 'times pipelineParallel must not exceed gpusPerNode: TensorRT-LLM runs in one pod'
              rule: self.engine.type != 'trtllm' || self.bundle.tensorParallel * self.bundle.pipelineParallel <=
                self.bundle.gpusPerNode
            - fieldPath: .bundle.dataParallel
              message: must be 1 or equal tensorParallel in TensorRT-LLM
              rule: self.engine.type != 'trtllm' || self.bundle.dataParallel == 1 || self.bundle.dataParallel ==
                self.bundle.tensorParallel
            - fieldPath: .bundle.device
              message: must be gpu for TensorRT-LLM
              rule: self.engine.type != 'trtllm' || self.bundle.device == 'gpu'
            description: What the fleet should be.
            properties:
              replicas:
                description: The number of engines. `kubectl scale` sets it too.
                maximum: 10000
                minimum: 0
                type: integer
                format: int64
                default: 1
              model:
                required:
                - source
                type: object
                description: What to serve.
                properties:
                  source:
                    description: 'The checkpoint that is version 0: `hf://`, `s3://`, `gs://`, `pvc://` or `file://`.
                      For an external model, its URL up to and including `/v1`.'
                    maxLength: 1024
                    type: string
                  dtype:
                    description: The type to serve in. `auto` leaves the choice to the engine, which reads the model's
                      config.
                    enum:
                    - auto
                    - bfloat16
                    - float16
                    - float32
                    type: string
                    default: auto
                  maxModelLen:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: The most tokens in a prompt and its reply together. By default, the model's own
                      limit.
                    format: int64
                  volumes:
                    description: Volumes that hold `file://` sources. Their claims can also be named in `pvc://`
                      sources.
                    items:
                      required:
                      - path
                      type: object
                      x-kubernetes-validations:
                      - message: needs either claimName or hostPath
                        rule: has(self.claimName) != has(self.hostPath)
                      properties:
                        claimName:
                          maxLength: 253
                          pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                          type: string
                          description: A PersistentVolumeClaim in the fleet's namespace.
                        hostPath:
                          maxLength: 1024
                          pattern: ^/[^:]+$
                          type: string
                          description: A folder of the node.
                        path:
                          description: Where the volume appears in the engine's container, read-only.
                          maxLength: 1024
                          pattern: ^/[^:]+$
                          type: string
                    maxItems: 16
                    type: array
                  tokenSecret:
                    required:
                    - name
                    type: object
                    description: A Hugging Face token, for private and gated models.
                    properties:
                      name:
                        description: A Secret in the fleet's namespace.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                      key:
                        description: The entry of it.
                        maxLength: 253
                        pattern: ^[\w.-]+$
                        type: string
                        default: token
                  credentialsSecret:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                    description: A Secret with the keys, endpoint and CA for `s3://` and `gs://` sources. Its values
                      may change live.
                  cache:
                    type: object
                    x-kubernetes-validations:
                    - message: needs either claimName or hostPath
                      rule: has(self.claimName) != has(self.hostPath)
                    description: Where engine pods keep what they download from the hub. A claim must allow many
                      writers.
                    properties:
                      claimName:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                        description: A PersistentVolumeClaim in the fleet's namespace.
                      hostPath:
                        maxLength: 1024
                        pattern: ^/[^:]+$
                        type: string
                        description: A folder of the node.
              engine:
                required:
                - type
                type: object
                x-kubernetes-validations:
                - fieldPath: .trtllm
                  message: needs type trtllm
                  rule: '!has(self.trtllm) || self.type == ''trtllm'''
                - fieldPath: .external
                  message: needs type external
                  rule: '!has(self.external) || self.type == ''external'''
                - fieldPath: .type
                  message: cannot be changed to or from external; make another fleet
                  rule: (self.type == 'external') == (oldSelf.type == 'external')
                description: What serves it.
                properties:
                  type:
                    description: The inference server to run. `external` runs none.
                    enum:
                    - vllm
                    - sglang
                    - trtllm
                    - external
                    type: string
                  image:
                    maxLength: 512
                    pattern: ^\S+$
                    type: string
                    description: The engine's image with enginefleet installed. By default, the operator's choice.
                  args:
                    description: More arguments for the engine's command line, one word each.
                    items:
                      maxLength: 8192
                      type: string
                    maxItems: 256
                    type: array
                  env:
                    description: More variables for the engine's container.
                    items:
                      required:
                      - name
                      type: object
                      properties:
                        name:
                          description: The variable's name.
                          maxLength: 253
                          pattern: ^[A-Za-z_][\w.-]*$
                          type: string
                        value:
                          maxLength: 32768
                          type: string
                          description: Its value, as in a pod.
                        valueFrom:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                          description: Where its value comes from, as in a pod.
                    maxItems: 128
                    type: array
                  podTemplate:
                    type: object
                    description: Additions to each engine pod.
                    properties:
                      metadata:
                        type: object
                        description: Labels and annotations.
                        properties:
                          labels:
                            additionalProperties:
                              type: string
                            description: Added to the pod's.
                            maxProperties: 64
                            type: object
                          annotations:
                            additionalProperties:
                              type: string
                            description: Added to the pod's.
                            maxProperties: 64
                            type: object
                        default: {}
                      spec:
                        description: Any fields of a pod's spec, such as `nodeSelector`, `tolerations`, `volumes`
                          and `containers`.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                  trtllm:
                    type: object
                    description: Settings of TensorRT-LLM.
                    properties:
                      maxBatchSize:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: The most requests in a step, and the most prompts in a request.
                        format: int64
                      maxInputLen:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: The most tokens in a prompt, its BOS included. Chat requests are not checked.
                        format: int64
                      maxNumTokens:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: The most tokens in a step. Without `chunkedContext`, no prompt can be longer.
                        format: int64
                      beamWidth:
                        description: Above 1, every request is a beam search of this width, and `n` says how many
                          beams it gets.
                        maximum: 1024
                        minimum: 1
                        type: integer
                        format: int64
                        default: 1
                      chunkedContext:
                        description: Prefill long prompts over several steps.
                        type: boolean
                        default: false
                      kvCacheTokens:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: The most tokens in the KV cache.
                        format: int64
                  external:
                    type: object
                    description: Settings of an external model.
                    properties:
                      model:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: The provider's name for the model. By default, the fleet's name.
                      keySecret:
                        required:
                        - name
                        type: object
                        description: The provider's API key, if it needs one.
                        properties:
                          name:
                            description: A Secret in the fleet's namespace.
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                            type: string
                          key:
                            description: The entry of it.
                            maxLength: 253
                            pattern: ^[\w.-]+$
                            type: string
                            default: token
              bundle:
                type: object
                description: One engine's share of the hardware.
                properties:
                  device:
                    description: What the engine computes on. `cpu` is for trying things out and for tests.
                    enum:
                    - gpu
                    - cpu
                    type: string
                    default: gpu
                  tensorParallel:
                    description: The number of GPUs that each layer is split across.
                    maximum: 1024
                    minimum: 1
                    type: integer
                    format: int64
                    default: 1
                  pipelineParallel:
                    description: The number of stages that the layers are divided into.
                    maximum: 128
                    minimum: 1
                    type: integer
                    format: int64
                    default: 1
                  dataParallel:
                    description: In vLLM, copies of the model. In the others, copies of its attention, within the
                      same GPUs.
                    maximum: 1024
                    minimum: 1
                    type: integer
                    format: int64
                    default: 1
                  expertParallel:
                    description: Give each GPU whole experts, instead of a part of each. This takes no more GPUs.
                    type: boolean
                    default: false
                  gpusPerNode:
                    description: The number of GPUs that a node has. An engine that needs more spans pods.
                    maximum: 1024
                    minimum: 1
                    type: integer
                    format: int64
                    default: 8
                  accelerator:
                    description: The resource that stands for one GPU.
                    maxLength: 317
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?/[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?$
                    type: string
                    default: nvidia.com/gpu
                  cpu:
                    maxLength: 20
                    pattern: ^[0-9]+(\.[0-9]+|m)?$
                    type: string
                    description: The cores to request for each pod, as a string. By default, one for each GPU and
                      one more.
                  memory:
                    maxLength: 20
                    pattern: ^[0-9]+(\.[0-9]+)?([KMGTP]i|[kMGTP])?$
                    type: string
                    description: The memory to request for each pod. By default, 8Gi for each GPU.
                  disk:
                    maxLength: 20
                    pattern: ^[0-9]+(\.[0-9]+)?([KMGTP]i|[kMGTP])?$
                    type: string
                    description: 'The ephemeral storage to request for each pod: three times the checkpoint is enough.'
                  sharedMemory:
                    maxLength: 20
                    pattern: ^[0-9]+(\.[0-9]+)?([KMGTP]i|[kMGTP])?$
                    type: string
                    description: A limit on `/dev/shm`. By default it may use all of the pod's memory.
                  rdma:
                    required:
                    - resource
                    type: object
                    description: Network devices for NCCL. The engine's container also gets the capability `IPC_LOCK`.
                    properties:
                      resource:
                        description: The device plug-in's resource, such as `rdma/hca_shared_devices_a` or `vpc.amazonaws.com/efa`.
                        maxLength: 317
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?/[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?$
                        type: string
                      count:
                        description: How many of it each pod gets.
                        maximum: 1024
                        minimum: 1
                        type: integer
                        format: int64
                        default: 1
                default:
                  device: gpu
                  tensorParallel: 1
                  pipelineParallel: 1
                  dataParallel: 1
                  expertParallel: false
                  gpusPerNode: 8
                  accelerator: nvidia.com/gpu
              sync:
                type: object
                description: How the weights change.
                properties:
                  method:
                    description: How weights change. `delta` and `nccl` take a trainer's, and all but `none` take
                      rollouts. By default `delta`, but `restart` for TensorRT-LLM and `none` for an external model.
                    enum:
                    - delta
                    - nccl
                    - checkpoint
                    - restart
                    - none
                    type: string
                  store:
                    type: object
                    description: Where method `delta` keeps the served version.
                    properties:
                      resources:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        description: Its container's requests and limits. By default, it requests 50m of CPU and
                          128Mi.
                      podTemplate:
                        type: object
                        description: Additions to the pod.
                        properties:
                          metadata:
                            type: object
                            description: Labels and annotations.
                            properties:
                              labels:
                                additionalProperties:
                                  type: string
                                description: Added to the pod's.
                                maxProperties: 64
                                type: object
                              annotations:
                                additionalProperties:
                                  type: string
                                description: Added to the pod's.
                                maxProperties: 64
                                type: object
                            default: {}
                          spec:
                            description: Any fields of a pod's spec, such as `nodeSelector`, `tolerations`, `volumes`
                              and `containers`.
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                      claimName:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                        description: A PersistentVolumeClaim on which the weights outlast every pod. By default,
                          the pod's own disk.
                    default: {}
                  verifySeconds:
                    description: How long each engine waits between two full checks of its live weights.
                    maximum: 86400
                    minimum: 1
                    type: integer
                    format: int64
                    default: 600
                  inFlight:
                    description: 'What an update does to running requests: they go on under the new weights, finish
                      first, or fail.'
                    enum:
                    - keep
                    - drain
                    - abort
                    type: string
                    default: keep
                  waitForRollout:
                    description: Serve nothing until the fleet has a ModelRollout, instead of starting with `model.source`.
                    type: boolean
                    default: false
                  timeoutSeconds:
                    description: The longest that fetching a checkpoint, draining an engine or starting one may
                      take.
                    maximum: 86400
                    minimum: 1
                    type: integer
                    format: int64
                    default: 1800
                default:
                  store: {}
                  verifySeconds: 600
                  inFlight: keep
                  waitForRollout: false
                  timeoutSeconds: 1800
              lora:
                type: object
                description: Serve LoRA adapters on top of the model.
                properties:
                  maxRank:
                    description: No adapter may have a higher rank.
                    enum:
                    - 8
                    - 16
                    - 32
                    - 64
                    - 128
                    - 256
                    type: integer
                    format: int64
                    default: 64
                  adapters:
                    description: They are loaded, replaced and removed while the engines serve.
                    items:
                      required:
                      - name
                      - source
                      type: object
                      properties:
                        name:
                          description: What a request gives as its `model`, or as `adapter` in `generate`.
                          maxLength: 100
                          pattern: ^[A-Za-z0-9][A-Za-z0-9._/-]*$
                          type: string
                        source:
                          description: A folder as PEFT saves it.
                          maxLength: 1024
                          type: string
                          x-kubernetes-validations:
                          - message: must be hf://ORG/MODEL[@REVISION], s3://BUCKET/PATH, gs://BUCKET/PATH, pvc://CLAIM/PATH
                              or file:///ABSOLUTE/PATH
                            rule: self.matches('^(hf://[\\w.-]+(/[\\w.-]+)?(@[\\w./-]+)?|file:///[^[:cntrl:]]+|(s3|gs|pvc)://[\\w.-]+(/[^[:cntrl:]]*)?)$')
                        version:
                          description: Change it to have the same source read again.
                          minimum: 0
                          type: integer
                          format: int64
                          default: 0
                    maxItems: 32
                    type: array
                    x-kubernetes-list-map-keys:
                    - name
                    x-kubernetes-list-type: map
              placement:
                type: object
                x-kubernetes-validations:
                - fieldPath: .group
                  message: cannot be set with Kueue, to which each engine is a workload of its own
                  rule: '!(has(self.group) && has(self.gang) && self.gang.scheduler == ''kueue'')'
                description: Where the engines go.
                properties:
                  policy:
                    description: Whether engines prefer the nodes that the fleet already uses, or others.
                    enum:
                    - Pack
                    - Spread
                    type: string
                    default: Pack
                  topologyKey:
                    maxLength: 317
                    pattern: ^([a-z0-9.-]+/)?[\w.-]{1,63}$
                    type: string
                    description: A node label, such as a rack's. All pods of one engine get nodes with the same
                      value.
                  gang:
                    required:
                    - scheduler
                    type: object
                    description: The gang scheduler to use.
                    properties:
                      scheduler:
                        description: What admits an engine's pods, all or none.
                        enum:
                        - kueue
                        - volcano
                        type: string
                      queue:
                        description: Kueue's LocalQueue, or Volcano's Queue.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                        default: default
                      priorityClass:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                        description: Kueue's WorkloadPriorityClass, or the PriorityClass of Volcano's PodGroup.
                  group:
                    description: Other fleets of the namespace to be placed with, all or none. Each of them must
                      name the rest.
                    items:
                      maxLength: 253
                      pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                      type: string
                    maxItems: 16
                    type: array
                  timeoutSeconds:
                    description: How long an engine or a group may hold GPUs while some of its pods find no node.
                    maximum: 86400
                    minimum: 1
                    type: integer
                    format: int64
                    default: 300
                default:
                  policy: Pack
                  timeoutSeconds: 300
              lifecycle:
                type: object
                description: How engines are replaced.
                properties:
                  maxUnavailable:
                    description: How many serving engines a changed spec, or evictions, may take away at once.
                    maximum: 10000
                    minimum: 1
                    type: integer
                    format: int64
                    default: 1
                  maxRestarts:
                    maximum: 10000
                    minimum: 0
                    type: integer
                    description: After this many restarts in a row, a broken engine's pods are kept for debugging.
                      By default, never.
                    format: int64
                default:
                  maxUnavailable: 1
              gateway:
                type: object
                description: The fleet's one address.
                properties:
                  resources:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    description: Its container's requests and limits. By default, it requests 50m of CPU and 128Mi.
                  podTemplate:
                    type: object
                    description: Additions to the pod.
                    properties:
                      metadata:
                        type: object
                        description: Labels and annotations.
                        properties:
                          labels:
                            additionalProperties:
                              type: string
                            description: Added to the pod's.
                            maxProperties: 64
                            type: object
                          annotations:
                            additionalProperties:
                              type: string
                            description: Added to the pod's.
                            maxProperties: 64
                            type: object
                        default: {}
                      spec:
                        description: Any fields of a pod's spec, such as `nodeSelector`, `tolerations`, `volumes`
                          and `containers`.
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                  replicas:
                    description: The number of gateway pods. Each client address keeps to one of them.
                    maximum: 64
                    minimum: 1
                    type: integer
                    format: int64
                    default: 1
                  maxActive:
                    description: The most samples that one engine gets at once. Set it to its largest batch plus
                      a request's n.
                    maximum: 65536
                    minimum: 1
                    type: integer
                    format: int64
                    default: 256
                  maxWaiting:
                    description: The most requests that wait for an engine in one gateway pod.
                    maximum: 1048576
                    minimum: 1
                    type: integer
                    format: int64
                    default: 16384
                  tlsSecret:
                    maxLength: 253
                    pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                    type: string
                    description: A Secret with `tls.crt` and `tls.key`. The gateway then speaks only HTTPS, and
                      follows renewals.
                  service:
                    type: object
                    description: How the gateway is reached.
                    properties:
                      type:
                        description: The Service's type.
                        enum:
                        - ClusterIP
                        - NodePort
                        - LoadBalancer
                        type: string
                        default: ClusterIP
                      annotations:
                        additionalProperties:
                          type: string
                        description: For a cloud's load balancer.
                        maxProperties: 64
                        type: object
                    default:
                      type: ClusterIP
                  ingress:
                    required:
                    - host
                    type: object
                    description: An Ingress in front of the Service.
                    properties:
                      host:
                        description: The host name that trainers and clients use.
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                      className:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                        description: The IngressClass. By default, the cluster's.
                      tlsSecret:
                        maxLength: 253
                        pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                        type: string
                        description: A Secret with the host's certificate.
                      annotations:
                        additionalProperties:
                          type: string
                        description: For the ingress controller, which must allow large bodies and long requests.
                        maxProperties: 64
                        type: object
                default:
                  replicas: 1
                  maxActive: 256
                  maxWaiting: 16384
                  service:
                    type: ClusterIP
              tokens:
                type: object
                description: How tokens rotate.
                properties:
                  overlapSeconds:
                    description: How long each of the two steps of a rotation lasts. Kubelets must update a mounted
                      Secret sooner.
                    maximum: 2592000
                    minimum: 1
                    type: integer
                    format: int64
                    default: 300
                default:
                  overlapSeconds: 300
          status:
            type: object
            description: What the operator last saw.
            properties:
              observedGeneration:
                description: The generation that this status describes; -1 until the operator has seen the object.
                type: integer
                format: int64
                default: -1
              conditions:
                description: '`Ready`, `Reconciling` and `Stalled`.'
                items:
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - observedGeneration
                  - lastTransitionTime
                  type: object
                  properties:
                    type:
                      description: 'Ready: the spec is met. Reconciling: work goes on. Stalled: it needs a person.'
                      enum:
                      - Ready
                      - Reconciling
                      - Stalled
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      type: string
                    reason:
                      description: The cause, as one word.
                      type: string
                    message:
                      description: The cause, for people.
                      type: string
                    observedGeneration:
                      description: The generation that the condition describes.
                      type: integer
                      format: int64
                    lastTransitionTime:
                      description: When `status` last changed.
                      type: string
                type: array
              replicas:
                description: Engines whose pods exist and are not being deleted.
                type: integer
                format: int64
                default: 0
              readyReplicas:
                description: Engines that take requests.
                type: integer
                format: int64
                default: 0
              selector:
                type: string
                description: The label selector of the engines' pods, with only the leader of an engine that has
                  several.
              url:
                type: string
                description: The gateway's address inside the cluster.
              version:
                type: integer
                description: The version being served.
                format: int64
              weights:
                type: object
                description: The state of the weights.
                properties:
                  serial:
                    description: The last serial given out, or set aside for a trainer's next version.
                    type: integer
                    format: int64
                    default: 0
                  floor:
                    description: No engine below this serial may take a request.
                    type: integer
                    format: int64
                    default: 0
                  active:
                    description: The revision that the fleet serves.
                    required:
                    - version
                    - origin
                    - serial
                    type: object
                    properties:
                      version:
                        description: The user's number for these weights.
                        minimum: 0
                        type: integer
                        format: int64
                      origin:
                        description: 'Who asked: the fleet''s `model.source`, a declared rollout, a trainer, or
                          `lora.adapters`.'
                        enum:
                        - fleet
                        - rollout
                        - trainer
                        - adapter
                        type: string
                      source:
                        type: string
                        description: Where the checkpoint lies, unless a trainer sends it.
                      published:
                        required:
                        - id
                        - trainer
                        type: object
                        description: The publish that brought it.
                        properties:
                          id:
                            description: Identifies one call of `publish`, so that repeating it is harmless.
                            maxLength: 64
                            minLength: 1
                            type: string
                          trainer:
                            description: Identifies the client that published.
                            maxLength: 64
                            minLength: 1
                            type: string
                          digest:
                            pattern: ^[0-9a-f]{32}$
                            type: string
                            description: The content digest of the weights that the trainer sends.
                          source:
                            maxLength: 1024
                            type: string
                            description: Where the trainer has written a checkpoint, if it sends nothing.
                          rewind:
                            description: Whether the trainer went back to an earlier step.
                            type: boolean
                            default: false
                      serial:
                        description: Rises with every activation and is never reused, although version numbers may
                          be.
                        type: integer
                        format: int64
                      digest:
                        pattern: ^[0-9a-f]{32}$
                        type: string
                        description: The content digest of the whole checkpoint, once an engine has fetched it.
                      pinnedSource:
                        type: string
                        description: 'The source as it was resolved: a hub branch becomes its commit.'
                      restored:
                        description: The fleet has gone back to it from a version that was given up.
                        type: boolean
                        default: false
                      rewoundAt:
                        description: The serial with which a trainer last went back. No request from before it may
                          go on.
                        type: integer
                        format: int64
                        default: 0
                      commit:
                        required:
                        - method
                        - stallMicroseconds
                        type: object
                        description: How the engine that stood still the longest took it. Absent if all engines
                          started with it.
                        properties:
                          method:
                            description: Whether the changed elements were written in place, or all weights were
                              loaded.
                            enum:
                            - Swap
                            - Reload
                            type: string
                          stallMicroseconds:
                            description: How long that blocked the engine.
                            type: integer
                            format: int64
                          cause:
                            type: string
                            description: Why it could not swap.
                  target:
                    description: The revision on its way in.
                    required:
                    - version
                    - origin
                    - serial
                    type: object
                    properties:
                      version:
                        description: The user's number for these weights.
                        minimum: 0
                        type: integer
                        format: int64
                      origin:
                        description: 'Who asked: the fleet''s `model.source`, a declared rollout, a trainer, or
                          `lora.adapters`.'
                        enum:
                        - fleet
                        - rollout
                        - trainer
                        - adapter
                        type: string
                      source:
                        type: string
                        description: Where the checkpoint lies, unless a trainer sends it.
                      published:
                        required:
                        - id
                        - trainer
                        type: object
                        description: The publish that brought it.
                        properties:
                          id:
                            description: Identifies one call of `publish`, so that repeating it is harmless.
                            maxLength: 64
                            minLength: 1
                            type: string
                          trainer:
                            description: Identifies the client that published.
                            maxLength: 64
                            minLength: 1
                            type: string
                          digest:
                            pattern: ^[0-9a-f]{32}$
                            type: string
                            description: The content digest of the weights that the trainer sends.
                          source:
                            maxLength: 1024
                            type: string
                            description: Where the trainer has written a checkpoint, if it sends nothing.
                          rewind:
                            description: Whether the trainer went back to an earlier step.
                            type: boolean
                            default: false
                      serial:
                        description: Rises with every activation and is never reused, although version numbers may
                          be.
                        type: integer
                        format: int64
                      digest:
                        pattern: ^[0-9a-f]{32}$
                        type: string
                        description: The content digest of the whole checkpoint, once an engine has fetched it.
                      pinnedSource:
                        type: string
                        description: 'The source as it was resolved: a hub branch becomes its commit.'
                      restored:
                        description: The fleet has gone back to it from a version that was given up.
                        type: boolean
                        default: false
                      rewoundAt:
                        description: The serial with which a trainer last went back. No request from before it may
                          go on.
                        type: integer
                        format: int64
                        default: 0
                      commit:
                        required:
                        - method
                        - stallMicroseconds
                        type: object
                        description: How the engine that stood still the longest took it. Absent if all engines
                          started with it.
                        properties:
                          method:
                            description: Whether the changed elements were written in place, or all weights were
                              loaded.
                            enum:
                            - Swap
                            - Reload
                            type: string
                          stallMicroseconds:
                            description: How long that blocked the engine.
                            type: integer
                            format: int64
                          cause:
                            type: string
                            description: Why it could not swap.
                  phase:
                    enum:
                    - Staging
                    - Spreading
                    - Committing
                    - Fencing
                    type: string
                    description: How far the target has come.
                  abandoned:
                    description: What some engines serve while the fleet goes back.
                    required:
                    - version
                    - origin
                    - serial
                    type: object
                    properties:
                      version:
                        description: The user's number for these weights.
                        minimum: 0
                        type: integer
                        format: int64
                      origin:
                        description: 'Who asked: the fleet''s `model.source`, a declared rollout, a trainer, or
                          `lora.adapters`.'
                        enum:
                        - fleet
                        - rollout
                        - trainer
                        - adapter
                        type: string
                      source:
                        type: string
                        description: Where the checkpoint lies, unless a trainer sends it.
                      published:
                        required:
                        - id
                        - trainer
                        type: object
                        description: The publish that brought it.
                        properties:
                          id:
                            description: Identifies one call of `publish`, so that repeating it is harmless.
                            maxLength: 64
                            minLength: 1
                            type: string
                          trainer:
                            description: Identifies the client that published.
                            maxLength: 64
                            minLength: 1
                            type: string
                          digest:
                            pattern: ^[0-9a-f]{32}$
                            type: string
                            description: The content digest of the weights that the trainer sends.
                          source:
                            maxLength: 1024
                            type: string
                            description: Where the trainer has written a checkpoint, if it sends nothing.
                          rewind:
                            description: Whether the trainer went back to an earlier step.
                            type: boolean
                            default: false
                      serial:
                        description: Rises with every activation and is never reused, although version numbers may
                          be.
                        type: integer
                        format: int64
                      digest:
                        pattern: ^[0-9a-f]{32}$
                        type: string
                        description: The content digest of the whole checkpoint, once an engine has fetched it.
                      pinnedSource:
                        type: string
                        description: 'The source as it was resolved: a hub branch becomes its commit.'
                      restored:
                        description: The fleet has gone back to it from a version that was given up.
                        type: boolean
                        default: false
                      rewoundAt:
                        description: The serial with which a trainer last went back. No request from before it may
                          go on.
                        type: integer
                        format: int64
                        default: 0
                      commit:
                        required:
                        - method
                        - stallMicroseconds
                        type: object
                        description: How the engine that stood still the longest took it. Absent if all engines
                          started with it.
                        properties:
                          method:
                            description: Whether the changed elements were written in place, or all weights were
                              loaded.
                            enum:
                            - Swap
                            - Reload
                            type: string
                          stallMicroseconds:
                            description: How long that blocked the engine.
                            type: integer
                            format: int64
                          cause:
                            type: string
                            description: Why it could not swap.
                  spread:
                    required:
                    - step
                    - percent
                    type: object
                    description: While only some engines serve the target.
                    properties:
                      step:
                        description: The canary's step, from 0.
                        type: integer
                        format: int64
                      percent:
                        description: The share of the engines that are to serve the target.
                        type: integer
                        format: int64
                      paused:
                        description: They do, and the rollout waits.
                        type: boolean
                        default: false
                      pausedUntil:
                        type: string
                        description: Absent if it waits to be promoted.
                  failure:
                    required:
                    - reason
                    - message
                    type: object
                    description: Why the target cannot go on, or why the active revision cannot be served.
                    properties:
                      reason:
                        description: The cause, as one word.
                        type: string
                      message:
                        description: The cause, for people.
                        type: string
                  rejected:
                    required:
                    - intent
                    - failure
                    type: object
                    description: A version that is not tried again until the spec changes.
                    properties:
                      intent:
                        description: The version that was given up.
                        required:
                        - version
                        - origin
                        type: object
                        properties:
                          version:
                            description: The user's number for these weights.
                            minimum: 0
                            type: integer
                            format: int64
                          origin:
                            description: 'Who asked: the fleet''s `model.source`, a declared rollout, a trainer,
                              or `lora.adapters`.'
                            enum:
                            - fleet
                            - rollout
                            - trainer
                            - adapter
                            type: string
                          source:
                            type: string
                            description: Where the checkpoint lies, unless a trainer sends it.
                          published:
                            required:
                            - id
                            - trainer
                            type: object
                            description: The publish that brought it.
                            properties:
                              id:
                                description: Identifies one call of `publish`, so that repeating it is harmless.
                                maxLength: 64
                                minLength: 1
                                type: string
                              trainer:
                                description: Identifies the client that published.
                                maxLength: 64
                                minLength: 1
                                type: string
                              digest:
                                pattern: ^[0-9a-f]{32}$
                                type: string
                                description: The content digest of the weights that the trainer sends.
                              source:
                                maxLength: 1024
                                type: string
                                description: Where the trainer has written a checkpoint, if it sends nothing.
                              rewind:
                                description: Whether the trainer went back to an earlier step.
                                type: boolean
                                default: false
                      failure:
                        required:
                        - reason
                        - message
                        type: object
                        description: Why.
                        properties:
                          reason:
                            description: The cause, as one word.
                            type: string
                          message:
                            description: The cause, for people.
                            type: string
                      generation:
                        description: Of the rollout that asked for it.
                        type: integer
                        format: int64
                        default: 0
                  baseSource:
                    type: string
                    description: The `model.source` that is accounted for. When the spec names another, that one
                      is loaded.
                  templateSource:
                    type: string
                    description: The last source served. Published versions have its config, tokenizer and tensor
                      shapes.
                default:
                  serial: 0
                  floor: 0
              adapters:
                description: The state of each LoRA adapter.
                items:
                  required:
                  - name
                  type: object
                  properties:
                    name:
                      description: The adapter.
                      type: string
                    active:
                      description: What every serving engine has had.
                      required:
                      - version
                      - origin
                      - serial
                      type: object
                      properties:
                        version:
                          description: The user's number for these weights.
                          minimum: 0
                          type: integer
                          format: int64
                        origin:
                          description: 'Who asked: the fleet''s `model.source`, a declared rollout, a trainer, or
                            `lora.adapters`.'
                          enum:
                          - fleet
                          - rollout
                          - trainer
                          - adapter
                          type: string
                        source:
                          type: string
                          description: Where the checkpoint lies, unless a trainer sends it.
                        published:
                          required:
                          - id
                          - trainer
                          type: object
                          description: The publish that brought it.
                          properties:
                            id:
                              description: Identifies one call of `publish`, so that repeating it is harmless.
                              maxLength: 64
                              minLength: 1
                              type: string
                            trainer:
                              description: Identifies the client that published.
                              maxLength: 64
                              minLength: 1
                              type: string
                            digest:
                              pattern: ^[0-9a-f]{32}$
                              type: string
                              description: The content digest of the weights that the trainer sends.
                            source:
                              maxLength: 1024
                              type: string
                              description: Where the trainer has written a checkpoint, if it sends nothing.
                            rewind:
                              description: Whether the trainer went back to an earlier step.
                              type: boolean
                              default: false
                        serial:
                          description: Rises with every activation and is never reused, although version numbers
                            may be.
                          type: integer
                          format: int64
                        digest:
                          pattern: ^[0-9a-f]{32}$
                          type: string
                          description: The content digest of the whole checkpoint, once an engine has fetched it.
                        pinnedSource:
                          type: string
                          description: 'The source as it was resolved: a hub branch becomes its commit.'
                        restored:
                          description: The fleet has gone back to it from a version that was given up.
                          type: boolean
                          default: false
                        rewoundAt:
                          description: The serial with which a trainer last went back. No request from before it
                            may go on.
                          type: integer
                          format: int64
                          default: 0
                        commit:
                          required:
                          - method
                          - stallMicroseconds
                          type: object
                          description: How the engine that stood still the longest took it. Absent if all engines
                            started with it.
                          properties:
                            method:
                              description: Whether the changed elements were written in place, or all weights were
                                loaded.
                              enum:
                              - Swap
                              - Reload
                              type: string
                            stallMicroseconds:
                              description: How long that blocked the engine.
                              type: integer
                              format: int64
                            cause:
                              type: string
                              description: Why it could not swap.
                    target:
                      description: What is on its way in.
                      required:
                      - version
                      - origin
                      - serial
                      type: object
                      properties:
                        version:
                          description: The user's number for these weights.
                          minimum: 0
                          type: integer
                          format: int64
                        origin:
                          description: 'Who asked: the fleet''s `model.source`, a declared rollout, a trainer, or
                            `lora.adapters`.'
                          enum:
                          - fleet
                          - rollout
                          - trainer
                          - adapter
                          type: string
                        source:
                          type: string
                          description: Where the checkpoint lies, unless a trainer sends it.
                        published:
                          required:
                          - id
                          - trainer
                          type: object
                          description: The publish that brought it.
                          properties:
                            id:
                              description: Identifies one call of `publish`, so that repeating it is harmless.
                              maxLength: 64
                              minLength: 1
                              type: string
                            trainer:
                              description: Identifies the client that published.
                              maxLength: 64
                              minLength: 1
                              type: string
                            digest:
                              pattern: ^[0-9a-f]{32}$
                              type: string
                              description: The content digest of the weights that the trainer sends.
                            source:
                              maxLength: 1024
                              type: string
                              description: Where the trainer has written a checkpoint, if it sends nothing.
                            rewind:
                              description: Whether the trainer went back to an earlier step.
                              type: boolean
                              default: false
                        serial:
                          description: Rises with every activation and is never reused, although version numbers
                            may be.
                          type: integer
                          format: int64
                        digest:
                          pattern: ^[0-9a-f]{32}$
                          type: string
                          description: The content digest of the whole checkpoint, once an engine has fetched it.
                        pinnedSource:
                          type: string
                          description: 'The source as it was resolved: a hub branch becomes its commit.'
                        restored:
                          description: The fleet has gone back to it from a version that was given up.
                          type: boolean
                          default: false
                        rewoundAt:
                          description: The serial with which a trainer last went back. No request from before it
                            may go on.
                          type: integer
                          format: int64
                          default: 0
                        commit:
                          required:
                          - method
                          - stallMicroseconds
                          type: object
                          description: How the engine that stood still the longest took it. Absent if all engines
                            started with it.
                          properties:
                            method:
                              description: Whether the changed elements were written in place, or all weights were
                                loaded.
                              enum:
                              - Swap
                              - Reload
                              type: string
                            stallMicroseconds:
                              description: How long that blocked the engine.
                              type: integer
                              format: int64
                            cause:
                              type: string
                              description: Why it could not swap.
                    failure:
                      required:
                      - reason
                      - message
                      type: object
                      description: Why the newest of the two cannot be served.
                      properties:
                        reason:
                          description: The cause, as one word.
                          type: string
                        message:
                          description: The cause, for people.
                          type: string
                type: array
              engines:
                description: Where each engine is, or why it is nowhere. At most 256, with those that have no node
                  first.
                items:
                  required:
                  - index
                  type: object
                  properties:
                    index:
                      description: The engine's number, as in its pods' label.
                      type: integer
                      format: int64
                    nodes:
                      description: The node of each of its pods, the leader's first; an empty string for a pod without
                        one.
                      items:
                        type: string
                      type: array
                    reason:
                      type: string
                      description: Why it is not placed, as one word.
                    message:
                      type: string
                      description: Why it is not placed, for people. Only the first 20 such engines have one.
                type: array
              backoffs:
                description: The engines whose pods have been replaced lately, because one of them was lost or found
                  no node.
                items:
                  required:
                  - index
                  - restarts
                  - cause
                  - notBefore
                  type: object
                  properties:
                    index:
                      description: The engine's number.
                      type: integer
                      format: int64
                    restarts:
                      description: How often in a row its pods have been replaced.
                      type: integer
                      format: int64
                    cause:
                      description: Why they last were.
                      type: string
                    notBefore:
                      description: When its next pods may be made.
                      type: string
                type: array
              groupPlaced:
                type: boolean
                description: Set once all fleets of `placement.group` have been placed. From then on none waits
                  for another.
              rollouts:
                description: The oldest ModelRollouts that are for this fleet but have another name. Its gateway
                  may read them.
                items:
                  type: string
                type: array
              groups:
                description: Likewise, of WeightGroups.
                items:
                  type: string
                type: array
              images:
                required:
                - template
                - engine
                - gateway
                type: object
                description: The images in use. They stay until the spec changes, whatever the operator's own version.
                properties:
                  template:
                    description: The fingerprint of the spec that these images were chosen for.
                    type: string
                  engine:
                    description: The engine pods' image.
                    type: string
                  gateway:
                    description: The image of the gateway and the store.
                    type: string
                  pullPolicy:
                    type: string
                    description: For pods that are made from now on. It follows the operator's setting.
                  pullSecrets:
                    description: Likewise.
                    items:
                      type: string
                    type: array
            default:
              observedGeneration: -1
              replicas: 0
              readyReplicas: 0
              weights:
                serial: 0
                floor: 0
