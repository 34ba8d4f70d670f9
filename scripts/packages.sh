#!/bin/sh
# packages.sh [PROGRAM:PACKAGE...]: makes sure that the programs exist. Root gets the missing
# Debian packages installed; anybody else is told the command. The default is what the tests need.
set -eu
PATH=$PATH:/usr/sbin:/sbin
[ $# -gt 0 ] || set -- xtables-nft-multi:iptables nft:nftables conntrack:conntrack ip:iproute2 \
	unshare:util-linux ps:procps socat:socat git:git strace:strace systemd-analyze:systemd /usr/lib/podman/netavark:netavark

missing=
for need; do
	command -v "${need%%:*}" >/dev/null || missing="$missing ${need##*:}"
done
[ -n "$missing" ] || exit 0

if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
	echo "Some system packages are missing. On Debian or Ubuntu, run:" >&2
	echo "  sudo apt-get install$missing" >&2
	exit 1
fi
echo "Installing$missing" >&2
apt-get update -qq
# shellcheck disable=SC2086 # one word a package
DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $missing >/dev/null
