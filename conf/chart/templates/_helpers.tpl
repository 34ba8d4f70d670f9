{{- define "portmap-shim.name" -}}
{{ .Values.nameOverride | default "portmap-shim" | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "portmap-shim.fullname" -}}
{{- $name := include "portmap-shim.name" . }}
{{- $usual := ternary .Release.Name (print .Release.Name "-" $name) (contains $name .Release.Name) }}
{{- .Values.fullnameOverride | default $usual | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "portmap-shim.selectorLabels" -}}
app.kubernetes.io/name: {{ include "portmap-shim.name" . | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes a list: the chart's context, and the object's own labels. Neither can change a selector's. */}}
{{- define "portmap-shim.labels" -}}
{{- $ := first . }}
{{- $selector := include "portmap-shim.selectorLabels" $ | fromYaml }}
{{- $chart := printf "%s-%s" $.Chart.Name $.Chart.Version | replace "+" "_" | trunc 63 | trimSuffix "-" }}
{{- $helm := dict "helm.sh/chart" $chart "app.kubernetes.io/managed-by" $.Release.Service }}
{{- merge $selector (last . | default dict) ($.Values.commonLabels | default dict) $helm | toYaml }}
{{- end }}

{{/* The metadata of an object in the release's namespace. Takes the same list. */}}
{{- define "portmap-shim.metadata" -}}
name: {{ include "portmap-shim.fullname" (first .) | toYaml }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "portmap-shim.labels" . | nindent 2 }}
{{- end }}

{{- define "portmap-shim.serviceAccountName" -}}
{{- if .Values.serviceAccount.create }}
{{- if .Values.serviceAccount.name }}
{{- fail "serviceAccount.name names an account of your own, so it needs serviceAccount.create=false" }}
{{- end }}
{{- include "portmap-shim.fullname" . }}
{{- else }}
{{- .Values.serviceAccount.name | default "default" }}
{{- end }}
{{- end }}

{{- define "portmap-shim.image" -}}
{{- with .Values.image }}
{{- if .digest }}{{ .repository }}@{{ .digest }}{{ else }}{{ .repository }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}
{{- end }}
{{- end }}

{{/* The nodes that the pods may run on, and how they get their image. */}}
{{- define "portmap-shim.placement" -}}
{{- range $key := list "nodeSelector" "tolerations" "affinity" "imagePullSecrets" }}
{{- with get $.Values $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}
