#!/bin/sh
# build.sh FOLDER [PACKAGE...]: builds the static binaries, or just these, into FOLDER, for GOOS and GOARCH if set.
set -eu
out=$(realpath -m "$1")
shift
[ $# -gt 0 ] || set -- ./plugins/portmap-shim ./plugins/iptables-shim ./plugins/portmap-shim-agent ./plugins/kubectl-portmap_shim
cd "$(dirname "$0")/.."
. scripts/release.sh

stamp=$(sed -n 's/^module //p' go.mod)/plugins/internal/cni/plugin
CGO_ENABLED=0 exec go build -trimpath -buildvcs=false -o "$out/" \
	-ldflags "-s -w -X $stamp.buildVersion=$VERSION -X $stamp.buildCommit=$COMMIT -X main.version=$VERSION" "$@"
