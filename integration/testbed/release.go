package testbed

import (
	"fmt"
	"strings"
)

// Release is an iptables that Debian no longer serves. A script stands in for it:
// it prints that release's banner, takes only its wait flags, has its known
// defects, and hands the rest to the machine's own binary. Later releases are
// tested for real, in integration/matrix.
type Release struct {
	Version string
	// Store is Legacy or IptablesNFT.
	Store Store
	// Wait and RestoreWait are the flags that it takes.
	Wait, RestoreWait WaitFlags
}

// WaitFlags is how far a tool can be told to wait for the xtables lock.
type WaitFlags string

// Each takes the flags of those before it too.
const (
	// NoLock takes no flag, and no lock either.
	NoLock WaitFlags = "none"
	// BareWait takes -w.
	BareWait WaitFlags = "bare"
	// TimedWait takes -w SECONDS.
	TimedWait WaitFlags = "timed"
	// PolledWait takes -W MICROSECONDS.
	PolledWait WaitFlags = "polled"
)

// Releases has one on each side of every change to the wait flags, and those with a defect.
var Releases = []Release{
	{"1.4.21", Legacy, BareWait, NoLock},
	{"1.6.0", Legacy, TimedWait, NoLock},
	{"1.6.1", Legacy, PolledWait, NoLock},
	{"1.6.2", Legacy, PolledWait, PolledWait},
	{"1.8.2", IptablesNFT, PolledWait, PolledWait},
	{"1.8.4", IptablesNFT, PolledWait, PolledWait},
}

func (r Release) String() string {
	return r.Version + "-" + strings.TrimPrefix(string(r.Store), "iptables-")
}

const releaseScript = `#!/bin/bash
name=${0##*/} takes=%s
refuse() { echo "$name v%[2]s: unknown option \"$1\"" >&2; exit 2; }
for word; do
	case $takes,$previous,$word in
	*,--version) [[ %[2]s < 1.6.2 && $name = *-restore ]] && refuse $word; echo "$name v%[2]s%s"; exit ;;
	none,*,-w | none,*,-W | bare,*,-W | timed,*,-W | bare,-w,[0-9]*) refuse $word ;;
	esac
	previous=$word
done
[ $takes = none ] && export XTABLES_LOCKFILE=/run/testbed/unshared.$$
real=%s/${name/tables/tables-%s}
%s
exec $real "$@"
`

// defects are what a release's script does before it runs the real binary, by Release.String.
var defects = map[string]string{
	// A rule's comment is kept apart from its matches and comes back as the last
	// of them, so a deletion that names it before another match finds no rule.
	"1.8.2-nft": `comment=' -m comment --comment ("([^"\\]|\\.)*"|[^" ]+)'
set -o pipefail
if [[ $name = *-restore ]]; then
	input=$(cat)
	line=$(grep -Enm1 -e "^-D .*$comment -m " <<<"$input") && { echo "$name: line ${line%%:*} failed" >&2; exit 1; }
	exec < <(sed -E "s/^(-D .*)( -m multiport .*)($comment)/\1\3\2/" <<<"$input")
fi
$real "$@" | sed -E "s/($comment)( -m .*)( -j )/\4\1\5/"
exit`,

	// With --noflush, input is buffered up to the first command that needs the
	// whole table. The rest of a buffered chain declaration is taken for a line.
	"1.8.4-nft": `if [[ $name = *-restore && " $* " =~ \ (-n|--noflush)\  ]]; then
	input=$(cat)
	line=$(grep -Enm1 '^(:|-[DCSLZ]|-. [^ ]+ [0-9])' <<<"$input")
	if [[ $line =~ ^([0-9]+):: ]]; then
		printf "Bad argument \140-'\nError occurred at line: %d\n" $((BASH_REMATCH[1] + 1)) >&2
		exit 2
	fi
	exec <<<"$input"
fi`,
}

// InstallRelease puts a release's plain commands into a folder, in place of any that it had.
func (n *Node) InstallRelease(dir string, r Release) {
	n.Helper()
	mode, suffix := strings.TrimPrefix(string(r.Store), "iptables-"), ""
	if strings.HasPrefix(r.Version, "1.8") {
		suffix = map[Store]string{Legacy: " (legacy)", IptablesNFT: " (nf_tables)"}[r.Store]
	}
	for _, command := range commands {
		takes := r.Wait
		if strings.HasSuffix(command, "-restore") {
			takes = r.RestoreWait
		} else if strings.HasSuffix(command, "-save") {
			takes = NoLock
		}
		n.WriteFile(dir+"/"+command, fmt.Sprintf(releaseScript, takes, r.Version, suffix, ToolDir, mode, defects[r.String()]), 0o755)
	}
}
