# Written by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: enginefleets.enginefleet.io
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
            - fieldPath: .sync.waitForRollout
              message: cannot be set with method none, which takes no rollout
              rule: '!(self.sync.waitForRollout && self.sync.method == ''none'')'
            description: What the fleet should be.
            properties:
              replicas:
                description: The number of engines. `kubectl scale` sets it too.
                maximum: 10000
                minimum: 0
                type: integer
                default: 1
                format: int64
              model:
                required:
                - source
                type: object
                description: What to serve.
                properties:
                  source:
                    description: 'The checkpoint that is version 0: `hf://ORG/MODEL[@REVISION]` or `file:///PATH`.'
                    maxLength: 1024
                    type: string
                    x-kubernetes-validations:
                    - message: must be hf://ORG/MODEL, hf://ORG/MODEL@REVISION or file:///ABSOLUTE/PATH
                      rule: self.matches('^(hf://[\\w.-]+(/[\\w.-]+)?(@[\\w./-]+)?|file:///[^[:cntrl:]]+)$')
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
                    description: Volumes that hold `file://` sources.
                    items:
                      required:
                      - path
                      type: object
                      x-kubernetes-validations:
                      - message: needs either claimName or hostPath
                        rule: has(self.claimName) != has(self.hostPath)
                      properties:
                        path:
                          description: Where the volume appears in the engine's container, read-only.
                          maxLength: 1024
                          pattern: ^/[^:]+$
                          type: string
                        claimName:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: A PersistentVolumeClaim in the fleet's namespace.
                        hostPath:
                          maxLength: 1024
                          pattern: ^/[^:]+$
                          type: string
                          description: A folder of the node.
                    maxItems: 16
                    type: array
              engine:
                required:
                - type
                type: object
                description: What serves it.
                properties:
                  type:
                    description: The inference server to run.
                    enum:
                    - vllm
                    - sglang
                    type: string
                  image:
                    maxLength: 512
                    pattern: ^\S+$
                    type: string
                    description: The engine's image with enginefleet installed. By default, the operator's choice.
              bundle:
                type: object
                x-kubernetes-validations:
                - fieldPath: .tensorParallel
                  message: 'must not exceed gpusPerNode: an engine runs in one pod'
                  rule: self.tensorParallel <= self.gpusPerNode
                description: One engine's share of the hardware.
                default:
                  device: gpu
                  tensorParallel: 1
                  pipelineParallel: 1
                  dataParallel: 1
                  gpusPerNode: 8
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
                    default: 1
                    format: int64
                  pipelineParallel:
                    description: Pipeline stages. Only 1 is supported.
                    maximum: 1
                    minimum: 1
                    type: integer
                    default: 1
                    format: int64
                  dataParallel:
                    description: Model copies inside one engine. Only 1 is supported; use `replicas`.
                    maximum: 1
                    minimum: 1
                    type: integer
                    default: 1
                    format: int64
                  gpusPerNode:
                    description: The number of GPUs that a node has.
                    maximum: 1024
                    minimum: 1
                    type: integer
                    default: 8
                    format: int64
                  memory:
                    maxLength: 20
                    pattern: ^[0-9]+(\.[0-9]+)?([KMGT]i|[kMGT])?$
                    type: string
                    description: The memory to request for each engine pod.
                  disk:
                    maxLength: 20
                    pattern: ^[0-9]+(\.[0-9]+)?([KMGT]i|[kMGT])?$
                    type: string
                    description: 'The ephemeral storage to request for each engine pod: three times the checkpoint
                      is enough.'
              sync:
                type: object
                description: How the weights change.
                default:
                  method: delta
                  verifySeconds: 600
                  inFlight: keep
                  waitForRollout: false
                  timeoutSeconds: 1800
                properties:
                  method:
                    description: 'How a trainer''s weights travel: as patches, or by broadcast. `checkpoint` takes
                      only rollouts.'
                    enum:
                    - delta
                    - nccl
                    - checkpoint
                    - none
                    type: string
                    default: delta
                  store:
                    type: object
                    description: Where method `delta` keeps the served version.
                    default: {}
                    properties:
                      claimName:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: A PersistentVolumeClaim on which the weights outlast every pod. By default,
                          the pod's own disk.
                  verifySeconds:
                    description: How long each engine waits between two full checks of its live weights.
                    maximum: 86400
                    minimum: 1
                    type: integer
                    default: 600
                    format: int64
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
                    default: 1800
                    format: int64
          status:
            type: object
            description: What the operator last saw.
            default:
              observedGeneration: -1
              replicas: 0
              readyReplicas: 0
            properties:
              observedGeneration:
                description: The generation that this status describes; -1 until the operator has seen the object.
                type: integer
                default: -1
                format: int64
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
                description: Engine pods that exist and are not being deleted.
                type: integer
                default: 0
                format: int64
              readyReplicas:
                description: Engines that take requests.
                type: integer
                default: 0
                format: int64
              selector:
                type: string
                description: The label selector of the engine pods.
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
                default:
                  serial: 0
                  floor: 0
                properties:
                  serial:
                    description: The last serial given out.
                    type: integer
                    default: 0
                    format: int64
                  floor:
                    description: No engine below this serial may take a request.
                    type: integer
                    default: 0
                    format: int64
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
                        description: 'Who asked: the fleet''s `model.source`, a declared rollout, or a trainer.'
                        enum:
                        - fleet
                        - rollout
                        - trainer
                        type: string
                      source:
                        type: string
                        description: Where the checkpoint lies, unless a trainer published it.
                      published:
                        required:
                        - id
                        - trainer
                        - digest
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
                            description: The content digest of the published checkpoint.
                            pattern: ^[0-9a-f]{32}$
                            type: string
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
                        description: 'Who asked: the fleet''s `model.source`, a declared rollout, or a trainer.'
                        enum:
                        - fleet
                        - rollout
                        - trainer
                        type: string
                      source:
                        type: string
                        description: Where the checkpoint lies, unless a trainer published it.
                      published:
                        required:
                        - id
                        - trainer
                        - digest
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
                            description: The content digest of the published checkpoint.
                            pattern: ^[0-9a-f]{32}$
                            type: string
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
                    - Committing
                    - Fencing
                    type: string
                    description: How far the target has come.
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
                        description: The version that the engines refused to load.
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
                            description: 'Who asked: the fleet''s `model.source`, a declared rollout, or a trainer.'
                            enum:
                            - fleet
                            - rollout
                            - trainer
                            type: string
                          source:
                            type: string
                            description: Where the checkpoint lies, unless a trainer published it.
                          published:
                            required:
                            - id
                            - trainer
                            - digest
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
                                description: The content digest of the published checkpoint.
                                pattern: ^[0-9a-f]{32}$
                                type: string
                              rewind:
                                description: Whether the trainer went back to an earlier step.
                                type: boolean
                                default: false
                      failure:
                        required:
                        - reason
                        - message
                        type: object
                        description: What they said.
                        properties:
                          reason:
                            description: The cause, as one word.
                            type: string
                          message:
                            description: The cause, for people.
                            type: string
                  baseSource:
                    type: string
                    description: The `model.source` that is accounted for. When the spec names another, that one
                      is loaded.
                  templateSource:
                    type: string
                    description: The last source served. Published versions have its config, tokenizer and tensor
                      shapes.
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
