package install_test

import (
	"os"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

const second = confDir + "/20-second.conflist"

func TestUninstallKeepsEditsMadeSince(t *testing.T) {
	run(t, func(n node) {
		n.must("install --wrap bridge")
		edits := [][2]string{{`"cni9"`, `"cni7", "mtu": 1400`}, {`"plugins": [`, `"plugins": [{"type": "tuning"},`}, {`{"portMappings": true}`, `{"portMappings": true}, "snat": false`}}
		want := stock
		for _, edit := range edits {
			n.edit(conflist, edit[0], edit[1])
			want = strings.Replace(want, edit[0], edit[1], 1)
		}
		n.Must(os.Rename(conflist, second))

		n.must("uninstall")
		n.holds(second, want)
	})
}

func TestUninstallPassesOverConflistsThatWereRewrittenOrDeleted(t *testing.T) {
	run(t, func(n node) {
		n.WriteFile(second, named("second", stock), 0o644)
		n.must("install --wrap bridge")
		rewritten := strings.ReplaceAll(stock, "  ", "\t")
		n.WriteFile(conflist, rewritten, 0o644)
		n.Must(os.Remove(second))

		n.Lacks(n.must("uninstall --purge"), "edited")
		n.holds(conflist, rewritten)
		testbed.Equal(n.Node, "conflists", n.Sh("ls -A "+confDir), "10-pods.conflist\n")
	})
}

func TestUninstallLeavesWhatWasWrittenByHand(t *testing.T) {
	run(t, func(n node) {
		const later = confDir + "/30-later.conflist"
		n.WriteFile(second, named("second", switched), 0o644)
		n.must("install --wrap firewall")
		n.WriteFile(later, named("later", switched), 0o644)

		for range 2 {
			n.Contains(n.must("uninstall"), "kept "+second, "kept "+later, "--all")
			n.holds(conflist, stock)
			n.holds(second, named("second", switched))
			n.holds(later, named("later", switched))
		}
		n.fails(1, "uninstall --purge", second+" names one of them")

		n.must("uninstall --purge --all")
		n.holds(second, named("second", stock))
		n.holds(later, named("later", stock))
	})
}

func TestUninstallDoesWithoutItsJournal(t *testing.T) {
	run(t, func(n node) {
		before := n.Tree()
		for _, loss := range []string{"rm", "truncate -s 40", "echo {} >"} {
			n.must("install --as-portmap --wrap bridge")
			n.must("install")
			n.Sh(loss + " " + journal)
			n.Contains(n.must("uninstall --purge"), "there is no journal")
			n.ExpectTree("after "+loss, before)
		}
	})
}

func TestJournalOfFormat1IsStillRead(t *testing.T) {
	run(t, func(n node) {
		n.Sh("cp -r " + testbed.CheckoutDir + "/integration/install/testdata/format-1/. " + testbed.DeployedRoot)
		n.Lacks(n.must("uninstall"), "journal")
		// The wrapper around firewall is not in the journal.
		n.holds(conflist, strings.Replace(stock, `{"type": "firewall"}`, `{"type": "iptables-shim", "delegate": {"type": "firewall"}}`, 1))
	})
}

func TestJournalOfANewerReleaseIsLeftAlone(t *testing.T) {
	run(t, func(n node) {
		n.must("install")
		n.WriteFile(journal, `{"format": 2, "files": "elsewhere"}`, 0o644)
		before := n.Tree()
		n.fails(1, "uninstall", "version-skew", journal)
		n.fails(1, "install --as-portmap", "version-skew", journal)
		n.ExpectTree("after the refusals", before)
	})
}

func TestUninstallDoesNotSwitchToAStockThatIsGone(t *testing.T) {
	run(t, func(n node) {
		n.must("install --wrap bridge")
		n.Must(os.Remove(portmap))
		n.fails(1, "uninstall --purge", "there is no stock portmap in "+binDir, "--force")
		n.holds(conflist, switched)
		n.ForwardsThroughShim()

		n.Contains(n.must("uninstall --force"), "there is no stock portmap in "+binDir)
		n.holds(conflist, stock)
	})
}

func TestConflistThatBrokeSinceGoesBackOnceItIsCorrected(t *testing.T) {
	run(t, func(n node) {
		n.must("install")
		n.edit(conflist, `"pods",`, `"pods",,`)
		n.fails(1, "uninstall --purge", conflist+": line 3, column 18", "still needed")

		n.edit(conflist, ",,", ",")
		n.must("uninstall --purge")
		n.holds(conflist, stock)
	})
}

func TestUninstallFindsEveryFolderThatInstallWasRunOn(t *testing.T) {
	run(t, func(n node) {
		before := n.Tree()
		n.must("install")
		n.Command("uninstall", "--purge", "--conf-dir", "/run/another").OK()
		n.ExpectTree("after the purge", before)
		testbed.Equal(n.Node, "output", n.must("uninstall --purge"), "Nothing needs to change.\n")
	})
}
