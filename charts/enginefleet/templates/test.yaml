apiVersion: v1
kind: Pod
metadata:
  name: {{ include "enginefleet.name" . }}-test
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "enginefleet.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: test
spec:
  {{- include "enginefleet.pod" . | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      {{- include "enginefleet.container" . | nindent 6 }}
      command:
        - python3
        - -c
        - {{ .Files.Get "check.py" | quote }}
        - {{ include "enginefleet.name" . }}
