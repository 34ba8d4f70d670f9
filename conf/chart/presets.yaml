# The folders that each value of "preset" names. With none, the agent finds them on the node.
generic: {}
flannel: {}
calico: {}
rke2: {}
k3s:
  binDir: /var/lib/rancher/k3s/data/cni
  confDir: /var/lib/rancher/k3s/agent/etc/cni/net.d
