{{/* Of the objects in the release's namespace. A Service's must start with a letter and have no dot. */}}
{{- define "enginefleet.name" -}}
{{- printf "enginefleet-%s" (.Release.Name | trimPrefix "enginefleet" | trimPrefix "-") | replace "." "-" | trunc 58 | trimSuffix "-" -}}
{{- end -}}

{{/* Of roles, which must differ from those of any release in any namespace. */}}
{{- define "enginefleet.role" -}}
{{- printf "enginefleet:%s:%s" .Release.Namespace .Release.Name -}}
{{- end -}}

{{- define "enginefleet.selector" -}}
app.kubernetes.io/name: enginefleet
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "enginefleet.labels" -}}
{{ include "enginefleet.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end -}}

{{- define "enginefleet.metadata" -}}
name: {{ include "enginefleet.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "enginefleet.labels" . | nindent 2 }}
{{- end -}}

{{- define "enginefleet.prefix" -}}
{{- .Values.image.prefix | trimSuffix "/" -}}
{{- end -}}

{{- define "enginefleet.tag" -}}
{{- $tag := .Values.image.tag -}}
{{- if or (kindIs "float64" $tag) (kindIs "int64" $tag) }}{{ int64 $tag }}{{ else }}{{ $tag | default .Chart.AppVersion }}{{ end -}}
{{- end -}}

{{/* What the operator's pods and the test's have in common. */}}
{{- define "enginefleet.pod" -}}
serviceAccountName: {{ include "enginefleet.name" . }}
enableServiceLinks: false
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with .Values.podSecurityContext }}
securityContext: {{ toJson . }}
{{- end }}
{{- range $field := list "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- with get $.Values $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "enginefleet.container" -}}
image: "{{ include "enginefleet.prefix" . }}/operator:{{ include "enginefleet.tag" . }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
resources: {{ .Values.resources | default dict | toJson }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end -}}

{{/* The other releases in the cluster, as JSON: the namespaces of each, by the name of its ClusterRole. */}}
{{- define "enginefleet.others" -}}
{{- $others := dict -}}
{{- range (lookup "rbac.authorization.k8s.io/v1" "ClusterRole" "" "").items -}}
  {{- $served := dig "annotations" "enginefleet.io/namespaces" "" .metadata -}}
  {{- if and $served (ne .metadata.name (include "enginefleet.role" $)) -}}
    {{- $_ := set $others .metadata.name (splitList "," $served) -}}
  {{- end -}}
{{- end -}}
{{- toJson $others -}}
{{- end -}}

{{/* The other release that the CRDs belong to, if there is one. */}}
{{- define "enginefleet.crdOwner" -}}
{{- $crd := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" "enginefleets.enginefleet.io" -}}
{{- $name := dig "metadata" "annotations" "meta.helm.sh/release-name" "" $crd -}}
{{- $namespace := dig "metadata" "annotations" "meta.helm.sh/release-namespace" "" $crd -}}
{{- $role := include "enginefleet.role" (dict "Release" (dict "Name" $name "Namespace" $namespace)) -}}
{{- if hasKey (include "enginefleet.others" . | fromJson) $role }}{{ $namespace }}/{{ $name }}{{ end -}}
{{- end -}}
