package wrapper

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

const (
	dualStack = `"ipMasq": true, "ipam": {"type": "host-local", "ranges": [[{"subnet": "10.99.0.0/24"}], [{"subnet": "fd00:99::/64"}]],
		"routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]}`
	plainBridge   = `{"type": "bridge", "bridge": "cni9", "isGateway": true, ` + dualStack + `}`
	plainFirewall = `{"type": "firewall"}`
	dropByDefault = "for tool in iptables ip6tables; do $tool -P FORWARD DROP; done"
)

func wrapped(plugin string) string { return `{"type": "iptables-shim", "delegate": ` + plugin + `}` }

func deploy(n *testbed.Node, plugins ...string) testbed.Deployment {
	d := n.DeployStock()
	n.Sh("ln -s " + testbed.Shim + " " + testbed.Wrapper + " " + testbed.DeployedBinDir)
	n.WriteFile(testbed.DeployedConflist, fmt.Sprintf(`{"cniVersion": "1.0.0", "name": "pods", "plugins": [%s]}`, strings.Join(plugins, ", ")), 0o644)
	n.Client.Serve(testbed.ClientV4, 443, "outside")
	n.Client.Serve(testbed.ClientV6, 443, "outside")
	return d
}

// pluginRules lists the rules of every store, in an order that does not depend on who wrote them when.
func pluginRules(n *testbed.Node) string {
	var rules []string
	for _, store := range []testbed.Store{testbed.Legacy, testbed.IptablesNFT} {
		for line := range strings.Lines(n.Rules(store)) {
			if strings.Contains(line, "CNI-") {
				rules = append(rules, string(store)+" "+line)
			}
		}
	}
	for line := range strings.Lines(n.Sh("nft list table inet cni_plugins_masquerade || true")) {
		if strings.Contains(line, "addr") || strings.Contains(line, "goto") || strings.Contains(line, "hook") {
			rules = append(rules, line)
		}
	}
	slices.Sort(rules)
	return strings.Join(rules, "")
}

func expectOutbound(n *testbed.Node, pod *testbed.Pod) {
	n.Helper()
	testbed.Equal(n, "the pod's IPv4 source", pod.SeenAs(testbed.TCP(443).At(testbed.ClientV4)), testbed.NodeV4)
	testbed.Equal(n, "the pod's IPv6 source", pod.SeenAs(testbed.TCP(443).At(testbed.ClientV6)), testbed.NodeV6)
}

func TestRepairRestoresTheOtherPluginsRulesAsTheyWroteThem(t *testing.T) {
	t.Parallel()
	for name, plugins := range map[string][]string{
		"bridge and firewall": {plainBridge, plainFirewall},
		"wrapped, with isolation": {
			wrapped(plainBridge), wrapped(`{"type": "firewall", "backend": "iptables", "ingressPolicy": "isolated", "iptablesAdminChainName": "OWN"}`),
		},
		"ptp in nftables": {`{"type": "ptp", "ipMasqBackend": "nftables", ` + dualStack + `}`, plainFirewall},
	} {
		t.Run(name, func(t *testing.T) {
			onIptables(t, func(n *testbed.Node) {
				d := deploy(n, plugins...)
				a, b := d.Launch("a", 0), d.Launch("b", 0)
				before := pluginRules(n)
				n.Lacks(n.Command("repair").OK().Stdout, "restored")
				n.ReloadFirewall()
				n.Sh(dropByDefault)

				n.Contains(n.Command("repair", "--dry-run").Stdout, "the ipMasq rules of", "the rules of firewall")
				testbed.Equal(n, "rules after a dry run", pluginRules(n), "")
				testbed.Equal(n, "actions", strings.Count(n.Command("repair").OK().Stdout, "restored"), 4)

				expectOutbound(n, a)
				testbed.Equal(n, "rules", pluginRules(n), before)
				n.Lacks(n.Command("repair").OK().Stdout, "restored")
				d.Retire(a, 0)
				d.Retire(b, 0)
				n.Lacks(pluginRules(n), "10.99.0.", "fd00:99:")
			})
		})
	}
}

func TestRestoredAcceptsStayBehindTheIsolation(t *testing.T) {
	onIptables(t, func(n *testbed.Node) {
		deploy(n, plainBridge, `{"type": "firewall", "ingressPolicy": "same-bridge"}`).Launch("a", 0)
		before := n.Sh("iptables -S FORWARD")
		for _, loss := range []string{"-D FORWARD 2", "-D FORWARD 1", "-F"} {
			n.Sh("iptables " + loss)
			n.Contains(n.Command("doctor").Stdout, "missing-rules", "the rules of firewall")
			n.Command("repair").OK()
			n.Lacks(n.Command("doctor").Stdout, "missing-rules")
			testbed.Equal(n, "after "+loss, n.Sh("iptables -S FORWARD"), before)
		}
	})
}

func TestAPluginThatIsNotWrappedGetsItsRulesInTheIptablesOnItsPath(t *testing.T) {
	testbed.On(t, testbed.IptablesNFT, func(n *testbed.Node) {
		d := deploy(n, plainBridge, wrapped(plainFirewall))
		n.KubeletUses(testbed.Legacy)
		d.Launch("a", 0)
		before := pluginRules(n)
		n.ReloadFirewall()
		n.KubeletUses(testbed.Legacy)

		n.Command("repair").OK()

		testbed.Equal(n, "rules", pluginRules(n), before)
	})
}

func TestNoRuleIsRestoredForAPodThatIsGone(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		d := deploy(n, plainBridge, plainFirewall)
		gone, staying := d.Launch("gone", 0), d.Launch("staying", 0)
		n.Sh("ip -n gone link del eth0")
		gone.Kill()
		n.ReloadFirewall()

		n.Command("repair").OK()

		n.Lacks(pluginRules(n), "10.99.0.2")
		expectOutbound(n, staying)
	})
}

func TestRulesAreTakenBackIfTheirPodWasDeletedDuringTheWrite(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		deploy(n, plainBridge, plainFirewall).Launch("a", 0)
		n.ReloadFirewall()
		for _, tool := range []string{"iptables-restore", "iptables-legacy-restore"} {
			n.WriteFile("/usr/sbin/"+tool, fmt.Sprintf(`#!/bin/sh
				[ "$1" = --version ] || %[1]s/ip -n a link del eth0 2>/dev/null; exec %[1]s/iptables-legacy-restore "$@"`, testbed.ToolDir), 0o755)
		}

		n.Lacks(n.Command("repair").OK().Stdout, "restored")

		n.Lacks(pluginRules(n), "10.99.0.", "fd00:99:")
	})
}
