{{- if and .Values.enabled .Values.prometheusRule.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "portmap-shim.metadata" (list . .Values.prometheusRule.labels) | nindent 2 }}
spec:
  {{- .Files.Get "alerts.yaml" | replace "docs/troubleshooting.md" .Values.prometheusRule.runbookURL | trim | nindent 2 }}
{{- end }}
