#!/bin/sh
# fuzz.sh DURATION: runs every fuzz target for that long, one after another.
set -eu
git grep -oE '^func Fuzz\w+' -- '*_test.go' | while IFS=': ' read -r file _ target; do
	echo "== $target"
	go test -run '^$' -fuzz "^$target\$" -fuzztime "$1" "./$(dirname "$file")"
done
