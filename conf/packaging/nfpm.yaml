# scripts/dist.sh builds the deb with this file, in a folder that has the sources named here.
# portmap-shim.spec is the same for the rpm.
name: portmap-shim
arch: ${ARCH}
version: ${VERSION}
section: net
maintainer: The portmap-shim project
license: Apache-2.0
description: |-
  CNI plugin for host ports whose teardown never fails
  Stands in for the portmap plugin, through whichever iptables or nftables works
  on the node. Run "portmap-shim install" to put it to use.

# The runtime gets copies of the binaries, from `portmap-shim install`. If it ran the
# package's own, removing the package would fail the DEL of every running pod.
contents:
  - {src: portmap-shim, dst: /usr/bin/portmap-shim}
  - {src: iptables-shim, dst: /usr/bin/iptables-shim}
  - {src: portmap-shim-agent, dst: /usr/bin/portmap-shim-agent}
  - {src: systemd/portmap-shim-agent.service, dst: /usr/lib/systemd/system/portmap-shim-agent.service}
  - {src: systemd/portmap-shim-repair.service, dst: /usr/lib/systemd/system/portmap-shim-repair.service}
  - {src: systemd/portmap-shim-repair.timer, dst: /usr/lib/systemd/system/portmap-shim-repair.timer}
  - {src: man/*, dst: /usr/share/man/man8/}
  - {src: alerts.yaml, dst: /usr/share/portmap-shim/alerts.yaml}
  - {src: completions/portmap-shim.bash, dst: /usr/share/bash-completion/completions/portmap-shim}
  - {src: completions/portmap-shim.fish, dst: /usr/share/fish/vendor_completions.d/portmap-shim.fish}
  - {src: completions/portmap-shim.zsh, dst: /usr/share/zsh/vendor-completions/_portmap-shim}
  - {src: LICENSE, dst: /usr/share/doc/portmap-shim/copyright}

scripts:
  postinstall: postinstall.sh
  preremove: preremove.sh

deb:
  # An upgrade of a package of plugins puts stock back under the names that install took.
  triggers:
    interest_noawait: [/opt/cni/bin, /usr/lib/cni, /usr/libexec/cni]
