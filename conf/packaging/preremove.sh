#!/bin/sh
# Goes back to stock portmap. The runtime's copies of the binaries stay for as long as
# a pod or a conflist needs them, so the removal itself is never refused.

# dpkg says "remove", and rpm counts the versions that stay. All else is an upgrade.
case ${1:-} in remove | 0) ;; *) exit 0 ;; esac

# The files below are not those of a root that is being emptied from outside.
[ -z "${DPKG_ROOT:-}" ] || exit 0

if [ -d /run/systemd/system ]; then
	# The agent stops first, or it would install again.
	systemctl disable --now portmap-shim-agent.service portmap-shim-repair.timer || true
fi
/usr/bin/portmap-shim uninstall --purge ||
	echo "portmap-shim: see to the above, then run 'uninstall --purge' with the portmap-shim among the runtime's plugins" >&2
