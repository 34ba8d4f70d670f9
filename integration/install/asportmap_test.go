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

func TestAsPortmapKeepsTheOriginalRunnable(t *testing.T) {
	t.Parallel()
	for name, makeStock := range map[string]string{
		"file":              "",
		"hard link":         "ln -f cni portmap",
		"relative link":     "ln -sf cni portmap",
		"link from outside": "ln -sf ../bin/./cni portmap",
		"absolute link":     "ln -sf $PWD/cni portmap",
	} {
		t.Run(name, func(t *testing.T) {
			run(t, func(n node) {
				n.WriteFile(binDir+"/cni", multiCall, 0o755)
				n.Sh("cd " + binDir + "; " + makeStock)
				before := n.Tree()

				n.must("install --as-portmap")
				n.Exec(words(n.nextRelease(), "install --as-portmap")).OK()
				n.holds(conflist, stock)
				n.holds(binDir+"/cni", multiCall)
				n.isRunnableStock(savedStock)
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
		n.must("install --as-portmap")
		comeBack("second")
		n.isCopyOf(shim, testbed.Shim)

		n.must("install --as-portmap")
		n.isCopyOf(portmap, testbed.Shim)
		n.isCopyOf(savedStock, "/run/stock")

		comeBack("third")
		n.Contains(n.must("uninstall"), "stock portmap is back already")
		n.isCopyOf(portmap, "/run/stock")
	})
}

func TestOurOwnBinaryIsNeverTakenForTheOriginal(t *testing.T) {
	run(t, func(n node) {
		n.Sh("cp " + n.nextRelease() + " " + portmap)
		n.Lacks(n.must("install --as-portmap"), "saved")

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
		n.must("install --as-portmap")
		testbed.Equal(n.Node, "link", n.Sh("readlink "+portmap), "portmap-shim\n")
		n.ForwardsThroughShim()
	})
}

func TestDeletedPortmapIsRestoredFromTheOriginal(t *testing.T) {
	run(t, func(n node) {
		n.must("install --as-portmap")
		n.Must(os.Remove(portmap))
		n.must("uninstall")
		n.isRunnableStock(portmap)
	})
}
