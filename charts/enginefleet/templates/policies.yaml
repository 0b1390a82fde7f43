{{- /* Each release has its own, so that none depends on another. */ -}}
{{ .Files.Get "generated/policies.yaml" | replace "RELEASE" (printf "%s.%s" .Release.Name .Release.Namespace) }}
