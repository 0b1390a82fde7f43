# Written by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: weightgroups.enginefleet.io
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: enginefleet.io
  scope: Namespaced
  names:
    kind: WeightGroup
    plural: weightgroups
    singular: weightgroup
    shortNames:
    - wg
    categories:
    - enginefleet-all
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Fleet
      type: string
      jsonPath: .spec.fleet
    - name: Backend
      type: string
      jsonPath: .spec.backend
    - name: Epoch
      type: integer
      jsonPath: .status.epoch
    - name: World
      type: integer
      jsonPath: .status.worldSize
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
    selectableFields:
    - jsonPath: .spec.fleet
    schema:
      openAPIV3Schema:
        description: The collective group in which a trainer broadcasts weights. `publish` makes one if there is
          none.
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
            - masterAddress
            - masterPort
            - fleet
            type: object
            description: Where the trainer waits.
            properties:
              masterAddress:
                description: The trainer's host name or address, as the engines reach it.
                maxLength: 253
                pattern: ^[A-Za-z0-9:][A-Za-z0-9:.-]*$
                type: string
              masterPort:
                description: The port that the trainer listens on.
                maximum: 65535
                minimum: 1
                type: integer
                format: int64
              backend:
                description: 'The collective library: `nccl` between GPUs, `gloo` otherwise.'
                enum:
                - nccl
                - gloo
                type: string
                default: nccl
              timeoutSeconds:
                description: How long a rank waits for the others, to join and for each bucket, before it gives
                  the epoch up.
                maximum: 3600
                minimum: 1
                type: integer
                format: int64
                default: 30
              fleet:
                description: The EngineFleet whose engines join, in the same namespace.
                maxLength: 253
                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                type: string
                x-kubernetes-validations:
                - message: cannot be changed
                  rule: self == oldSelf
          status:
            type: object
            description: The ranks that the operator assigned.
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
              epoch:
                description: Rises whenever the group has to form anew.
                type: integer
                format: int64
                default: 0
              worldSize:
                description: The engines' ranks and the trainer's one.
                type: integer
                format: int64
                default: 0
              members:
                description: The engines of this epoch.
                items:
                  required:
                  - pod
                  - incarnation
                  - rankOffset
                  - ranks
                  type: object
                  properties:
                    pod:
                      description: The engine's pod.
                      type: string
                    incarnation:
                      description: Identifies one run of the engine's process.
                      type: string
                    rankOffset:
                      description: The rank of the engine's first worker.
                      type: integer
                      format: int64
                    ranks:
                      description: The number of workers that the engine has.
                      type: integer
                      format: int64
                type: array
              trainer:
                type: string
                description: The client that is rank 0.
              failures:
                description: Epochs that failed on the version now being sent.
                type: integer
                format: int64
                default: 0
              failure:
                required:
                - reason
                - message
                type: object
                description: Why the last of them failed.
                properties:
                  reason:
                    description: The cause, as one word.
                    type: string
                  message:
                    description: The cause, for people.
                    type: string
              failedSerial:
                type: integer
                description: The serial of that version.
                format: int64
            default:
              observedGeneration: -1
              epoch: 0
              worldSize: 0
              failures: 0
