#!/bin/sh
# dist.sh [FOLDER]: builds into FOLDER (dist) a tar.gz, a .deb and an .rpm for each of ARCHES, one OCI
# image for all of them, the Helm chart, the kubectl plugin for each of KUBECTL_PLATFORMS, and checksums.
# One commit and one Go release always give the same bytes.
set -eu
umask 022
out=$(realpath -m "${1:-$(dirname "$0")/../dist}")
cd "$(dirname "$0")/.."
. scripts/release.sh
unset GOOS GOARCH GOAMD64 GOARM GOARM64 GO386 GOMIPS64 GOPPC64 GORISCV64 GZIP TAR_OPTIONS
export LC_ALL=C
arches=${ARCHES:-amd64 arm64}
[ "$arches" != all ] || arches='amd64 arm arm64 mips64le ppc64le riscv64 s390x 386 loong64'
platforms=${KUBECTL_PLATFORMS:-linux/amd64 linux/arm64 darwin/amd64 darwin/arm64 windows/amd64}
release=portmap-shim_${VERSION#v}
# An image's tag cannot hold a plus sign.
tag=$(echo "$VERSION" | tr + _)

scripts/packages.sh rpmbuild:rpm
# nfpm is installed by version, which keeps its many modules out of go.mod.
nfpm_version=v2.48.0
nfpm=$PWD/.tools/nfpm-$nfpm_version/nfpm
[ -x "$nfpm" ] || GOBIN=${nfpm%/*} go install "github.com/goreleaser/nfpm/v2/cmd/nfpm@$nfpm_version"

# archive FILE FOLDER NAME...: the same bytes for the same files.
archive() {
	file=$1 folder=$2
	shift 2
	tar -C "$folder" --sort=name --format=ustar --owner=0 --group=0 --numeric-owner --mode=go=rX --mtime="@$SOURCE_DATE_EPOCH" -acf "$work/out/$file" "$@"
}

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work/common" "$work/common/completions" "$work/common/man" "$work/common/systemd" "$work/out"

scripts/build.sh "$work/native" ./plugins/portmap-shim
for shell in bash zsh fish; do
	"$work/native/portmap-shim" completion $shell >"$work/common/completions/portmap-shim.$shell"
done
CGO_ENABLED=0 GOFLAGS=-trimpath go run ./plugins/internal/ops/manpages "$work/common/man"
gzip -n "$work"/common/man/*
install -m 644 LICENSE conf/alerts.yaml "$work/common"
install -m 644 conf/*.service conf/*.timer "$work/common/systemd"

for ARCH in $arches; do
	name=${release}_linux_$ARCH
	GOOS=linux GOARCH=$ARCH scripts/build.sh "$work/bin/$ARCH" ./plugins/portmap-shim ./plugins/iptables-shim ./plugins/portmap-shim-agent
	cp -R "$work/common" "$work/$name"
	cp "$work/bin/$ARCH"/* "$work/$name"

	cp conf/packaging/*.sh "$work/$name"
	scripts/rpm.sh "$work/$name" "$ARCH" "$work/out/$name.rpm"
	[ "$ARCH" != arm ] || ARCH=arm7 # nfpm's name for what Go builds by default
	(config=$PWD/conf/packaging/nfpm.yaml && cd "$work/$name" &&
		ARCH=$ARCH "$nfpm" package --config "$config" --packager deb --target "$work/out/$name.deb" >/dev/null)

	# The tarball's binaries are not a package manager's, so its units look in /usr/local/bin.
	rm "$work/$name"/*.sh
	sed -i 's|^ExecStart=/usr/bin/|ExecStart=/usr/local/bin/|' "$work/$name"/systemd/*.service
	archive "$name.tar.gz" "$work" "$name"
	rm -r "${work:?}/$name"
done

for platform in $platforms; do
	folder=$work/kubectl/$platform
	GOOS=${platform%/*} GOARCH=${platform#*/} scripts/build.sh "$folder" ./plugins/kubectl-portmap_shim
	binary=$(ls "$folder")
	install -m 644 LICENSE "$folder"
	archive "${release}_kubectl-${platform%/*}-${platform#*/}.tar.gz" "$folder" LICENSE "$binary"
done

scripts/image.sh "$work/image" "$tag" "$work"/bin/*
archive "${release}_image.tar" "$work/image" blobs index.json oci-layout

cp -R conf/chart "$work/portmap-shim"
sed -i "s/^version: .*/version: ${VERSION#v}/; s/^appVersion: .*/appVersion: \"$tag\"/" "$work/portmap-shim/Chart.yaml"
archive "${release}_chart.tgz" "$work" portmap-shim

(cd "$work/out" && sha256sum portmap-shim_* >SHA256SUMS)
mkdir -p "$out"
rm -f "$out"/portmap-shim_*
mv "$work"/out/* "$out"
cat "$out/SHA256SUMS"
