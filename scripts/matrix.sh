#!/bin/bash
# matrix.sh [RUN [STORIES]]: runs the tests of integration/matrix whose names match RUN, after
# installing the emulators that they need. STORIES narrows what runs on each system.
set -euo pipefail
cd "$(dirname "$0")/.."
run=${1:-.}

tests=$(go test -tags matrix -list "${run%%/*}" ./integration/matrix)
if [[ $tests != Test* ]]; then
	echo "matrix: no test matches '$run'" >&2
	exit 1
fi
needs=(unshare:util-linux depmod:kmod xz:xz-utils cpio:cpio)
[[ ! $tests =~ Kernel|Architecture|386 ]] || needs+=(qemu-system-x86_64:qemu-system-x86)
[[ ! $tests =~ Architecture ]] || needs+=(qemu-system-aarch64:qemu-system-arm qemu-system-s390x:qemu-system-misc)
scripts/packages.sh "${needs[@]}"

exec go test -tags matrix -count=1 -timeout 0 -v -run "$run" ./integration/matrix -stories "${2:-}"
