{{- if .Values.enabled }}
{{- $name := include "portmap-shim.fullname" . }}
{{- $metadata := include "portmap-shim.metadata" (list . dict) }}
{{- /* An agent takes the end of its account for the release's, so an upgrade never removes one that the chart has made. */}}
{{- $ownsAccount := .Values.serviceAccount.create }}
{{- if and (not $ownsAccount) .Release.IsUpgrade }}
{{- $account := lookup "v1" "ServiceAccount" .Release.Namespace $name }}
{{- $ownsAccount = eq (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $account) .Release.Name }}
{{- end }}
{{- if $ownsAccount }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- $metadata | nindent 2 }}
{{- end }}

{{- if .Values.rbac.create }}
{{- $clusterName := print $name "-" .Release.Namespace }}
{{- $subject := dict "kind" "ServiceAccount" "name" (include "portmap-shim.serviceAccountName" .) "namespace" .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ quote $clusterName }}
  labels: {{- include "portmap-shim.labels" (list . dict) | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ quote $clusterName }}
  labels: {{- include "portmap-shim.labels" (list . dict) | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $clusterName }}}
subjects: [{{ toJson $subject }}]
{{- /* An account that outlives the release must still be able to see that the DaemonSet is gone. */}}
{{- if not .Values.serviceAccount.create }}
{{- $metadata = print $metadata "\nannotations: {helm.sh/resource-policy: keep}" }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- $metadata | nindent 2 }}
rules:
  - {apiGroups: [apps], resources: [daemonsets], resourceNames: [{{ quote $name }}], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ quote $name }}}
subjects: [{{ toJson $subject }}]
{{- end }}
{{- end }}
