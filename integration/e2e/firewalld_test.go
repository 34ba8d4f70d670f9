//go:build e2e

package e2e

import (
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

func TestRemedyForAZoneThatFirewalldForgot(t *testing.T) {
	withFirewalls(t, func(n *testbed.Node) {
		startFirewalld(n, map[testbed.Store]string{testbed.Legacy: "iptables", testbed.IptablesNFT: "nftables"}[n.Store])
		d := n.DeployStock()
		n.WriteFile(testbed.DeployedConflist, strings.Replace(testbed.StockConflist, `"subnet": "10.99.0.0/24"`,
			`"ranges": [[{"subnet": "10.99.0.0/24"}], [{"subnet": "fd00:99::/64"}]]`, 1), 0o644)
		n.Sh("ip -n lan route add default via " + testbed.NodeV4)
		n.Client.Serve("", 443, "outside")
		pod, outside := d.Launch("a", 0), testbed.TCP(443).At(testbed.ClientV4)
		const sources = "firewall-cmd --zone=trusted --list-sources"
		pod.Expect(outside, "outside")
		n.Lacks(n.Command("repair").OK().Stdout, "firewall")

		n.Sh("firewall-cmd --reload")
		pod.Expect(outside, testbed.Nobody)
		n.Contains(n.Command("repair").OK().Stdout, "restored the rules of firewall")

		pod.Expect(outside, "outside")
		n.Contains(n.Sh(sources), "10.99.0.2/32", "fd00:99::2/128")
		n.Lacks(n.Command("repair").OK().Stdout, "firewall")

		// Wrapped, the plugin removes what it added before, and still turns to firewalld.
		n.Command("install", "--conf-dir", testbed.DeployedConfDir).OK()
		wrapped := d.Launch("b", 0)
		n.Sh("firewall-cmd --reload")
		n.Command("repair").OK()
		wrapped.Expect(outside, "outside")
		n.Lacks(n.Rules(), "CNI-FORWARD")
		d.Retire(wrapped, 0)
		d.Retire(pod, 0)
		n.Lacks(n.Sh(sources)+n.Rules(), "10.99.0.", "fd00:99::")
	}, testbed.Legacy, testbed.IptablesNFT)
}
