# shellcheck shell=bash
# Sourced with a folder in $tools. Unpacks packages there, so that none installs a file or starts a service.

fail() {
	echo "${0##*/}: $*" >&2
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
	command -v apt-get >/dev/null || fail "$* come from Debian 12, and there is no apt-get here"
	options=(-qq -o "Dir::State::Lists=$apt/lists" -o "Dir::Cache=$apt" -o APT::Sandbox::User=root)
	mkdir -p "$apt/lists/partial" "$dir"
	apt-get "${options[@]}" update
	cd "$dir"
	apt-get "${options[@]}" download "$@"
	for deb in *.deb; do dpkg-deb --extract "$deb" .; done
	rm ./*.deb
)

# Of the dependencies, it takes those that this machine lacks.
from_debian_with_dependencies() {
	local dir=$1 needed
	shift
	from_debian "$dir" "$@"
	needed=$(apt-get -o "Dir::State::Lists=$tools/apt/lists" -o "Dir::Cache=$tools/apt" install --simulate --no-install-recommends "$@" | awk '/^Inst/ { print $2 }')
	# shellcheck disable=SC2086 # one word a package
	from_debian "$dir" "$@" $needed
}

# The tags leave out containerd's snapshotters that need C libraries.
from_go_modules() {
	CGO_ENABLED=0 GOBIN=$1/bin go install -trimpath -tags no_btrfs,no_devmapper,no_zfs "${@:2}"
}

from_conda_forge() {
	command -v micromamba >/dev/null ||
		fail "$2 comes from conda-forge: put micromamba on PATH, or leave its tests out with RUN"
	HOME=$tools/conda micromamba create --quiet --yes --root-prefix "$tools/conda" --prefix "$1" --channel conda-forge "${@:2}"
}
