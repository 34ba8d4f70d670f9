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

fail() {
	echo "e2e: $*" >&2
	exit 1
}

# once NAME FETCH PACKAGE...: a folder's stamp is written last, and names what is in it.
once() {
	local dir=$tools/$1 fetch=$2
	shift 2
	[ "$(cat "$dir.stamp" 2>/dev/null)" != "$*" ] || return 0
	echo "Fetching $*" >&2
	rm -rf "$dir" "$dir.stamp"
	"$fetch" "$dir" "$@"
	echo "$*" >"$dir.stamp"
}

from_debian() (
	dir=$1 apt=$tools/apt
	shift
	command -v apt-get >/dev/null || fail "the runtimes are Debian 12's, and there is no apt-get here"
	options=(-qq -o "Dir::State::Lists=$apt/lists" -o "Dir::Cache=$apt" -o APT::Sandbox::User=root)
	mkdir -p "$apt/lists/partial" "$dir"
	apt-get "${options[@]}" update
	cd "$dir"
	apt-get "${options[@]}" download "$@"
	for deb in *.deb; do dpkg-deb --extract "$deb" .; done
	rm ./*.deb
)

from_conda_forge() {
	command -v micromamba >/dev/null ||
		fail "kubelet comes from conda-forge: put micromamba on PATH, or leave it out with RUN='Containerd|Podman'"
	HOME=$tools/conda micromamba create --quiet --yes --root-prefix "$tools/conda" --prefix "$1" --channel conda-forge "$2"
}

[ "$(id -u)" = 0 ] || fail "the runtimes need root"
tests=$(go test -tags e2e -list "${run%%/*}" ./integration/e2e)
[[ $tests == Test* ]] || fail "no test matches '$run'"

[[ ! $tests =~ Containerd|Kubelet|DaemonSet ]] || once containerd from_debian "${containerd[@]}"
[[ ! $tests =~ Podman|DaemonSet ]] || once podman from_debian "${podman[@]}"
[[ ! $tests =~ Kubelet|DaemonSet ]] || once kubelet from_conda_forge "$kubelet"
CGO_ENABLED=0 go build -tags e2e -trimpath -ldflags '-s -w' -o "$tools/" ./integration/e2e/responder

exec go test -tags e2e -count=1 -timeout 30m -v -run "$run" ./integration/e2e
