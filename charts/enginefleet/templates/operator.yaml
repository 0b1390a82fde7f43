{{- $name := include "enginefleet.name" . }}
{{- $selector := include "enginefleet.selector" . | fromYaml | merge (dict "enginefleet.io/operator" "true") }}
{{- range $label, $_ := .Values.podLabels }}
  {{- if hasKey $selector $label }}{{ fail (printf "podLabels: %s is set by the chart" $label) }}{{ end }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "enginefleet.metadata" . | nindent 2 }}
spec:
  replicas: {{ int .Values.replicas }}
  selector:
    matchLabels: {{ toJson $selector }}
  template:
    metadata:
      labels: {{ merge dict $selector (.Values.podLabels | default dict) | toJson }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "enginefleet.pod" . | nindent 6 }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels: {{ toJson $selector }}
      containers:
        - name: operator
          {{- include "enginefleet.container" . | nindent 10 }}
          command: [python3, -m, enginefleet.cli, operator]
          args:
            - --image-prefix=$(IMAGE_PREFIX)
            - --image-tag=$(IMAGE_TAG)
            - --image-pull-policy={{ .Values.image.pullPolicy }}
            - --lease=$(POD_NAMESPACE)/{{ $name }}
            - --listen=$(POD_IP):8472
            {{- range .Values.image.pullSecrets }}
            - --image-pull-secret={{ . }}
            {{- end }}
            {{- range .Values.namespaces }}
            - --namespace={{ . }}
            {{- end }}
          env:
            - {name: IMAGE_PREFIX, value: {{ include "enginefleet.prefix" . | quote }}}
            - {name: IMAGE_TAG, value: {{ include "enginefleet.tag" . | quote }}}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 8472}
          startupProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
---
apiVersion: v1
kind: Service
metadata: {{- include "enginefleet.metadata" . | nindent 2 }}
spec:
  selector: {{ toJson $selector }}
  ports:
    - {name: metrics, port: 8472, targetPort: metrics}
{{- if gt (int .Values.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "enginefleet.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ toJson $selector }}
{{- end }}
