{{- if .Values.enabled }}
{{- $name := include "portmap-shim.fullname" . }}
{{- $folders := merge (pick .Values "binDir" "confDir") (get (.Files.Get "presets.yaml" | fromYaml) .Values.preset) }}
{{- $servesPort := and .Values.port (not (regexMatch "(^| )--listen" (join " " .Values.extraArgs))) }}

{{- $selector := include "portmap-shim.selectorLabels" . | fromYaml }}
{{- $present := lookup "apps/v1" "DaemonSet" .Release.Namespace $name | dig "spec" "selector" "matchLabels" $selector }}
{{- if not (deepEqual $present $selector) }}
{{- fail (printf "DaemonSet %s has another selector, which cannot be changed. Run `kubectl --namespace %s delete daemonset %s`, and try again; host ports keep working meanwhile" $name .Release.Namespace $name) }}
{{- end }}

{{- $capabilities := list "SYS_CHROOT" "NET_ADMIN" "NET_RAW" }}
{{- if not .Values.rootOwnsFolders }}{{ $capabilities = append $capabilities "DAC_OVERRIDE" }}{{ end }}
{{- if .Values.criDockerd }}{{ $capabilities = append $capabilities "SYS_PTRACE" }}{{ end }}
{{- $security := dict
  "allowPrivilegeEscalation" (eq (toString (.Values.securityContext).privileged) "true")
  "readOnlyRootFilesystem" true
  "seLinuxOptions" (dict "type" "spc_t")
  "seccompProfile" (dict "type" "Unconfined")
  "capabilities" (dict "drop" (list "ALL") "add" $capabilities) }}
{{- range $key, $value := .Values.securityContext }}{{ $_ := set $security $key $value }}{{ end -}}
# conf/daemonset.yaml is what the default values give, and has the reason for each setting.
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "portmap-shim.metadata" (list . dict) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "portmap-shim.selectorLabels" . | nindent 6 }}
  {{- if eq .Values.updateStrategy.type "OnDelete" }}
  updateStrategy: {type: OnDelete}
  {{- else }}
  updateStrategy: {{ toJson .Values.updateStrategy }}
  {{- end }}
  {{- with .Values.minReadySeconds }}
  minReadySeconds: {{ int . }}
  {{- end }}
  template:
    metadata:
      {{- $podLabels := merge (dict "app.kubernetes.io/component" "portmap-shim-agent") (.Values.podLabels | default dict) }}
      labels: {{- include "portmap-shim.labels" (list . $podLabels) | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      hostNetwork: true
      serviceAccountName: {{ include "portmap-shim.serviceAccountName" . | quote }}
      terminationGracePeriodSeconds: 60
      {{- with .Values.priorityClassName }}
      priorityClassName: {{ quote . }}
      {{- end }}
      {{- include "portmap-shim.placement" . | trim | nindent 6 }}
      containers:
        - name: agent
          image: {{ include "portmap-shim.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [/portmap-shim-agent]
          args:
            - {{ if .Values.rollback }}--uninstall{{ else }}--install{{ end }}
            {{- if not .Values.asPortmap }}
            - --as-portmap=false
            {{- end }}
            - --wrap={{ join "," .Values.wrap }}
            {{- with $folders.binDir }}
            - {{ print "--bin-dir=" . | quote }}
            {{- end }}
            {{- with $folders.confDir }}
            - {{ print "--conf-dir=" . | quote }}
            {{- end }}
            {{- if .Values.keepOnDelete }}
            - --keep-on-delete
            {{- end }}
            - --host-root=/host
            - --node-name=$(NODE_NAME)
            - --daemonset=$(POD_NAMESPACE)/{{ $name }}
            - --listen={{ with .Values.port }}[$(NODE_IP)]:{{ . }}{{ end }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: NODE_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            {{- with $folders.binDir }}
            - {name: PORTMAP_SHIM_BIN_DIR, value: {{ quote . }}}
            {{- end }}
            {{- with $folders.confDir }}
            - {name: PORTMAP_SHIM_CONF_DIR, value: {{ quote . }}}
            {{- end }}
            {{- range .Values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          {{- if $servesPort }}
          ports:
            - {name: metrics, containerPort: {{ .Values.port }}}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 3
          {{- end }}
          resources: {{ toJson .Values.resources }}
          securityContext:
            {{- range $key, $value := $security }}
            {{- if not (kindIs "invalid" $value) }}
            {{- dict $key $value | toYaml | nindent 12 }}
            {{- end }}
            {{- end }}
          volumeMounts:
            - {name: root, mountPath: /host, mountPropagation: HostToContainer}
      volumes:
        - {name: root, hostPath: {path: /, type: Directory}}
{{- end }}
