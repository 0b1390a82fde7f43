{{- /* Helm would never upgrade them in crds/. Their resource-policy annotation keeps it from deleting them here. */ -}}
{{- if .Values.crds.install }}
{{- if not (include "enginefleet.crdOwner" .) }}
{{ .Files.Get "generated/crds.yaml" }}
{{- end }}
{{- end }}
