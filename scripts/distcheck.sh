#!/bin/bash
# distcheck.sh [RUN]: runs the tests of integration/dist whose names match RUN, after fetching their tools.
set -euo pipefail
cd "$(dirname "$0")/.."
run=${1:-.}
tools=$PWD/.tools/conf
. scripts/fetch.sh

tests=$(go test -tags e2e -list "${run%%/*}" ./integration/dist)
[[ $tests == Test* ]] || fail "no test matches '$run'"

[[ ! $tests =~ Package ]] || scripts/packages.sh rpm:rpm dpkg:dpkg
[[ ! $tests =~ Chart ]] || once helm from_conda_forge kubernetes-helm=4.2.0
[[ ! $tests =~ Promtool ]] || once prometheus from_debian 'prometheus=2.42*'
[[ ! $tests =~ Image ]] || once skopeo from_debian 'skopeo=1.9*' libgpgme11 libassuan0 libdevmapper1.02.1

exec go test -tags e2e -count=1 -timeout 30m -run "$run" ./integration/dist
