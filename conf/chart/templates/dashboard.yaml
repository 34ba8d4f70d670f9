{{- if and .Values.enabled .Values.dashboard.enabled -}}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "portmap-shim.metadata" (list . .Values.dashboard.labels) | nindent 2 }}
data:
  portmap-shim.json: | {{- .Files.Get "dashboard.json" | trim | nindent 4 }}
{{- end }}
