#!/bin/bash
# e2e.sh [RUN]: runs the end-to-end tests whose names match RUN, after fetching the runtimes that
# they are named after. Those are unpacked into .tools/ and not installed, since Debian's packages
# would start a daemon and leave a conflist on this machine.
set -euo pipefail
cd "$(dirname "$0")/.."
run=${1:-.}
tools=$PWD/.tools/runtimes

# Debian 12's releases. Its own revisions float, because its archive keeps only the latest.
containerd=('containerd=1.6.20*' 'runc=1.1.5*' libseccomp2)
podman=('podman=4.3.1*' 'conmon=2.1.6*' 'runc=1.1.5*' libseccomp2 libsubid4 libgpgme11 libassuan0 libdevmapper1.02.1 libglib2.0-0)
kubelet=kubernetes-node=1.34.3

. scripts/fetch.sh

[ "$(id -u)" = 0 ] || fail "the runtimes need root"
tests=$(go test -tags e2e -list "${run%%/*}" ./integration/e2e)
[[ $tests == Test* ]] || fail "no test matches '$run'"

[[ ! $tests =~ Containerd|Kubelet|DaemonSet ]] || once containerd from_debian "${containerd[@]}"
[[ ! $tests =~ Podman|DaemonSet ]] || once podman from_debian "${podman[@]}"
[[ ! $tests =~ Remedy ]] || once firewalls from_debian_with_dependencies ufw firewalld
[[ ! $tests =~ Kubelet|DaemonSet ]] || once kubelet from_conda_forge "$kubelet"
CGO_ENABLED=0 go build -tags e2e -trimpath -ldflags '-s -w' -o "$tools/" ./integration/e2e/responder

exec go test -tags e2e -count=1 -timeout 30m -v -run "$run" ./integration/e2e
