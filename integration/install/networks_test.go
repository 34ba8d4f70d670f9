package install_test

import (
	"os"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

const multusConf = confDir + "/00-multus.conf"

func multus(delegates ...string) string {
	return `{"cniVersion": "1.0.0", "name": "multus", "type": "multus", "capabilities": {"portMappings": true}, "delegates": [` + strings.Join(delegates, ", ") + `]}`
}

func nerdctls(name string) string {
	return strings.Replace(named(name, stock), "{", `{"nerdctlID": "`+strings.Repeat("f", 64)+`",`, 1)
}

func TestMultusDelegatesAreEditedAndKeepTheBinaries(t *testing.T) {
	run(t, func(n node) {
		n.Must(os.Remove(conflist))
		n.WriteFile(multusConf, multus(stock), 0o644)
		n.must("install")
		n.holds(multusConf, multus(switched))
		n.must("uninstall")
		n.holds(multusConf, multus(stock))

		n.WriteFile(multusConf, multus(switched), 0o644)
		n.fails(1, "uninstall --purge", multusConf+" names one of them")
		n.must("uninstall --purge --all")
		n.holds(multusConf, multus(stock))
	})
}

func TestUninstallFollowsAConflistThatMultusCopied(t *testing.T) {
	run(t, func(n node) {
		n.must("install --wrap bridge")
		n.WriteFile(multusConf, multus(n.Text(conflist)), 0o644)
		n.must("uninstall --purge")
		n.holds(multusConf, multus(stock))
	})
}

func TestNerdctlsNamespacesAreEditedAndNoOtherSubfolder(t *testing.T) {
	run(t, func(n node) {
		const front, byHand, backup = confDir + "/shop/nerdctl-front.conflist", confDir + "/shop/mine.conflist", confDir + "/old/10.conflist"
		n.WriteFile(front, nerdctls("front"), 0o644)
		n.WriteFile(byHand, named("mine", stock), 0o644)
		n.WriteFile(backup, stock, 0o644)
		before := n.Tree()

		n.Contains(n.must("install"), "nerdctl names stock portmap", "--as-portmap")
		n.holds(front, retyped(nerdctls("front")))
		n.holds(byHand, named("mine", switched))
		n.holds(backup, stock)
		n.must("uninstall --purge")
		n.ExpectTree("after the purge", before)
	})
}

func TestWrapDoesNotHideASubnetFromPodmanOrNerdctl(t *testing.T) {
	run(t, func(n node) {
		kept := map[string]string{"/nerdctl-front.conflist": nerdctls("front"), "/back.conflist": strings.Replace(named("back", stock), "cni9", "cni-podman1", 1)}
		for name, text := range kept {
			n.WriteFile(confDir+name, text, 0o644)
		}
		n.fails(1, "install --wrap bridge,firewall", "bridge stays unwrapped, because nerdctl", "because podman")
		for name, text := range kept {
			n.holds(confDir+name, strings.Replace(retyped(text), `{"type": "firewall"}`, `{"type": "iptables-shim", "delegate": {"type": "firewall"}}`, 1))
		}
		testbed.Equal(n.Node, "wrappers in the other network", strings.Count(n.Text(conflist), "iptables-shim"), 2)
		n.ForwardsThroughShim()
	})
}

func TestRollbackTakesInstallsFlags(t *testing.T) {
	run(t, func(n node) {
		before := n.Tree()
		n.must("install --as-portmap --wrap bridge")
		n.must("uninstall --as-portmap --wrap bridge --binaries-only --purge")
		n.ExpectTree("after the purge", before)
	})
}

func TestStrayFilesAreLeftAsTheyAreAndStopNothing(t *testing.T) {
	run(t, func(n node) {
		n.Sh("mkfifo " + confDir + "/01.conf")
		n.WriteFile(confDir+"/02.conf", "  ", 0o644)
		n.fails(1, "install", "01.conf: it is not a regular file", "02.conf: line 1")
		n.holds(confDir+"/02.conf", "  ")
		n.holds(conflist, switched)
	})
}

func TestAMissingBinaryIsPutBackEvenWhereAnAddWouldFail(t *testing.T) {
	run(t, func(n node) {
		n.must("install")
		n.Must(os.Remove(shim))
		n.WriteFile(second, strings.Replace(named("second", stock), `"portmap",`, `"portmap", "markMasqBit": 32,`, 1), 0o644)
		n.fails(1, "install", "copied "+shim, "markMasqBit")
		n.Lacks(n.Text(second), "portmap-shim")
		n.ForwardsThroughShim()
	})
}

func TestVersionFlagPrintsWhatTheCommandDoes(t *testing.T) {
	run(t, func(n node) {
		testbed.Equal(n.Node, "--version", n.Command("--version").OK().Stdout, n.Command("version").OK().Stdout)
	})
}
