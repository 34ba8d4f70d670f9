#!/bin/sh
# build.sh FOLDER: builds the static binaries into FOLDER, for GOARCH if that is set.
set -eu
out=$(realpath -m "$1")
cd "$(dirname "$0")/.."
. scripts/release.sh

stamp=$(sed -n 's/^module //p' go.mod)/plugins/internal/cni/plugin
CGO_ENABLED=0 exec go build -trimpath -buildvcs=false -o "$out/" \
	-ldflags "-s -w -X $stamp.buildVersion=$VERSION -X $stamp.buildCommit=$COMMIT" ./plugins/portmap-shim ./plugins/iptables-shim ./plugins/portmap-shim-agent
