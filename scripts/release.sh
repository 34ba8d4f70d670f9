# shellcheck shell=sh
# Sourced at the root of the source tree. Names the release in VERSION, COMMIT and
# SOURCE_DATE_EPOCH, unless the caller has set them.
#
# VERSION is the tag (v1.2.0), that and the commits since (v1.2.0+3.gabc1234), or
# with no tag v0.0.0+COMMITS.gabc1234. Package managers put these in the right order.

# A tree that is no checkout may still lie inside another project's.
if [ -e .git ] && head=$(git rev-parse --verify --quiet HEAD 2>/dev/null); then
	described=$(git describe --tags --match 'v[0-9]*' 2>/dev/null) ||
		described=v0.0.0-$(git rev-list --count HEAD)-g$(git rev-parse --short=7 HEAD)
	: "${VERSION:=$(echo "$described" | sed -E 's/-([0-9]+)-g([0-9a-f]{7})[0-9a-f]*$/+\1.g\2/')}"
	: "${COMMIT:=$head$(git --no-optional-locks status --porcelain --untracked-files=no | sed -n '1s/.*/-dirty/p')}"
	: "${SOURCE_DATE_EPOCH:=$(git log -1 --no-show-signature --format=%ct)}"
fi
: "${VERSION:=v0.0.0}" "${COMMIT:=unknown}" "${SOURCE_DATE_EPOCH:=946684800}"

case $VERSION in
*[!0-9A-Za-z.+-]* | v[!0-9]* | [!v0-9]*)
	echo "VERSION is \"$VERSION\", and must be like v1.2.0 or v1.2.0-rc1" >&2
	exit 2
	;;
esac
export VERSION COMMIT SOURCE_DATE_EPOCH
