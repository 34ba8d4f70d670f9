{{- $node := get (.Files.Get "presets.yaml" | fromYaml) .Values.preset }}
{{- range $key := keys $node }}
{{- if hasKey $.Values $key }}{{ $_ := set $node $key (get $.Values $key) }}{{ end }}
{{- end }}
{{- $folders := list (clean $node.binDir | dir) (clean $node.confDir | dir) | uniq -}}
# conf/daemonset.yaml is what the default values give, and has the reason for each setting.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {app.kubernetes.io/name: portmap-shim}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: portmap-shim}
  {{- if eq .Values.updateStrategy.type "OnDelete" }}
  updateStrategy: {type: OnDelete}
  {{- else }}
  updateStrategy: {{ toJson .Values.updateStrategy }}
  {{- end }}
  template:
    metadata:
      labels: {{ merge (dict "app.kubernetes.io/name" "portmap-shim") .Values.podLabels | toJson }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      hostNetwork: true
      automountServiceAccountToken: false
      {{- range $key := list "priorityClassName" "nodeSelector" "tolerations" "affinity" "imagePullSecrets" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      containers:
        - name: agent
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [/portmap-shim-agent]
          args:
            - {{ if .Values.rollback }}--uninstall{{ else }}--install{{ end }}
            {{- if $node.asPortmap }}
            - --as-portmap
            {{- end }}
            {{- with .Values.wrap }}
            - --wrap={{ join "," . }}
            {{- end }}
            - {{ print "--bin-dir=" $node.binDir | quote }}
            - {{ print "--conf-dir=" $node.confDir | quote }}
            - --host-root=/host
            - --listen=[$(NODE_IP)]:{{ .Values.port }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
          ports:
            - {name: metrics, containerPort: {{ .Values.port }}}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 3
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seLinuxOptions: {type: spc_t}
            seccompProfile: {type: Unconfined}
            capabilities:
              drop: [ALL]
              add:
                - SYS_CHROOT
                - NET_ADMIN
                - NET_RAW
                {{- if not $node.rootOwnsFolders }}
                - DAC_OVERRIDE
                {{- end }}
                {{- if $node.criDockerd }}
                - SYS_PTRACE
                {{- end }}
          volumeMounts:
            - {name: root, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            {{- range $i, $folder := $folders }}
            - {name: {{ index (list "plugins" "conflists") $i }}, mountPath: {{ print "/host" $folder | quote }}}
            {{- end }}
            - {name: data, mountPath: /host/var/lib/cni/portmap-shim}
            - {name: locks, mountPath: /host/run/portmap-shim}
            - {name: log, mountPath: /host/var/log/portmap-shim}
            - {name: addresses, mountPath: /host/var/lib/cni/networks}
      volumes:
        - {name: root, hostPath: {path: /, type: Directory}}
        {{- range $i, $folder := $folders }}
        - {name: {{ index (list "plugins" "conflists") $i }}, hostPath: {path: {{ quote $folder }}, type: DirectoryOrCreate}}
        {{- end }}
        - {name: data, hostPath: {path: /var/lib/cni/portmap-shim, type: DirectoryOrCreate}}
        - {name: locks, hostPath: {path: /run/portmap-shim, type: DirectoryOrCreate}}
        - {name: log, hostPath: {path: /var/log/portmap-shim, type: DirectoryOrCreate}}
        - {name: addresses, hostPath: {path: /var/lib/cni/networks, type: DirectoryOrCreate}}
