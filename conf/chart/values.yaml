# generic, flannel, calico, k3s or rke2. presets.yaml has what each one sets.
preset: generic

# These override the preset.
# binDir: /opt/cni/bin      # the runtime's plugins
# confDir: /etc/cni/net.d   # the runtime's conflists
# asPortmap: true           # take the name portmap, and leave the conflist alone
# rootOwnsFolders: true     # root owns both folders and their files: no CAP_DAC_OVERRIDE
# criDockerd: true          # the runtime may be cri-dockerd: adds CAP_SYS_PTRACE

# Put stock portmap back on every node. The other values can stay as they are.
rollback: false

# The types of plugins to wrap in iptables-shim, such as [bridge, firewall].
wrap: []
# More flags for the agent.
extraArgs: []

image:
  repository: localhost/portmap-shim
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Metrics and probes are served on this port of the node's address.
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

# The memory limit also covers the node's iptables, which the agent runs, on a large ruleset.
resources:
  requests: {cpu: 5m, memory: 40Mi}
  limits: {cpu: "1", memory: 512Mi}
updateStrategy:
  type: RollingUpdate
  rollingUpdate: {maxUnavailable: 10%}
priorityClassName: system-node-critical
nodeSelector: {kubernetes.io/os: linux}
tolerations:
  - operator: Exists
affinity: {}
podLabels: {}
podAnnotations: {}
