#!/bin/sh
# image.sh FOLDER TAG BINARIES...: writes into FOLDER an OCI image layout that has one image for each
# folder of binaries, which is named after its GOARCH. Each image is what conf/Containerfile describes.
set -eu
layout=$1 tag=$2
shift 2
: "${VERSION:?}" "${COMMIT:?}" "${SOURCE_DATE_EPOCH:?}"
type=application/vnd.oci.image
recipe=$(dirname "$0")/../conf/Containerfile
entrypoint=$(sed -n 's/^ENTRYPOINT //p' "$recipe")
environment=$(sed -n 's/^ENV \(.*\)/"\1"/p' "$recipe" | paste -sd,)
created=$(date -u -d "@$SOURCE_DATE_EPOCH" +%FT%TZ)
draft=$layout/draft
mkdir -p "$layout/blobs/sha256"

digest() { sha256sum <"$draft" | cut -d ' ' -f 1; }

# store KIND: makes a blob of the draft, and prints the members of its descriptor.
store() {
	printf '"mediaType":"%s","digest":"sha256:%s","size":%s' "$type.$1" "$(digest)" "$(wc -c <"$draft")"
	mv "$draft" "$layout/blobs/sha256/$(digest)"
}

manifests=
for binaries; do
	arch=${binaries##*/}
	platform="\"os\":\"linux\",\"architecture\":\"$arch\""
	[ "$arch" != arm ] || platform=$platform',"variant":"v7"'

	tar -C "$binaries" --format=ustar --owner=0 --group=0 --numeric-owner --mtime="@$SOURCE_DATE_EPOCH" -cf "$draft" \
		iptables-shim portmap-shim portmap-shim-agent
	diff_id=$(digest)
	gzip -n "$draft" && mv "$draft.gz" "$draft"
	layer=$(store layer.v1.tar+gzip)

	cat >"$draft" <<-END
		{$platform,"created":"$created","rootfs":{"type":"layers","diff_ids":["sha256:$diff_id"]},
		"config":{"Entrypoint":$entrypoint,"Env":[$environment],"Labels":{"org.opencontainers.image.version":"$VERSION",
		"org.opencontainers.image.revision":"$COMMIT","org.opencontainers.image.licenses":"Apache-2.0"}}}
	END
	config=$(store config.v1+json)

	echo "{\"schemaVersion\":2,\"mediaType\":\"$type.manifest.v1+json\",\"config\":{$config},\"layers\":[{$layer}]}" >"$draft"
	manifests="$manifests${manifests:+,}{$(store manifest.v1+json),\"platform\":{$platform}}"
done

echo "{\"schemaVersion\":2,\"mediaType\":\"$type.index.v1+json\",\"manifests\":[$manifests]}" >"$draft"
index=$(store index.v1+json)
# containerd takes an imported image's name from the second annotation.
cat >"$layout/index.json" <<-END
	{"schemaVersion":2,"mediaType":"$type.index.v1+json","manifests":[{$index,"annotations":{
	"org.opencontainers.image.ref.name":"$tag","io.containerd.image.name":"localhost/portmap-shim:$tag"}}]}
END
echo '{"imageLayoutVersion":"1.0.0"}' >"$layout/oci-layout"
