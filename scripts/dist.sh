#!/bin/sh
# dist.sh [FOLDER]: builds a tar.gz, a .deb and an .rpm for each of ARCHES into FOLDER (dist),
# with their checksums. One commit and one Go release always give the same bytes.
set -eu
umask 022
out=$(realpath -m "${1:-$(dirname "$0")/../dist}")
cd "$(dirname "$0")/.."
. scripts/release.sh
unset GOOS GOARCH GOAMD64 GOARM64 GZIP TAR_OPTIONS
export LC_ALL=C

# nfpm is installed by version, which keeps its many modules out of go.mod.
nfpm_version=v2.48.0
nfpm=$PWD/.tools/nfpm-$nfpm_version/nfpm
[ -x "$nfpm" ] || GOBIN=${nfpm%/*} go install "github.com/goreleaser/nfpm/v2/cmd/nfpm@$nfpm_version"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/common" "$work/common/completions" "$work/common/systemd" "$work/out"

scripts/build.sh "$work/native"
for shell in bash zsh fish; do
	"$work/native/portmap-shim" completion $shell >"$work/common/completions/portmap-shim.$shell"
done
install -m 644 LICENSE "$work/common"
install -m 644 conf/portmap-shim-repair.service conf/portmap-shim-repair.timer "$work/common/systemd"

for ARCH in ${ARCHES:-amd64 arm64}; do
	name=portmap-shim_${VERSION#v}_linux_$ARCH
	cp -R "$work/common" "$work/$name"
	GOARCH=$ARCH scripts/build.sh "$work/$name"
	tar -C "$work" --sort=name --format=ustar --owner=0 --group=0 --numeric-owner --mtime="@$SOURCE_DATE_EPOCH" -cf "$work/out/$name.tar" "$name"
	gzip -n "$work/out/$name.tar"

	# A package has its own copy of the binary, so its timer runs wherever the runtime keeps plugins.
	cp conf/packaging/*install.sh conf/packaging/*remove.sh "$work/$name"
	sed -i 's|/opt/cni/bin/|/usr/bin/|' "$work/$name/systemd/portmap-shim-repair.service"
	for format in deb rpm; do
		(config=$PWD/conf/packaging/nfpm.yaml && cd "$work/$name" &&
			ARCH=$ARCH "$nfpm" package --config "$config" --packager $format --target "$work/out/$name.$format" >/dev/null)
	done
done
(cd "$work/out" && sha256sum portmap-shim_* >SHA256SUMS)

mkdir -p "$out"
rm -f "$out"/portmap-shim_*
mv "$work"/out/* "$out"
cat "$out/SHA256SUMS"
