package install_test

import (
	"os"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

const second = confDir + "/20-second.conflist"

func TestUninstallLeavesWhatWasWrittenByHand(t *testing.T) {
	run(t, func(n node) {
		const later = confDir + "/30-later.conflist"
		n.WriteFile(second, named("second", switched), 0o644)
		n.must("install --wrap firewall")
		n.WriteFile(later, named("later", switched), 0o644)

		for range 2 {
			n.Contains(n.must("uninstall"), second, later, "--all")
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
		for _, loss := range []string{"rm", "truncate -s 20", "echo {} >"} {
			n.installedByEditing()
			n.must("install --binaries-only --as-portmap")
			n.Sh(loss + " " + journal)
			n.Contains(n.must("uninstall --purge"), "there is no journal")
			n.ExpectTree("after "+loss, before)
		}
	})
}

// A release that reads only format 1 would purge the originals of the wrapped plugins.
func TestJournalHasFormat2WhilePluginsAreWrapped(t *testing.T) {
	run(t, func(n node) {
		n.must("install")
		n.isCopyOf(journal, testdata+"/format-2/journal.json")
		for _, line := range []string{"install --wrap=", "uninstall"} {
			n.must("install")
			n.must(line)
			n.Contains(n.Text(journal), `"format": 1`)
		}
	})
}

func TestJournalOfANewerReleaseIsLeftAlone(t *testing.T) {
	run(t, func(n node) {
		n.must("install")
		n.WriteFile(journal, `{"format": 3, "files": "elsewhere"}`, 0o644)
		before := n.Tree()
		n.fails(1, "uninstall", "version-skew", journal)
		n.fails(1, "install", "version-skew", journal)
		n.ExpectTree("after the refusals", before)
	})
}

func TestUninstallDoesNotSwitchToAStockThatIsGone(t *testing.T) {
	run(t, func(n node) {
		n.installedByEditing()
		n.Must(os.Remove(portmap))
		n.fails(1, "uninstall --purge", "there is no stock portmap", "--force")
		n.ForwardsThroughShim()

		n.must("uninstall --force")
		n.holds(conflist, handWrapped)
	})
}

func TestUninstallFindsEveryFolderThatInstallWasRunOn(t *testing.T) {
	run(t, func(n node) {
		before := n.Tree()
		n.installedByEditing()
		n.Command("uninstall", "--purge", "--all", "--conf-dir", "/run/another").OK()
		n.ExpectTree("after the purge", before)
		testbed.Equal(n.Node, "output", n.must("uninstall --purge"), "Nothing needs to change.\n")
	})
}
