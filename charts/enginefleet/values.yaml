image:
  # Where `make images` pushed PREFIX/operator, PREFIX/vllm, PREFIX/sglang and PREFIX/trtllm.
  prefix: localhost/enginefleet
  # By default, the chart's appVersion. Running fleets keep their images until their own spec changes.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets, which must be in the release's namespace and in each fleet's.
  pullSecrets: []

# The namespaces to serve, which must exist. With none, the whole cluster.
namespaces: []

crds:
  # Whether to install and upgrade the CRDs, unless another release does. Nothing here ever deletes them.
  install: true

rbac:
  # Whether the built-in roles view, edit and admin cover fleets, rollouts and groups.
  aggregate: true

serviceMonitor:
  # Prometheus Operator's objects, for the operator and for all gateways and agents.
  enabled: false
  interval: 30s
  # Such as those by which your Prometheus selects monitors.
  labels: {}

# The rest is about the operator's own pods. One of them leads.
replicas: 2
resources:
  requests: {cpu: 100m, memory: 256Mi}
podLabels: {}
podAnnotations: {}
env: []
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
podSecurityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
