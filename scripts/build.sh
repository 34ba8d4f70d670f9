#!/bin/sh
# build.sh FOLDER: builds both static binaries into FOLDER, for GOARCH if that is set.
set -eu
out=$(realpath -m "$1")
cd "$(dirname "$0")/.."
. packaging/release.sh

stamp=$(sed -n 's/^module //p' go.mod)/plugins/internal/release
CGO_ENABLED=0 exec go build -trimpath -buildvcs=false -o "$out/" \
	-ldflags "-s -w -X $stamp.version=$VERSION -X $stamp.commit=$COMMIT" ./plugins/portmap-shim ./plugins/iptables-shim
