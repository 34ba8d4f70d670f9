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
containerd2=(github.com/containerd/containerd/v2/cmd/{containerd,containerd-shim-runc-v2,ctr}@v2.2.3)
nomad=nomad=1.11.3
kubelet=kubernetes-node=1.34.3
cluster=(kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd=3.4.16 kubernetes-helm=4.2.0)
# The commit that the cluster is upgraded from.
last_release=b69bd560c2508a95064b4b77126e097f7620e355

. scripts/fetch.sh

# from_history FOLDER COMMIT: the project's source at that commit, with its binaries built.
from_history() {
	git cat-file -e "$2" || fail "the last release is built from the project's history: run 'git fetch --unshallow'"
	mkdir -p "$1"
	git archive "$2" | tar -C "$1" -x
	COMMIT=$2 "$1/scripts/build.sh" "$1/bin"
}

[ "$(id -u)" = 0 ] || fail "the runtimes need root"
tests=$(go test -tags e2e -list "${run%%/*}" ./integration/e2e)
[[ $tests == Test* ]] || fail "no test matches '$run'"

[[ ! $tests =~ Containerd|Kubelet|DaemonSet|Cluster ]] || once containerd from_debian "${containerd[@]}"
[[ ! $tests =~ Containerd2 ]] || once containerd2 from_go_modules "${containerd2[@]}"
[[ ! $tests =~ Nomad ]] || once nomad from_conda_forge "$nomad"
[[ ! $tests =~ Podman|DaemonSet ]] || once podman from_debian "${podman[@]}"
[[ ! $tests =~ Rootless ]] || once slirp from_debian slirp4netns libslirp0
[[ ! $tests =~ Remedy|Systemd ]] || once firewalls from_debian_with_dependencies ufw firewalld
[[ ! $tests =~ Kubelet|DaemonSet|Cluster ]] || once kubelet from_conda_forge "$kubelet"
[[ ! $tests =~ Cluster ]] || once cluster from_conda_forge "${cluster[@]}"
[[ ! $tests =~ Cluster ]] || once release from_history "$last_release"
[[ ! $tests =~ Cluster|Systemd ]] || ARCHES=$(go env GOARCH) KUBECTL_PLATFORMS=linux/$(go env GOARCH) scripts/dist.sh "$tools/dist" >/dev/null
CGO_ENABLED=0 go build -tags e2e -trimpath -ldflags '-s -w' -o "$tools/" ./integration/e2e/responder

exec go test -tags e2e -count=1 -timeout 30m -v -run "$run" ./integration/e2e
