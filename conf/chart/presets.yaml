# What each value of "preset" means. A key that is set in the values wins.
#
# Where the network's own pod writes the conflist, taking stock's name avoids a fight over that file.
generic: # any node, so it has the privileges that any node may need
  binDir: /opt/cni/bin
  confDir: /etc/cni/net.d
  asPortmap: false
  rootOwnsFolders: false
  criDockerd: true
flannel:
  binDir: /opt/cni/bin
  confDir: /etc/cni/net.d
  asPortmap: true
  rootOwnsFolders: false
  criDockerd: false
calico:
  binDir: /opt/cni/bin
  confDir: /etc/cni/net.d
  asPortmap: true
  rootOwnsFolders: false
  criDockerd: false
k3s:
  binDir: /var/lib/rancher/k3s/data/cni
  confDir: /var/lib/rancher/k3s/agent/etc/cni/net.d
  asPortmap: true
  rootOwnsFolders: true
  criDockerd: false
rke2:
  binDir: /opt/cni/bin
  confDir: /etc/cni/net.d
  asPortmap: true
  rootOwnsFolders: true
  criDockerd: false
