{{- $name := include "enginefleet.name" . }}
{{- $role := include "enginefleet.role" . }}
{{- $rules := .Files.Get "generated/rules.yaml" | replace "LEASE" (quote $name) | fromYaml }}
{{- $served := .Values.namespaces | default (list "*") }}

{{- range $other, $theirs := include "enginefleet.others" . | fromJson }}
  {{- range $namespace := $served }}
    {{- if or (eq $namespace "*") (has "*" $theirs) (has $namespace $theirs) }}
      {{- fail (printf "namespaces: the release %s already serves %s, and two operators must not share a namespace" (trimPrefix "enginefleet:" $other | replace ":" "/") (join ", " $theirs | replace "*" "the whole cluster")) }}
    {{- end }}
  {{- end }}
{{- end }}

{{- $everywhere := ternary $rules.namespaced list (empty .Values.namespaces) }}
{{- $grants := list (dict "kind" "ClusterRole" "name" $role "rules" (concat $rules.cluster $everywhere)) }}
{{- $grants = append $grants (dict "kind" "Role" "name" (print $role ":lease") "namespace" .Release.Namespace "rules" $rules.lease) }}
{{- range .Values.namespaces }}
  {{- $grants = append $grants (dict "kind" "Role" "name" $role "namespace" . "rules" $rules.namespaced) }}
{{- end }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "enginefleet.metadata" . | nindent 2 }}
{{- range $grants }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}
metadata:
  {{- pick . "name" "namespace" | toYaml | nindent 2 }}
  labels: {{- include "enginefleet.labels" $ | nindent 4 }}
  {{- if not .namespace }}
  annotations:
    enginefleet.io/namespaces: {{ join "," $served | quote }}
  {{- end }}
rules: {{- toYaml .rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}Binding
metadata:
  {{- pick . "name" "namespace" | toYaml | nindent 2 }}
  labels: {{- include "enginefleet.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ .kind }}, name: {{ quote .name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
{{- if .Values.rbac.aggregate }}
{{- range $level := list "view" "edit" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: "{{ $role }}:{{ $level }}"
  labels:
    {{- include "enginefleet.labels" $ | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $level }}: "true"
rules: {{- get $rules $level | toYaml | nindent 2 }}
{{- end }}
{{- end }}
