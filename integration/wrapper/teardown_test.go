package wrapper

import (
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

func TestMasqueradeRuleGoesOnceIptablesIsFixed(t *testing.T) {
	t.Parallel()
	for _, plugin := range []string{"bridge", "ptp"} {
		t.Run(plugin, func(t *testing.T) {
			testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
				pod, call := n.BarePod("a"), masquerading(plugin)
				n.Add(pod, wrapper, call)
				n.Install(testbed.Broken)
				n.Contains(n.Del(pod, wrapper, call).Stderr, testbed.BrokenLibrary, pod.ID)
				n.Contains(n.Log(), testbed.BrokenLibrary)
				testbed.Equal(n, "the address is reserved", isLeased(), false)
				n.Contains(n.Command("doctor").Stdout, "pending-teardown", "the teardown in "+plugin)

				n.Sh("ip netns del a")
				n.Install(testbed.LegacyOnly)
				n.Contains(n.Command("repair").OK().Stdout, "finished the teardown in "+plugin)
				n.Lacks(n.Rules(), firstAddress, pod.ID, "CNI-")
				testbed.Equal(n, "pending teardowns", pending(n), 0)
			})
		})
	}
}

func TestMasqueradeRuleInNFTModeGoesWithoutIptables(t *testing.T) {
	testbed.On(t, testbed.IptablesNFT, func(n *testbed.Node) {
		pod := n.BarePod("a")
		n.Add(pod, wrapper, masquerading("bridge"))
		n.Install(testbed.Broken)
		n.Del(pod, wrapper, masquerading("bridge"))
		n.Lacks(n.Rules(), firstAddress, pod.ID, "CNI-")
		testbed.Equal(n, "the address is reserved", isLeased(), false)
		testbed.Equal(n, "pending teardowns", pending(n), 0)
	})
}

func TestMasqueradeChainGoesWhenTheNamespaceWentFirst(t *testing.T) {
	onIptables(t, func(n *testbed.Node) {
		pod := n.BarePod("a")
		n.Add(pod, wrapper, masquerading("bridge"))
		n.Sh("ip netns del a")
		n.Del(pod, wrapper, masquerading("bridge"), testbed.Env("CNI_NETNS", ""))
		n.Lacks(n.Rules(), firstAddress, pod.ID)
	})
}

func TestReplayLeavesTheNextOwnerOfTheAddressItsMasquerade(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		a, b := n.BarePod("a"), n.BarePod("b")
		n.Add(a, wrapper, masquerading("bridge"))
		n.Install(testbed.Broken)
		n.Del(a, wrapper, masquerading("bridge"))
		n.Install(testbed.LegacyDefault)
		n.Sh("rm /var/lib/cni/networks/pods/last_reserved_ip.0")
		n.Contains(n.Add(b, wrapper, masquerading("bridge")).Stdout, firstAddress)
		n.Command("repair").OK()
		n.Contains(n.Rules(), b.ID)
		n.Lacks(n.Rules(), a.ID)
		testbed.Equal(n, "the address is reserved", isLeased(), true)
	})
}

// leaveFirewallPending leaves the pod's rules behind, and iptables fixed.
func leaveFirewallPending(n *testbed.Node, pod *testbed.Pod) {
	n.Helper()
	n.Add(pod, wrapper, firewall)
	n.Install(testbed.Broken)
	n.Contains(n.Del(pod, wrapper, firewall).Stderr, testbed.BrokenLibrary)
	n.Install(testbed.LegacyDefault)
	testbed.Equal(n, "holds the pod", n.Holds(pod), true)
}

func TestASecondDelWithoutPrevResultFinishesTheFirst(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		pod := n.Pod("a")
		leaveFirewallPending(n, pod)
		n.Del(pod, wrapper, firewall, testbed.Config(`"prevResult": null`), testbed.Env("CNI_NETNS", ""))
		testbed.Equal(n, "holds the pod", n.Holds(pod), false)
		testbed.Equal(n, "pending teardowns", pending(n), 0)
	})
}

func TestALaterCallReplaysWithNoNamespace(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		call := script(n, `echo "$CNI_COMMAND $CNI_CONTAINERID [$CNI_NETNS]" >>/run/calls; [ -e /run/fixed ] || exit 3; echo {}`)
		a, b := n.Ghost("a"), n.Ghost("b")
		n.Contains(n.Del(a, call...).Stderr, "exit status 3")
		n.Sh("touch /run/fixed")
		n.Add(b, call...)
		n.Command("repair").OK() // for a machine too busy for the ADD's small budget
		n.Contains(n.Sh("cat /run/calls"), "DEL "+a.ID+" ["+a.Netns+"]\nADD "+b.ID, "DEL "+a.ID+" []\n")
		testbed.Equal(n, "pending teardowns", pending(n), 0)
	})
}

func TestNoReplayOnceTheAddressOrTheContainerIsHandedOutAgain(t *testing.T) {
	t.Parallel()
	for name, handOut := range map[string]func(*testbed.Node, *testbed.Pod){
		"the address": func(n *testbed.Node, gone *testbed.Pod) {
			gone.Kill()
			n.Add(n.Successor("b", gone), wrapper, firewall)
		},
		"the address, as portmap-shim saw": func(n *testbed.Node, gone *testbed.Pod) {
			gone.Kill()
			n.Add(n.Successor("b", gone), web)
		},
		"the container": func(n *testbed.Node, gone *testbed.Pod) { n.Add(gone, wrapper, firewall) },
	} {
		t.Run(name, func(t *testing.T) {
			testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
				pod := n.Pod("a")
				leaveFirewallPending(n, pod)
				handOut(n, pod)
				n.Command("repair").OK()
				n.Contains(n.Rules(), "-A CNI-FORWARD -s "+pod.IPv4+"/32 -j ACCEPT")
				testbed.Equal(n, "pending teardowns", pending(n), 0)
			})
		})
	}
}

func TestWrappedPortmapsRulesDoNotReachTheNextOwnerOfTheAddress(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		a, portmap := n.Pod("a"), wrapping(`"type": "portmap"`)
		n.Add(a, wrapper, portmap, web)
		n.Client.Expect(testbed.TCP(8080), "a:80")
		n.Install(testbed.Broken)
		n.Contains(n.Del(a, wrapper, portmap, web).Stderr, testbed.BrokenLibrary)
		n.Install(testbed.LegacyDefault)
		a.Kill()
		n.Add(n.Successor("b", a), wrapper, portmap, testbed.Map(8081, 80))
		n.Command("repair").OK()
		n.Client.Expect(testbed.TCP(8080), testbed.Nobody)
		n.Client.Expect(testbed.TCP(8081), "b:80")
	})
}

func TestDelEndsWhenTheDelegateOrItsIptablesHangs(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		brief := testbed.Config(`"teardownTimeout": "3s"`)
		n.Contains(n.Del(n.Ghost("a"), append(script(n, testbed.HungCommand), brief)...).Stderr, "command-timeout")

		pod := n.BarePod("b")
		n.Add(pod, wrapper, masquerading("bridge"))
		n.Install(testbed.Hung)
		n.Contains(n.Del(pod, wrapper, masquerading("bridge"), brief).Stderr, "command-timeout")
		testbed.Equal(n, "the address is reserved", isLeased(), false)
		testbed.Equal(n, "pending teardowns", pending(n), 2)
		testbed.Equal(n, "a child is left", n.Running(testbed.HungCommand), false)
	})
}

func TestNothingStaysPendingOnANodeThatDoesWithoutIptables(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Sh("rm /usr/sbin/ip*tables*")
		pod := n.BarePod("a")
		n.Contains(n.Add(pod, wrapper, masquerading("bridge")).Stderr, "binary-missing")
		n.Contains(n.Sh("nft list ruleset"), firstAddress)
		n.Del(pod, wrapper, masquerading("bridge"))
		n.Lacks(n.Sh("nft list ruleset"), firstAddress)
		testbed.Equal(n, "pending teardowns", pending(n), 0)
	})
}
