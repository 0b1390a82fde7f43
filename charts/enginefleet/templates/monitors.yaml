{{- if .Values.serviceMonitor.enabled }}
{{- $interval := .Values.serviceMonitor.interval }}
{{- $labels := merge dict (.Values.serviceMonitor.labels | default dict) (include "enginefleet.labels" . | fromYaml) }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "enginefleet.name" . }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{- include "enginefleet.selector" . | nindent 6 }}
  endpoints:
    # Its metrics name each fleet's own namespace.
    - {port: metrics, interval: {{ $interval }}, honorLabels: true}
{{- range $part, $port := dict "agent" "agent" "gateway" "http" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "enginefleet.name" $ }}-{{ $part }}s
  namespace: {{ quote $.Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  namespaceSelector: {{ empty $.Values.namespaces | ternary (dict "any" true) (dict "matchNames" $.Values.namespaces) | toJson }}
  selector:
    matchExpressions:
      - {key: enginefleet.io/{{ $part }}, operator: Exists}
  podMetricsEndpoints:
    - port: {{ $port }}
      interval: {{ $interval }}
      {{- if eq $part "gateway" }}
      # A pod's address is in no certificate, and a scrape sends no token.
      tlsConfig: {insecureSkipVerify: true}
      relabelings:
        - {sourceLabels: [__meta_kubernetes_pod_label_enginefleet_io_tls], regex: "true", targetLabel: __scheme__, replacement: https}
      {{- end }}
{{- end }}
{{- end }}
