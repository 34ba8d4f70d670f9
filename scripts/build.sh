#!/bin/sh
# build.sh FOLDER: builds both static binaries into FOLDER.
set -eu
CGO_ENABLED=0 exec go build -trimpath -ldflags '-s -w' -o "$1/" ./plugins/portmap-shim ./plugins/iptables-shim
