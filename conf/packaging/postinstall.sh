#!/bin/sh
# Upgrades the runtime's copies of the binaries, if it has any. No conflist is touched.

# The files below are not those of a root that is being filled from outside.
[ -z "${DPKG_ROOT:-}" ] || exit 0

# doctor finds the copies in whichever folder they were installed to.
case $(/usr/bin/portmap-shim doctor --json) in *'"outdated"'*)
	/usr/bin/portmap-shim install --binaries-only ||
		echo "portmap-shim: the runtime keeps its older copies until 'portmap-shim install' succeeds" >&2
	;;
esac
if [ -d /run/systemd/system ]; then
	systemctl daemon-reload || true
	systemctl try-restart portmap-shim-agent.service || true
fi
