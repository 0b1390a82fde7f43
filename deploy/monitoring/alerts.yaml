# For the Prometheus Operator. Without it, use `spec` as a rule file.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: enginefleet
spec:
  groups:
    - name: enginefleet
      rules:
        - alert: EngineFleetDown
          # A fleet has a version once it has served, so a first start may take as long as it takes.
          expr: >-
            max by (namespace, fleet) (enginefleet_fleet_serving_engines)
            / max by (namespace, fleet) (enginefleet_fleet_desired_engines > 0 and enginefleet_fleet_version)
            == 0
          for: 10m
          labels: {severity: critical}
          annotations:
            summary: "Fleet {{ $labels.namespace }}/{{ $labels.fleet }} has no serving engine."
        - alert: EngineFleetShortOfEngines
          expr: >-
            max by (namespace, fleet) (enginefleet_fleet_desired_engines - enginefleet_fleet_serving_engines) > 0
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: "Fleet {{ $labels.namespace }}/{{ $labels.fleet }} lacks {{ $value }} of its engines."
        - alert: EngineFleetStalled
          expr: max by (namespace, fleet, kind, name) (enginefleet_condition{condition="Stalled"}) > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.kind }} {{ $labels.namespace }}/{{ $labels.name }} is stalled."
        - alert: EngineFleetEngineCrashing
          expr: sum by (namespace, fleet, pod) (increase(enginefleet_engine_failures_total[30m])) > 2.5
          labels: {severity: warning}
          annotations:
            summary: "The engine in pod {{ $labels.namespace }}/{{ $labels.pod }} keeps failing."
        - alert: EngineFleetRequestsFailing
          expr: >-
            sum by (namespace, fleet) (rate(enginefleet_gateway_failures_total{status=~"5.."}[5m]))
            / (
              sum by (namespace, fleet) (rate(enginefleet_gateway_failures_total{status=~"5.."}[5m]))
              + sum by (namespace, fleet) (rate(enginefleet_gateway_request_seconds_count[5m]))
            ) > 0.05
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: >-
              Fleet {{ $labels.namespace }}/{{ $labels.fleet }} fails {{ $value | humanizePercentage }} of its requests.
        - alert: EngineFleetOverloaded
          expr: sum by (namespace, fleet) (rate(enginefleet_gateway_failures_total{status="429"}[5m])) > 0
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: "Fleet {{ $labels.namespace }}/{{ $labels.fleet }} turns requests away."
        - alert: EngineFleetGatewayDown
          expr: >-
            (
              count by (namespace, fleet) (enginefleet_gateway_engines)
              or 0 * max by (namespace, fleet) (enginefleet_fleet_desired_engines)
            ) == 0
          for: 10m
          labels: {severity: critical}
          annotations:
            summary: "No gateway of fleet {{ $labels.namespace }}/{{ $labels.fleet }} answers Prometheus."
        - alert: EngineFleetOperatorDown
          expr: (max(enginefleet_operator_leader) or vector(0)) == 0
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "No operator leads. Fleets serve on, but new pods and versions wait."
        - alert: EngineFleetOperatorFailing
          expr: sum(rate(enginefleet_operator_failures_total[5m])) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "The operator's passes keep failing. Its log says why."
