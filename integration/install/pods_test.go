package install_test

import (
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

func (n node) purgeIsRefused(parts ...string) {
	n.Helper()
	n.fails(1, "uninstall --purge", parts...)
	n.isCopyOf(shim, testbed.Shim)
	n.isCopyOf(wrapper, testbed.Wrapper)
}

func TestPurgeWaitsForAPodThatOnlyTheRuntimeRemembers(t *testing.T) {
	run(t, func(n node) {
		n.must("install")
		n.Launch("under-stocks-names", 0)
		n.WriteFile(conflist, switched, 0o644)
		pod := n.Launch("portless", 0)
		n.WriteFile(conflist, stock, 0o644)
		n.purgeIsRefused("cached configuration")
		n.holds(conflist, stock)
		n.Retire(pod, 0)
		n.Contains(n.must("uninstall --purge"), "removed "+shim)
	})
}

func TestPurgeDoesNotWaitForAPodThatStockAdded(t *testing.T) {
	run(t, func(n node) {
		n.Launch("elder", 8080)
		n.must("install")
		n.Contains(n.must("uninstall --purge"), "removed "+shim)
		n.Client.Expect(testbed.TCP(8080), "elder")
	})
}

func TestPurgeWaitsForAPodInADataFolderThatNoConflistNamesAnyLonger(t *testing.T) {
	run(t, func(n node) {
		const key = `"dataDir": "/var/lib/elsewhere"`
		n.edit(`"portmap",`, `"portmap", `+key+`,`)
		n.must("install")
		pod := n.Pod("a")
		n.Add(pod, testbed.Map(8080, 80), testbed.Config(key))
		n.ReloadFirewall()
		n.WriteFile(conflist, stock, 0o644)

		n.purgeIsRefused(pod.ID[:12] + " has ports that portmap-shim mapped")
		n.Del(pod, testbed.Config(key))
		n.must("uninstall --purge")
	})
}

func TestPurgeWaitsForRulesWithoutARecord(t *testing.T) {
	run(t, func(n node) {
		n.must("install")
		n.Add(n.Pod("a"), testbed.Map(8080, 80))
		n.Sh("rm -r " + testbed.DataDir)
		n.purgeIsRefused("has ports that portmap-shim mapped")
	})
}

func TestPurgeWaitsForAPendingTeardown(t *testing.T) {
	run(t, func(n node) {
		n.must("install")
		pod := n.Pod("a")
		n.Add(pod, testbed.Map(8080, 80))
		n.Del(pod, testbed.Without("net_admin"))
		n.purgeIsRefused("has a teardown to finish", "repair")
		n.must("repair")
		n.must("uninstall --purge")
	})
}

func TestPurgeWaitsForAWrappedPodAndThenForItsTeardown(t *testing.T) {
	run(t, func(n node) {
		n.must("install --wrap firewall")
		pod := n.Pod("a")
		wrapped := []testbed.Option{testbed.Plugin(wrapper), testbed.Config(`"delegate": {"type": "firewall", "backend": "iptables"}`)}
		n.Add(pod, wrapped...)
		n.purgeIsRefused(pod.ID[:12] + " was added by iptables-shim")

		n.Install(testbed.Broken)
		n.Del(pod, wrapped...)
		n.purgeIsRefused("has a teardown of firewall to finish")

		n.Install(testbed.NFTDefault)
		n.must("repair")
		n.must("uninstall --purge")
	})
}

// expectStranded checks uninstall's warning, and then that stock really does leave those rules.
func (n node) expectStranded(pod *testbed.Pod, port, why string, del ...testbed.Option) {
	n.Helper()
	var warnings []string
	for _, action := range testbed.Decode[report](n.Node, n.must("uninstall --json")).Actions {
		if action.Action == "strand" {
			testbed.Equal(n.Node, "container", action.Container, pod.ID)
			warnings = append(warnings, action.Detail)
		}
	}
	if len(warnings) != 1 {
		n.Fatalf("want one warning, got %q", warnings)
	}
	n.Contains(warnings[0], port, why)
	n.Contains(n.must("uninstall"), "stock portmap could not remove the ports of container "+pod.ID[:12])

	n.Call(testbed.Del, pod, append(del, testbed.Stock, testbed.Map(8080, 80))...)
	n.Contains(n.Rules(), port[:4])
}

func TestUninstallNamesMappingsInTheModeThatStockDoesNotUse(t *testing.T) {
	run(t, func(n node) {
		n.KubeletUses(testbed.Legacy)
		pod := n.Pod("a")
		n.Add(pod, testbed.Map(8080, 80).Run(3))
		n.expectStranded(pod, "8080-8082/tcp", "the rules are in iptables-legacy, and it would look in iptables-nft")
	})
}

func TestUninstallNamesMappingsThatFellBackToNftables(t *testing.T) {
	run(t, func(n node) {
		n.Install(testbed.Broken)
		pod := n.Pod("a")
		n.Add(pod, testbed.Map(8080, 80))
		n.expectStranded(pod, "8080/tcp", "no iptables")
		n.Install(testbed.NFTDefault)
		n.expectStranded(pod, "8080/tcp", "the rules are in nftables, and it would look in iptables-nft")
	})
}

func TestUninstallNamesMappingsUnderAHashedID(t *testing.T) {
	run(t, func(n node) {
		const key = `"backend": "nftables"`
		n.edit(`"portmap",`, `"portmap", `+key+`,`)
		pod := n.Pod("a")
		pod.ID = strings.Repeat("a", 129)
		n.Add(pod, testbed.Map(8080, 80), testbed.Config(key))
		n.Add(n.Pod("b"), testbed.Map(9090, 80), testbed.Config(key))
		n.expectStranded(pod, "8080/tcp", "hash", testbed.Config(key))

		n.Sh("rm /usr/sbin/nft")
		n.Contains(n.must("uninstall"), "9090/tcp (IPv4): it has no nft")
	})
}

func TestUninstallNamesTheMappingsOfASecondInterface(t *testing.T) {
	run(t, func(n node) {
		pod := n.Pod("a")
		n.Add(pod, testbed.Map(8080, 80))
		eth1 := []testbed.Option{testbed.Env("CNI_IFNAME", "eth1"), testbed.Config(`"prevResult": {"cniVersion": "1.1.0", "ips": [{"address": "10.88.7.7/16"}]}`)}
		n.Add(pod, append(eth1, testbed.Map(8081, 80))...)
		n.expectStranded(pod, "8081/tcp", "eth1 is the container's second interface", eth1...)
	})
}
