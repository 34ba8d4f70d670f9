#!/bin/bash
# bench.sh: times portmap-shim against stock portmap, and prints a Markdown table.
# BENCH=one-port,many-pods:nftables runs only those rows; integration/bench/bench_test.go lists them.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
log=$(mktemp)
trap 'rm -f "$log"' EXIT

cat <<END
- CPU: $(LC_ALL=C lscpu | sed -n '/^Model name: */ { s///p; q }'), $(nproc) cores
- Kernel: Linux $(uname -rm)
- iptables: $(iptables-nft --version | cut -d ' ' -f 2); nft: $(nft --version | cut -d ' ' -f 2)
- Stock portmap: $(go list -m -f '{{.Version}}' github.com/containernetworking/plugins); built with $(go env GOVERSION)

| Work | Store | portmap-shim | Against | Result |
| --- | --- | --- | --- | --- |
END
if ! BENCH=${BENCH:-all} go test -count=1 -timeout 0 -v ./integration/bench 2>&1 | tee "$log" | sed -un 's/^.*_test\.go:[0-9]*: |/|/p'; then
	cat "$log" >&2
	exit 1
fi
if repeats=$(grep -c 'stock needed a second call' "$log"); then
	printf '\nIn the bursts, %s calls of stock portmap failed. Repeating them is not counted in its time.\n' "$repeats"
fi
