{{- if .Values.enabled -}}
# This pod connects to its own host port, at its node's address.
apiVersion: v1
kind: Pod
metadata:
  name: {{ print "test-" (include "portmap-shim.fullname" .) | trunc 63 | trimSuffix "-" | quote }}
  namespace: {{ .Release.Namespace | quote }}
  {{- /* With both labels of the selector, the DaemonSet would adopt this pod. */}}
  {{- $labels := include "portmap-shim.labels" (list . dict) | fromYaml }}
  labels: {{- set $labels "app.kubernetes.io/name" "portmap-shim-test" | toYaml | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  {{- include "portmap-shim.placement" . | trim | nindent 2 }}
  containers:
    - name: test
      image: {{ include "portmap-shim.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      command: [/portmap-shim-agent]
      args:
        - --listen=:8080
        - --test-host-port=[$(NODE_IP)]:{{ .Values.test.hostPort }}
      env:
        - name: NODE_IP
          valueFrom: {fieldRef: {fieldPath: status.hostIP}}
      ports:
        - {containerPort: 8080, hostPort: {{ .Values.test.hostPort }}}
      resources:
        requests: {cpu: 5m, memory: 20Mi}
        limits: {cpu: 500m, memory: 64Mi}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
{{- end }}
