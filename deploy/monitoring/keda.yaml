# Scales fleet `policy` in namespace `default` from zero. Its gateway holds requests until an engine serves.
# Leave `replicas` out of the fleet's manifest, or each apply undoes the scaling.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: policy
  namespace: default
spec:
  scaleTargetRef: {apiVersion: enginefleet.io/v1alpha1, kind: EngineFleet, name: policy}
  minReplicaCount: 0
  maxReplicaCount: 8
  pollingInterval: 5
  cooldownPeriod: 1800 # Longer than an engine takes to start.
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        # The samples that run or wait, and one more if requests came and went between two scrapes.
        query: >-
          sum(avg_over_time(enginefleet_gateway_pending_samples{namespace="default", fleet="policy"}[2m]))
          + (sum(rate(enginefleet_gateway_request_seconds_count{namespace="default", fleet="policy"}[2m])) > bool 0)
        threshold: "192" # For each engine: three quarters of spec.gateway.maxActive.
        ignoreNullValues: "false" # A gateway that is not scraped is not an idle one.
