package agent

import (
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// packaged gives the node the units in /run/units, with the binaries in the place of the package's.
func packaged(n *testbed.Node) {
	n.Sh(`mkdir /run/units; cd /run/units; cp ` + testbed.CheckoutDir + `/conf/*.{service,timer} .
		sed -i 's|^ExecStart=/usr/bin/|ExecStart=` + testbed.ProductDir + `/|' *.service`)
}

func TestSystemdAcceptsTheUnitsAndRatesTheAgentsAsHardened(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		packaged(n)
		n.Lacks(n.Sh("systemd-analyze verify --man=no /run/units/* 2>&1"), "portmap-shim")
		// systemd calls an exposure below 50 "OK".
		n.Sh("systemd-analyze security --offline=true --threshold=45 /run/units/portmap-shim-agent.service")
	})
}

func TestTimersRepairFollowsTheInstalledFolders(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		packaged(n)
		const dataDir = `"dataDir": "/var/lib/elsewhere"`
		n.DeployStock()
		n.WriteFile(conflist, strings.Replace(testbed.StockConflist, `"portmap",`, `"portmap", `+dataDir+",", 1), 0o644)
		n.Sh("mv " + binDir + " /opt/plugins")
		n.Command("install", "--bin-dir", "/opt/plugins", "--conf-dir", confDir).OK()
		n.Add(n.Pod("a"), web, testbed.Config(dataDir))
		n.ReloadFirewall()
		n.Sh("$(sed -n 's/^ExecStart=//p' /run/units/portmap-shim-repair.service)")
		n.Client.Expect(webPort, "a:80")
	})
}
