#!/bin/sh
# Brings an earlier install up to this release. It is also the trigger that takes the names
# again after another package has put its plugins there. No conflist is touched.

# The files below are not those of a root that is being filled from outside.
[ -z "${DPKG_ROOT:-}" ] || exit 0

# doctor finds the copies in whichever folder they were installed to.
case $(/usr/bin/portmap-shim doctor --json </dev/null) in *'"outdated"'*)
	/usr/bin/portmap-shim install --binaries-only ||
		echo "portmap-shim: the runtime keeps its present plugins until 'portmap-shim install' succeeds" >&2
	;;
esac
if [ "${1:-}" != triggered ] && [ -d /run/systemd/system ]; then
	systemctl daemon-reload || true
	systemctl try-restart portmap-shim-agent.service || true
fi
