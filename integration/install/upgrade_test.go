package install_test

import (
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

const (
	testdata        = testbed.CheckoutDir + "/integration/install/testdata"
	wrappedFirewall = `{"type": "iptables-shim", "delegate": {"type": "firewall"}}`
)

// handWrapped is the sample's conflist without install's edits. Its wrapper around firewall is not in the journal.
var handWrapped = strings.Replace(stock, `{"type": "firewall"}`, wrappedFirewall, 1)

// installedByEditing leaves the node as an earlier release's `install --wrap bridge` did.
func (n node) installedByEditing() {
	n.Sh("cp -r " + testdata + "/format-1/. " + testbed.DeployedRoot + "; cp " + testbed.Shim + " " + testbed.Wrapper + " " + binDir)
}

func TestUpgradeTakesTheNamesAndPutsTheConflistBackWithPodsRunning(t *testing.T) {
	testbed.Each(t, func(bed *testbed.Node) {
		n := node{bed.DeployStock()}
		n.installedByEditing()
		edited := n.Text(conflist)
		older, cached := n.Launch("older", 8080), n.Launch("cached", 8081)

		n.must("install --binaries-only")
		n.holds(conflist, edited)
		n.Contains(n.must("install"), "edited "+conflist)
		n.holds(conflist, handWrapped)
		n.expectOurs(binDir, allNames)
		n.Lacks(n.Text(journal), "files")
		n.ForwardsThroughShim()
		n.Client.Expect(testbed.TCP(8080), "older")
		n.Retire(older, 8080)

		// podman tears a pod down with the conflist that its ADD had.
		n.WriteFile(conflist, edited, 0o644)
		n.Retire(cached, 8081)
		n.Lacks(n.Rules(), "10.99.0.")
		n.must("uninstall --all --purge")
	}, testbed.Legacy, testbed.IptablesNFT)
}

func TestUpgradeKeepsTheEditThatIsAllThatKeepsStockOut(t *testing.T) {
	run(t, func(n node) {
		n.installedByEditing()
		n.must("install --as-portmap=false")
		n.holds(conflist, retyped(handWrapped))
		n.must("uninstall")
		n.holds(conflist, handWrapped)
	})
}

func TestUpgradeGivesAPortmapToAFolderThatHasNone(t *testing.T) {
	run(t, func(n node) {
		n.installedByEditing()
		n.Sh("mkdir -p /var/lib/cni/bin; mv " + portmap + " /var/lib/cni/bin")
		n.must("install")
		n.holds(conflist, handWrapped)
		n.ForwardsThroughShim()
	})
}

func TestUndoKeepsEditsMadeSinceAndFollowsCopies(t *testing.T) {
	run(t, func(n node) {
		multus := func(delegate string) string {
			return `{"name": "multus", "type": "multus", "delegates": [` + delegate + `]}`
		}
		n.installedByEditing()
		want := handWrapped
		for _, edit := range [][2]string{{`"cni9"`, `"cni7", "mtu": 1400`}, {`"plugins": [`, `"plugins": [{"type": "tuning"},`}} {
			n.edit(edit[0], edit[1])
			want = strings.Replace(want, edit[0], edit[1], 1)
		}
		n.WriteFile(confDir+"/00-multus.conf", multus(n.Text(conflist)), 0o644)
		n.Must(os.Rename(conflist, second))

		n.must("uninstall")
		n.holds(second, want)
		n.holds(confDir+"/00-multus.conf", multus(want))
	})
}

func TestUndoReachesEveryFileThatARuntimeLoads(t *testing.T) {
	run(t, func(n node) {
		const single = `{"cniVersion": "1.0.0", "name": "one", "nerdctlID": "f", "type": "portmap"}`
		loaded := []string{"/a.conf", "/b.json", "/pods/ports.conf", "/shop/nerdctl-front.conflist"}
		for _, name := range append(loaded, "/c.conf.bak") {
			n.WriteFile(confDir+name, retyped(single), 0o644)
		}
		n.must("uninstall --all")
		for _, name := range loaded {
			n.holds(confDir+name, single)
		}
		n.holds(confDir+"/c.conf.bak", retyped(single))
	})
}

func TestUndoKeepsTheFileItselfAndTellsItsWatcher(t *testing.T) {
	run(t, func(n node) {
		n.installedByEditing()
		n.Sh(`mv ` + conflist + ` /opt/cni/source; chmod 440 /opt/cni/source; ln -s ../source ` + conflist)
		const facts = `stat -c '%N %i %a %u:%g' /opt/cni/source ` + confDir + `/*`
		before := n.Sh(facts)
		// containerd reloads on a write, a removal or a rename in its folder, and on nothing else.
		watcher, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
		n.Must(err)
		_, err = unix.InotifyAddWatch(watcher, confDir, unix.IN_DELETE)
		n.Must(err)

		n.must("install")
		n.holds(conflist, handWrapped)
		testbed.Equal(n.Node, "files", n.Sh(facts), before)
		_, err = unix.Read(watcher, make([]byte, 4096))
		n.Must(err)
	})
}

func TestDryRunPrintsADiffThatGitApplies(t *testing.T) {
	run(t, func(n node) {
		asSaved := func(text string) string { return strings.TrimSpace(strings.ReplaceAll(text, "\n", "\r\n")) }
		n.installedByEditing()
		n.WriteFile(conflist, asSaved(n.Text(conflist)), 0o644)
		before := n.Tree()

		plan := n.must("install --dry-run")
		n.Contains(plan, "would save "+portmap, "would copy "+bridge, "would edit "+conflist)
		n.ExpectTree("after a dry run", before)
		testbed.Equal(n.Node, "state", n.Sh("find /var/lib /var/log /run/portmap-shim -mindepth 1 || true"), "")

		n.Exec([]string{"git", "apply", "--whitespace=nowarn"}, testbed.Stdin(plan)).OK()
		n.holds(conflist, asSaved(handWrapped))
	})
}

func TestConflistThatBrokeSinceGoesBackOnceItIsCorrected(t *testing.T) {
	run(t, func(n node) {
		n.installedByEditing()
		n.edit(`"pods",`, `"pods",,`)
		n.fails(1, "uninstall --purge", conflist+": line 3, column 18", "still needed")

		n.edit(",,", ",")
		n.must("uninstall")
		n.holds(conflist, handWrapped)
	})
}
