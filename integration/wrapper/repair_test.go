package wrapper

import (
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

func TestFormat1OpensWhole(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		// The samples are two pending teardowns, and a later pod's record with the second one's address.
		n.Sh(`mkdir -p ` + testbed.DataDir + `; cp -r ` + testbed.CheckoutDir + `/integration/wrapper/testdata/format1/* ` + testbed.DataDir + `
			iptables-legacy -N CNI-FORWARD; for host in 2 3; do iptables-legacy -A CNI-FORWARD -s 10.88.0.$host -j ACCEPT; done`)
		n.Contains(n.Command("doctor").Stdout, "the teardown in firewall of pod shop/front", testbed.BrokenLibrary)
		n.Command("repair").OK()
		n.Lacks(n.Rules(), "10.88.0.2")
		n.Contains(n.Rules(), "10.88.0.3")
		testbed.Equal(n, "pending teardowns", pending(n), 0)
	})
}

func TestAnotherInterfaceOfTheContainerDoesNotCancelAReplay(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		pod := n.Pod("a")
		leaveFirewallPending(n, pod)
		n.Add(pod, web, testbed.Env("CNI_IFNAME", "eth1"), testbed.Config(`"prevResult": {"cniVersion": "1.1.0", "ips": [{"address": "10.88.9.9/16"}]}`))
		n.Command("repair").OK()
		n.Lacks(n.Rules(), pod.IPv4+"/32")
	})
}

func TestAClockSetBackDoesNotHideTheNextOwnerOfAnAddress(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		pod := n.Pod("a")
		leaveFirewallPending(n, pod)
		n.Sh(`sed -i -E 's/"time":"[0-9]{4}/"time":"2999/' ` + pendingDir + "/*")
		pod.Kill()
		n.Add(n.Successor("b", pod), wrapper, firewall)
		n.Command("repair").OK()
		n.Contains(n.Rules(), "-A CNI-FORWARD -s "+pod.IPv4+"/32 -j ACCEPT")
	})
}

func TestAClockSetForwardDoesNotHideTheNextOwnerOfAnAddress(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		pod := n.Pod("a")
		leaveFirewallPending(n, pod)
		pod.Kill()
		// Only the runtime's cache knows the next owner, and its file seems older than the boot.
		next := n.Successor("b", pod)
		cached := "/var/lib/cni/results/pods-" + next.ID + "-eth0"
		n.WriteFile(cached, `{"kind": "cniCacheV1", "containerId": "`+next.ID+`", "ifName": "eth0", "networkName": "pods",
			"netns": "`+next.Netns+`", "result": {"cniVersion": "1.1.0", "ips": [{"address": "`+next.IPv4+`/16"}]}}`, 0o600)
		n.Sh("touch --date 2001-01-01 " + cached)
		n.Command("repair").OK()
		n.Contains(n.Rules(), "-A CNI-FORWARD -s "+pod.IPv4+"/32 -j ACCEPT")
		testbed.Equal(n, "pending teardowns", pending(n), 0)
	})
}

func TestRepairSweepsTheLinksOfKilledCalls(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		adding := n.Start(testbed.Add, n.Ghost("a"), script(n, "touch /run/started; "+testbed.HungCommand)...)
		n.Sh("until [ -e /run/started ]; do sleep 0.02; done")
		adding.Kill()
		n.Command("repair").OK()
		n.Sh("touch --no-create --date '2 days ago' $(ls -d /run/portmap-shim/links*)")
		n.Command("repair").OK()
		n.Lacks(n.Sh("ls /run/portmap-shim"), "links")
	})
}

func TestAnNftablesMasqueradeRuleGoesWithoutTheNamespace(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		bridge := testbed.Config(`"prevResult": null, "delegate": {"type": "bridge", "ipMasq": true, "ipMasqBackend": "nftables",
			"ipam": {"type": "host-local", "subnet": "10.99.0.0/24"}}`)
		a, b := n.BarePod("a"), n.BarePod("b")
		n.Add(a, wrapper, bridge)
		n.Add(b, wrapper, bridge)
		n.Del(a, wrapper, bridge, testbed.Env("CNI_NETNS", ""))
		n.Lacks(n.Sh("nft list ruleset"), firstAddress)
		n.Contains(n.Sh("nft list ruleset"), "10.99.0.3")
	})
}

func TestATeardownThatCanNeverSucceedCanBeGivenUp(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		pod := n.BarePod("a")
		n.Del(pod, wrapper, wrapping(`"type": "bridge", "ipam": {"type": "host-local", "subnet": "10.99.0.0/33"}`))
		n.Contains(n.Command("doctor").Stdout, "repair --remove "+pod.ID)
		testbed.Equal(n, "exit status", n.Command("repair").Exit, 1)
		n.Contains(n.Command("repair", "--remove", pod.ID[:12]).OK().Stdout, "discarded the teardown in bridge")
		testbed.Equal(n, "pending teardowns", pending(n), 0)
	})
}

func TestWrappedPortmapsPendingRulesAreListedAsDead(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		pod, portmap := n.Pod("a"), wrapping(`"type": "portmap"`)
		n.Add(pod, wrapper, portmap, web)
		n.Install(testbed.Broken)
		n.Del(pod, wrapper, portmap, web)
		n.Contains(n.Command("list").Stdout, "dead")
		n.Install(testbed.LegacyDefault)
		n.Lacks(n.Command("repair").OK().Stdout, "kept")
	})
}
