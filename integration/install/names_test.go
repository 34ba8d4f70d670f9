package install_test

import (
	"os"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// multiCall stands for k3s's one binary, which knows what to be by its name.
const multiCall = "#!/bin/sh\nexec " + testbed.PeerDir + `/"${0##*/}"` + "\n"

func (n node) isRunnableStock(path string) {
	n.Helper()
	n.Contains(n.Exec([]string{path}).OK().Stderr, "CNI portmap plugin")
}

func TestTheOriginalsStayRunnable(t *testing.T) {
	t.Parallel()
	for name, makeStock := range map[string]string{
		"file":              "cp --remove-destination " + testbed.PeerDir + "/$name .",
		"hard link":         "ln -f cni $name",
		"relative link":     "ln -sf cni $name",
		"link from outside": "ln -sf ../bin/./cni $name",
		"absolute link":     "ln -sf $PWD/cni $name",
	} {
		t.Run(name, func(t *testing.T) {
			run(t, func(n node) {
				n.WriteFile(binDir+"/cni", multiCall, 0o755)
				n.Sh("cd " + binDir + "; for name in " + allNames + "; do " + makeStock + "; done")
				before := n.Tree()

				n.must("install")
				n.Exec(words(n.nextRelease(), "install")).OK()
				n.holds(conflist, stock)
				n.holds(binDir+"/cni", multiCall)
				n.isRunnableStock(savedStock)
				n.Contains(n.Exec([]string{bridge}).OK().Stderr, "CNI bridge plugin")
				n.ForwardsThroughShim()

				n.must("uninstall --purge")
				n.ExpectTree("after the purge", before)
			})
		})
	}
}

func TestStockThatCameBackIsTheNewOriginal(t *testing.T) {
	run(t, func(n node) {
		comeBack := func(release string) {
			n.Sh("{ cat " + testbed.StockPortmap + "; echo " + release + "; } | tee /run/stock >" + portmap)
		}
		n.must("install")
		comeBack("second")
		n.isCopyOf(shim, testbed.Shim)

		n.must("install --binaries-only")
		n.isCopyOf(portmap, testbed.Shim)
		n.isCopyOf(savedStock, "/run/stock")

		comeBack("third")
		n.Contains(n.must("uninstall"), "another portmap is back already")
		n.isCopyOf(portmap, "/run/stock")
	})
}

func TestOurOwnBinaryIsNeverTakenForTheOriginal(t *testing.T) {
	run(t, func(n node) {
		n.Sh("cp " + n.nextRelease() + " " + portmap)
		n.Lacks(n.must("install"), "saved "+portmap)

		n.fails(1, "uninstall --purge", "there is no original")
		n.isCopyOf(shim, testbed.Shim)
		n.ForwardsThroughShim()

		n.Must(os.Remove(conflist))
		n.Contains(n.must("uninstall --purge"), "removed "+portmap+"\n")
	})
}

func TestOperatorsOwnLinkToUsStaysALink(t *testing.T) {
	run(t, func(n node) {
		n.Sh("ln -sf portmap-shim " + portmap)
		n.must("install")
		testbed.Equal(n.Node, "link", n.Sh("readlink "+portmap), "portmap-shim\n")
		n.ForwardsThroughShim()
	})
}

func TestDeletedPortmapIsRestoredFromTheOriginal(t *testing.T) {
	run(t, func(n node) {
		n.must("install")
		n.Must(os.Remove(portmap))
		n.must("uninstall")
		n.isRunnableStock(portmap)
	})
}

func TestADamagedCopyOfOursDoesNotReplaceTheOriginal(t *testing.T) {
	run(t, func(n node) {
		n.must("install")
		for _, size := range []string{"0", "1M"} {
			n.Sh("truncate --size " + size + " " + bridge + " " + portmap)
			n.must("install")
			n.expectOurs(binDir, allNames)
			n.isCopyOf(savedStock, testbed.StockPortmap)
			n.ForwardsThroughShim()
		}
	})
}

func TestALostOriginalIsNamed(t *testing.T) {
	run(t, func(n node) {
		n.must("install")
		n.Must(os.Remove(binDir + "/portmap-shim.d/bridge"))
		n.fails(1, "install", "the original of "+bridge+" is gone")
		n.fails(1, "doctor", "plugin-missing", "install that plugin again")
		n.fails(1, "uninstall", "there is no original")

		n.Sh("cp " + testbed.PeerDir + "/bridge " + binDir)
		n.must("install")
		n.ForwardsThroughShim()
	})
}

func TestAPluginThatWouldNotRunWhenMovedKeepsItsName(t *testing.T) {
	run(t, func(n node) {
		n.Sh("mv " + bridge + " " + bridge + ".real")
		n.WriteFile(bridge, "#!/bin/sh\nexec \"$0.real\"\n", 0o755)
		n.WriteFile(binDir+"/ptp", "#!/bin/sh\necho this is no plugin\n", 0o755)
		before := n.Tree()
		n.Contains(n.must("install"), "kept "+bridge, "kept "+binDir+"/ptp")
		n.expectOurs(binDir, "firewall portmap")
		n.ForwardsThroughShim()
		n.must("uninstall --purge")
		n.ExpectTree("after the purge", before)
	})
}
