# Written by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: modelrollouts.enginefleet.io
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: enginefleet.io
  scope: Namespaced
  names:
    kind: ModelRollout
    plural: modelrollouts
    singular: modelrollout
    shortNames:
    - rollout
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
    - name: Wanted
      type: integer
      jsonPath: .spec.version
    - name: Serving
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
    selectableFields:
    - jsonPath: .spec.fleet
    schema:
      openAPIV3Schema:
        description: The version of the weights that a fleet should serve. There is one per fleet, edited in place.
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
            - fleet
            - version
            type: object
            x-kubernetes-validations:
            - fieldPath: .published.source
              message: must be hf://ORG/MODEL[@REVISION], s3://BUCKET/PATH, gs://BUCKET/PATH, pvc://CLAIM/PATH or
                file:///ABSOLUTE/PATH
              rule: '!has(self.published) || !has(self.published.source) || self.published.source.matches(''^(hf://[\\w.-]+(/[\\w.-]+)?(@[\\w./-]+)?|file:///[^[:cntrl:]]+|(s3|gs|pvc)://[\\w.-]+(/[^[:cntrl:]]*)?)$'')'
            - fieldPath: .source
              message: is required
              rule: has(self.source) || has(self.published)
            - fieldPath: .source
              message: cannot be set on a rollout that a trainer published; delete that rollout first
              rule: '!(has(self.source) && has(self.published))'
            description: The version wanted.
            properties:
              fleet:
                description: The EngineFleet to update, in the same namespace.
                maxLength: 253
                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                type: string
                x-kubernetes-validations:
                - message: cannot be changed
                  rule: self == oldSelf
              version:
                description: The number that replies will carry. The fleet's own `model.source` is version 0.
                minimum: 0
                type: integer
                format: int64
              source:
                maxLength: 1024
                type: string
                x-kubernetes-validations:
                - message: must be hf://ORG/MODEL[@REVISION], s3://BUCKET/PATH, gs://BUCKET/PATH, pvc://CLAIM/PATH
                    or file:///ABSOLUTE/PATH
                  rule: self.matches('^(hf://[\\w.-]+(/[\\w.-]+)?(@[\\w./-]+)?|file:///[^[:cntrl:]]+|(s3|gs|pvc)://[\\w.-]+(/[^[:cntrl:]]*)?)$')
                description: 'The checkpoint: `hf://`, `s3://`, `gs://`, `pvc://` or `file://`. A trainer leaves
                  it out.'
              published:
                required:
                - id
                - trainer
                type: object
                description: Written by the gateway when a trainer publishes. Leave it out of manifests.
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
              strategy:
                type: object
                x-kubernetes-validations:
                - fieldPath: .canary
                  message: needs type Canary
                  rule: '!has(self.canary) || self.type == ''Canary'''
                description: How the version spreads over the engines.
                properties:
                  type:
                    description: All stage the version everywhere, and then commit it at once, on a few at a time,
                      or in steps.
                    enum:
                    - AllAtOnce
                    - Rolling
                    - Canary
                    type: string
                    default: AllAtOnce
                  maxUnavailable:
                    description: How many engines change at a time. `AllAtOnce` heeds it only for a version that
                      needs a restart.
                    maximum: 10000
                    minimum: 1
                    type: integer
                    format: int64
                    default: 1
                  canary:
                    type: object
                    description: The steps and checks of type `Canary`.
                    properties:
                      steps:
                        description: After the last of them, the version goes to all other engines.
                        items:
                          required:
                          - percent
                          type: object
                          properties:
                            percent:
                              description: The share of the engines, rounded up, and of the requests that get the
                                new version.
                              maximum: 99
                              minimum: 1
                              type: integer
                              format: int64
                            pauseSeconds:
                              maximum: 2592000
                              minimum: 0
                              type: integer
                              description: How long the rollout stays there. By default, until it is promoted.
                              format: int64
                        maxItems: 16
                        type: array
                        default:
                        - percent: 10
                          pauseSeconds: 300
                      probes:
                        description: An engine takes no request under the new version before it has passed all of
                          them.
                        items:
                          required:
                          - prompt
                          - contains
                          type: object
                          properties:
                            prompt:
                              description: Completed greedily, with no chat template.
                              maxLength: 8192
                              minLength: 1
                              type: string
                            contains:
                              description: What the completion must contain.
                              maxLength: 1024
                              minLength: 1
                              type: string
                            maxTokens:
                              description: The length of the completion.
                              maximum: 4096
                              minimum: 1
                              type: integer
                              format: int64
                              default: 32
                        maxItems: 16
                        type: array
                      maxErrorPercent:
                        description: The rollout is aborted if an engine fails more of its requests under the new
                          version.
                        maximum: 100
                        minimum: 0
                        type: integer
                        format: int64
                        default: 5
                      minRequests:
                        description: An engine's share of errors is taken over at least so many requests.
                        maximum: 1000000
                        minimum: 1
                        type: integer
                        format: int64
                        default: 20
                  progressDeadlineSeconds:
                    description: The rollout is aborted after so long with no engine getting any further. Pauses
                      do not count.
                    maximum: 2592000
                    minimum: 1
                    type: integer
                    format: int64
                    default: 3600
                default:
                  type: AllAtOnce
                  maxUnavailable: 1
                  progressDeadlineSeconds: 3600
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
              version:
                type: integer
                description: The version that the fleet serves.
                format: int64
              history:
                description: The last ten revisions that the fleet served, newest first.
                items:
                  description: One activation of a version.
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
                      description: 'Who asked: the fleet''s `model.source`, a declared rollout, a trainer, or `lora.adapters`.'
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
                      description: How the engine that stood still the longest took it. Absent if all engines started
                        with it.
                      properties:
                        method:
                          description: Whether the changed elements were written in place, or all weights were loaded.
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
                type: array
            default:
              observedGeneration: -1
