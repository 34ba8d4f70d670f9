{{- if .Values.prometheusRule.enabled -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ merge (dict "app.kubernetes.io/name" "portmap-shim") .Values.prometheusRule.labels | toJson }}
spec:
  {{- .Files.Get "alerts.yaml" | replace "docs/troubleshooting.md" .Values.prometheusRule.runbookURL | trim | nindent 2 }}
{{- end }}
