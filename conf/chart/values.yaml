# For a parent chart's "condition". With false, the chart has no objects.
enabled: true
nameOverride: ""
fullnameOverride: ""
# Labels for every object.
commonLabels: {}

image:
  repository: localhost/portmap-shim
  # Empty means the chart's appVersion.
  tag: ""
  # Such as sha256:0123...; it takes the place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The agent finds the runtime's folders. A preset (see presets.yaml), or these two, narrow them.
preset: generic
# binDir: /opt/cni/bin
# confDir: /etc/cni/net.d

# Take the name portmap, so that no conflist has to name portmap-shim.
asPortmap: true
# The plugins to wrap in iptables-shim.
wrap: [bridge, firewall, ptp]
# Put the stock plugins back on every node, and keep the agents.
rollback: false
# Leave the plugins installed after `helm uninstall`.
keepOnDelete: false
extraArgs: []
extraEnv: []

rbac:
  create: true
serviceAccount:
  create: true
  # With create: false, the account to use.
  name: ""

# true drops CAP_DAC_OVERRIDE.
rootOwnsFolders: false
# false drops CAP_SYS_PTRACE, which only cri-dockerd needs.
criDockerd: true
# Each key here replaces that key of the container's securityContext, and null removes it.
securityContext: {}

# Metrics and the readiness probe are served on this port of the node's address. 0 turns both off.
port: 9651

podMonitor:
  enabled: false
  interval: 30s
  labels: {}
prometheusRule:
  enabled: false
  # Where your copy of the manual's troubleshooting page is served.
  runbookURL: docs/troubleshooting.md
  labels: {}
# A ConfigMap with dashboard.json, for Grafana's sidecar.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}

test:
  # The host port of the pod of `helm test`.
  hostPort: 19651

# The agent keeps to a quarter of the memory limit. The rest is for the node's iptables, which it runs.
resources:
  requests: {cpu: 5m, memory: 40Mi}
  limits: {cpu: "1", memory: 512Mi}
updateStrategy:
  type: RollingUpdate
  rollingUpdate: {maxUnavailable: 10%}
minReadySeconds: 0
priorityClassName: system-node-critical
nodeSelector: {kubernetes.io/os: linux}
tolerations:
  - operator: Exists
affinity: {}
podLabels: {}
podAnnotations: {}
