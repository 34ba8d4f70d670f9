package xtables_test

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
)

var (
	byCommand = xtables.Invocation{Args: []string{"-t", "nat", "-N", "BY-COMMAND"}}
	byRestore = xtables.Invocation{Tool: xtables.Restore, Args: []string{"--noflush"}, Stdin: []byte("*nat\n-N BY-RESTORE\nCOMMIT\n")}
	modeOf    = map[Store]xtables.Mode{Legacy: xtables.Legacy, IptablesNFT: xtables.NFT}
)

// primed returns a finder that has probed already, so that a short deadline is for the command alone.
func primed(n *Node) *xtables.Finder {
	var finder xtables.Finder
	_, err := finder.Find(n.Context(), modeOf[n.Store], xtables.IPv4)
	n.Must(err)
	return &finder
}

func runWithin(n *Node, finder *xtables.Finder, limit time.Duration, invocation xtables.Invocation) error {
	ctx, cancel := context.WithTimeout(n.Context(), limit)
	defer cancel()
	_, err := finder.Run(ctx, modeOf[n.Store], xtables.IPv4, invocation)
	return err
}

func TestTheModeFollowsTheKernelAndCommandsFollowTheMode(t *testing.T) {
	Each(t, func(n *Node) {
		n.Install(map[Store]Sbin{Legacy: NFTDefault, IptablesNFT: LegacyDefault}[n.Store])
		n.KubeletUses(n.Store)
		var finder xtables.Finder

		mode := finder.Mode(n.Context()).Mode
		_, err := finder.Run(n.Context(), mode, xtables.IPv6, byRestore)

		n.Must(err)
		n.Contains(n.Sh("ip6tables-"+string(modeOf[n.Store])+"-save"), "BY-RESTORE")
		for _, side := range modeOf {
			has, err := xtables.HasRules(n.Context(), side)
			n.Must(err)
			Equal(n, "rules in "+string(side), has, side == mode)
		}
	}, Legacy, IptablesNFT)
}

func TestEveryLegacyReleaseRespectsTheLock(t *testing.T) {
	t.Parallel()
	for _, release := range slices.DeleteFunc(slices.Clone(Releases), func(r Release) bool { return r.Store != Legacy }) {
		t.Run(release.Version, func(t *testing.T) {
			On(t, Legacy, func(n *Node) {
				n.Install(Empty)
				n.InstallRelease("/usr/sbin", release)
				finder, unlock := primed(n), n.HoldLock()

				for _, invocation := range []xtables.Invocation{byCommand, byRestore} {
					err := runWithin(n, finder, 500*time.Millisecond, invocation)
					n.Contains(fmt.Sprint(err), "lock-timeout: "+XtablesLock+" was still held by PID 1 (xtables.test)")
				}
				n.Lacks(n.Sh("cat /proc/net/ip_tables_names"), "nat")

				time.AfterFunc(200*time.Millisecond, unlock)
				n.Must(runWithin(n, finder, time.Minute, byRestore))
				n.Must(runWithin(n, finder, time.Minute, byCommand))
				n.Contains(n.Rules(Legacy), "BY-COMMAND", "BY-RESTORE")
			})
		})
	}
}

// restoreThat puts a script in the place of the restore tool of an iptables 1.4.21.
func restoreThat(n *Node, script string) *xtables.Finder {
	n.Install(Empty)
	n.InstallRelease("/usr/sbin", Releases[0])
	n.WriteFile("/usr/sbin/iptables-restore", "#!/bin/sh\n"+script, 0o755)
	return primed(n)
}

func TestTheLockIsHeldForAsLongAsAnOldRestoreRuns(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		finder := restoreThat(n, "! flock -n "+XtablesLock+" true && grep -q @xtables /proc/net/unix")
		n.Must(runWithin(n, finder, time.Minute, byRestore))
		Equal(n, "held afterwards", xtables.InspectLock(mountns.Here()).Held, false)
	})
}

// Red Hat's 1.4.21 has the lock from a later release.
func TestAnOldRestoreThatTakesTheLockItselfIsLeftTo(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		finder := restoreThat(n, "flock -n "+XtablesLock+" true || { echo 'Another app is currently holding the xtables lock' >&2; exit 4; }")
		n.Must(runWithin(n, finder, time.Minute, byRestore))
	})
}

func TestOnlyContentionThatCommittedNothingIsRetried(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		const busy = "Resource temporarily unavailable"
		twoTables := xtables.Invocation{Tool: xtables.Restore, Stdin: []byte("*nat\nCOMMIT\n*raw\nCOMMIT\n")}
		for _, row := range []struct {
			says       string
			invocation xtables.Invocation
			tries      int
		}{{busy, byRestore, 3}, {busy, twoTables, 1}, {"line 2 failed", byRestore, 1}} {
			n.Sh("rm -f /run/tries")
			finder := restoreThat(n, "cat >>/run/tries; [ $(grep -c nat /run/tries) = 3 ] || { echo "+row.says+" >&2; exit 4; }")

			err := runWithin(n, finder, time.Minute, row.invocation)

			Equal(n, "what the tries were given", n.Sh("cat /run/tries"), strings.Repeat(string(row.invocation.Stdin), row.tries))
			Equal(n, "success", err == nil, row.tries == 3)
		}
	})
}

func TestContentionUntilTheDeadlineIsNotTakenForAHang(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		finder := restoreThat(n, "[ -e /run/tried ] && "+HungCommand+"; touch /run/tried; echo Resource temporarily unavailable >&2; exit 4")
		n.Contains(fmt.Sprint(runWithin(n, finder, 3*time.Second, byRestore)), "lock-timeout: ", "Resource temporarily unavailable")
	})
}

func TestWithoutWaitingAHeldLockFailsAtOnce(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		finder := primed(n)
		finder.Trace = func(command xtables.Traced) { n.Errorf("ran %q, which would wait", command.Words) }
		defer n.HoldLock()()

		_, err := finder.Run(xtables.WithoutWaiting(n.Context()), xtables.Legacy, xtables.IPv4, byCommand)

		n.Contains(fmt.Sprint(err), "lock-timeout: ", "PID 1")
	})
}

func TestARefusedCommandKeepsItsStatusAndWords(t *testing.T) {
	Each(t, func(n *Node) {
		result, err := primed(n).Run(n.Context(), modeOf[n.Store], xtables.IPv4, xtables.Invocation{Args: []string{"-F", "ABSENT"}})
		Equal(n, "status", result.Status, 1)
		n.Contains(fmt.Sprint(err), "unknown: ", "/usr/sbin/iptables v1.", "No chain/target/match by that name")
	}, Legacy, IptablesNFT)
}

func TestASurveyHasAVerdictOnEveryCandidate(t *testing.T) {
	Run(t, func(n *Node) {
		n.WriteFile("/usr/sbin/iptables", "#!/bin/sh\necho hello\n", 0o755)
		var said []string
		for _, verdict := range new(xtables.Finder).Survey(n.Context(), xtables.IPv4) {
			said = append(said, fmt.Sprint(filepath.Base(verdict.Path), ":", verdict.Mode, ":", verdict.Rejection != nil))
		}
		Equal(n, "verdicts", strings.Join(said, " "), "iptables::true iptables-nft:nft:false iptables-legacy:legacy:false")
	})
}
