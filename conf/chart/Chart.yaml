apiVersion: v2
name: portmap-shim
description: Keeps the portmap-shim CNI plugin installed on every node, and the nodes' host ports in repair
type: application
# `make dist` puts the release in both.
version: 0.0.0
appVersion: latest
kubeVersion: ">=1.21.0-0"
keywords: [cni, hostport, portmap, iptables, nftables]
