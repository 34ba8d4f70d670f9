#!/bin/sh
# rpm.sh FOLDER GOARCH FILE: packs the release's files in FOLDER as the rpm FILE. dist.sh sets the environment.
set -eu
case $2 in
386) arch=i386 ;;
amd64) arch=x86_64 ;;
arm) arch=armv7hl ;;
arm64) arch=aarch64 ;;
loong64) arch=loongarch64 ;;
mips64le) arch=mips64el ;;
*) arch=$2 ;;
esac
top=$(mktemp -d)
trap 'rm -rf "$top"' EXIT

# rpm sorts a pre-release first if a tilde starts its suffix. The other settings keep the
# binaries as they were built, and this machine and the time of day out of the package.
rpmbuild -bb --quiet --target "$arch-linux" "$(dirname "$0")/../conf/packaging/portmap-shim.spec" \
	--define "release_version $(echo "${VERSION#v}" | sed 's/-/~/; s/-/_/g')" \
	--define "_sourcedir $1" --define "_topdir $top" --define "_dbpath $top/db" \
	--define '__os_install_post %{nil}' --define 'debug_package %{nil}' --define '_build_id_links none' \
	--define '_buildhost localhost' --define 'use_source_date_epoch_as_buildtime 1' \
	--define 'clamp_mtime_to_source_date_epoch 1' --define '_binary_payload w6.gzdio' >/dev/null
mv "$top"/RPMS/*/*.rpm "$3"
