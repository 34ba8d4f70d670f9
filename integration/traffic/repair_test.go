package traffic

import (
	"fmt"
	"strings"
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

func TestPodWhoseNamespacePathIsGoneKeepsItsPorts(t *testing.T) {
	Each(t, func(n *Node) {
		n.Add(n.Pod("a"), web, DualStack)
		n.Sh("ip netns del a") // its sockets keep the namespace
		Equal(n, "repair", repair(n), "Nothing needs repair.\n")
		n.Call(GC, nil).OK()
		expectWeb(n, "a:80")
		n.ReloadFirewall()
		repair(n)
		expectWeb(n, "a:80")

		n.Sh("ip link del v-a")
		n.Contains(repair(n), "removed the rules for 8080/tcp")
	})
}

func TestMacvlanPodIsJudgedByItsInterfaceToo(t *testing.T) {
	Run(t, func(n *Node) {
		pod := n.BarePod("a")
		n.Sh("ip link add eth0 link lan0 netns a type macvlan; ip -n a link set eth0 up; ip -n a address add " + pod.IPv4 + "/16 dev eth0")
		pod.Serve("", 80, "a")
		n.Add(pod, web)
		n.Sh("ip -n a link set eth0 address 02:00:00:00:00:07")
		Equal(n, "with another MAC", states(n), "8080 live")
		n.Sh("ip -n a link del eth0")
		Equal(n, "with no interface", states(n), "8080 dead")
	})
}

func TestRulesAreNotRestoredForAnInterfaceWhoseAddressIsAnotherPods(t *testing.T) {
	Each(t, func(n *Node) {
		pod := n.Pod("a")
		n.Add(pod, web)
		n.Sh("ip -n a -4 address flush dev eth0")
		n.ReloadFirewall()
		n.Successor("b", pod)
		n.Contains(repair(n), "its address now belongs to another pod")
		n.Client.Expect(TCP(8080), Nobody)
	})
}

func TestRepairDoesNotRevivePodsThatStockDeleted(t *testing.T) {
	Each(t, func(n *Node) {
		pod := n.Pod("a")
		n.Add(pod, web, DualStack)
		n.Del(pod, web, DualStack, Stock)
		n.Sh("ip link del v-a")
		n.Contains(repair(n), "removed the record")
		Equal(n, "holds the pod", n.Holds(pod), false)
	})
}

func TestRunningPodBeatsTheRulesThatASavedRulesetBringsBack(t *testing.T) {
	for name, options := range map[string][]Option{"ours": {web, DualStack}, "stock's": {web, DualStack, Stock}} {
		t.Run(name, func(t *testing.T) {
			Each(t, func(n *Node) {
				older, deleted := n.Pod("older"), n.Pod("deleted")
				n.Add(older, web, DualStack)
				n.Add(deleted, options...)
				load := saveRules(n)
				n.Del(deleted, options...)
				deleted.Kill()
				load()
				repair(n)
				expectWeb(n, "older:80")

				n.Add(n.Pod("newer"), web, DualStack)
				load()
				repair(n)
				expectWeb(n, "newer:80")
				Equal(n, "a second repair", repair(n), "Nothing needs repair.\n")
			})
		})
	}
}

func TestRunningPodWhoseRecordIsLostKeepsItsPortFromARestoredOne(t *testing.T) {
	Each(t, func(n *Node) {
		n.Add(n.Pod("older"), web, DualStack)
		n.ReloadFirewall()
		newer := n.Pod("newer")
		n.Add(newer, web, DualStack)
		n.Sh("rm " + DataDir + "/records/*" + newer.ID + "*")
		repair(n)
		expectWeb(n, "newer:80")
	})
}

func TestPodWhoseRecordIsLostKeepsItsPlaceBetweenRestoredOnes(t *testing.T) {
	Each(t, func(n *Node) {
		middle := n.Pod("middle")
		n.Add(n.Pod("older"), web, Map(8081, 80), Map(8082, 80))
		n.Add(middle, web, Map(8081, 80))
		n.Add(n.Pod("newer"), web)
		load := saveRules(n)
		n.Add(n.Pod("newest"), Map(8082, 80))
		n.Sh("rm " + DataDir + "/records/*" + middle.ID + "*")
		load()
		repair(n)
		n.Client.Expect(TCP(8080), "newer:80")
		n.Client.Expect(TCP(8081), "middle:80")
		n.Client.Expect(TCP(8082), "newest:80")
	})
}

func TestSavedRulesDoNotReachTheNextOwnerOfTheAddress(t *testing.T) {
	Each(t, func(n *Node) {
		deleted := n.Pod("deleted")
		n.Add(deleted, web, DualStack)
		load := saveRules(n)
		n.Del(deleted, web, DualStack)
		deleted.Kill()
		n.Add(n.Successor("next", deleted), Map(8081, 80), DualStack)
		load()
		n.Contains(repair(n), "now belongs to")
		expectWeb(n, Nobody)
		n.Client.Expect(TCP(8081), "next:80")
	})
}

func TestRepairInAnotherNetworkNamespaceTouchesNoRecord(t *testing.T) {
	Each(t, func(n *Node) {
		pod := n.Pod("a")
		n.Add(pod, web)
		elsewhere := Via("unshare", "--net") // --host-root=/ gets past the check that would refuse this place
		n.Contains(n.Exec([]string{Shim, "repair", "--host-root=/"}, elsewhere).OK().Stdout, "another network namespace")
		Equal(n, "exit status of --remove", n.Exec([]string{Shim, "repair", "--host-root=/", "--remove", pod.ID}, elsewhere).Exit, 1)
		Equal(n, "list", states(n), "8080 live")
	})
}

func TestOneNetworksFailureDoesNotKeepTheOthersFromBeingRestored(t *testing.T) {
	Each(t, func(n *Node) {
		n.Sh(string(n.Store) + " -t nat -N OWN-MARK")
		n.Add(n.Pod("a"), Map(8081, 80), Config(`"name": "other", "externalSetMarkChain": "OWN-MARK"`))
		n.Add(n.Pod("b"), web)
		n.ReloadFirewall()
		n.Contains(n.Command("repair").Stdout, "could not restore the rules for 8081/tcp", "OWN-MARK", "restored the rules for 8080/tcp")
		n.Client.Expect(TCP(8080), "b:80")
	}, Legacy, IptablesNFT)
}

func TestNetworksThatMoveToNftablesInTurnStayBehindANewerPod(t *testing.T) {
	Each(t, func(n *Node) {
		n.Add(n.Pod("a"), web)
		n.Add(n.Pod("b"), Map(8081, 80), Config(`"name": "other"`))
		n.ReloadFirewall()
		n.Install(Broken)
		n.Add(n.Pod("newer"), web, Map(8081, 80))
		repair(n)
		n.Client.Expect(TCP(8080), "newer:80")
		n.Client.Expect(TCP(8081), "newer:80")
	}, Legacy, IptablesNFT)
}

func TestRepairWritesOneTransactionForEachFamily(t *testing.T) {
	Each(t, func(n *Node) {
		for i := range 10 {
			n.Add(n.Ghost(fmt.Sprint("p", i)), Map(9000+i, 80), DualStack)
		}
		n.ReloadFirewall()
		filterRestore(n, "tee -a /run/scripts")
		Equal(n, "restored", strings.Count(repair(n), "restored"), 10)
		Equal(n, "transactions", strings.Count(n.Sh("cat /run/scripts"), "*nat"), 2)
	}, Legacy, IptablesNFT)
}

func TestNerdctlsContainersAreToldApartByTheirDigits(t *testing.T) {
	Run(t, func(n *Node) {
		pod := n.Pod("a")
		n.Add(pod, web, Stock, Env("CNI_CONTAINERID", "buildkit.io-"+pod.ID))
		n.Contains(n.Command("list").OK().Stdout, " "+pod.ID[:12]+" ")
		repair(n, "--remove", pod.ID[:12])
		Equal(n, "holds the pod", n.Holds(pod), false)
	})
}

func TestRepairLeavesAnAddWhoseRecordCouldNotBeWritten(t *testing.T) {
	const folders = "/var/lib/cni /run/portmap-shim"
	Each(t, func(n *Node) {
		older, pod := n.Pod("older"), n.Pod("a", 80, 81)
		n.Add(pod, web, Map(8081, 80), DualStack)
		n.Add(older, web, DualStack)
		n.Sh("for d in " + folders + "; do mount --bind $d $d; mount -o remount,bind,ro $d; done")
		n.Add(pod, Map(8080, 81), DualStack)
		n.Sh("umount " + folders)

		n.Lacks(repair(n), "restored")
		expectWeb(n, "a:81")
		n.Client.Expect(TCP(8081), Nobody)
	})
}

func TestNewerPodWinsAcrossDataFolders(t *testing.T) {
	Each(t, func(n *Node) {
		n.Add(n.Pod("older"), web, DualStack)
		n.Add(n.Pod("newer"), web, DualStack, Config(`"dataDir": "/var/lib/elsewhere"`))
		n.ReloadFirewall()
		repair(n)
		expectWeb(n, "newer:80")
		Equal(n, "a second repair", repair(n), "Nothing needs repair.\n")
	})
}

func TestDeadRecordDoesNotClaimTheRulesThatStockWroteForTheRestartedContainer(t *testing.T) {
	Each(t, func(n *Node) {
		first := n.Pod("a")
		n.Add(first, web)
		n.Del(first, web, Stock)
		first.Kill()
		n.Add(n.Pod("a"), web, Stock)
		n.Add(n.Successor("b", first))
		n.Client.Expect(TCP(8080), "a:80")

		second := n.Pod("c")
		n.Add(second, Map(8081, 80))
		n.Del(second, Map(8081, 80), Stock)
		second.Kill()
		n.Add(n.Successor("c", second), Map(8081, 80), Stock)
		n.Contains(repair(n), "removed the record")
		n.Client.Expect(TCP(8081), "c:80")
	})
}

func TestRepairOrdersRulesThatAKilledRepairLeftInAnotherStore(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		older, newer := n.Pod("older"), n.Pod("newer")
		n.Add(older, web, DualStack)
		n.Add(newer, web, DualStack)
		n.Sh("cp -a " + DataDir + "/records /run/records")
		n.ReloadFirewall()
		n.Install(Broken)
		repair(n)
		// A kill before the records were written would have left these.
		n.Sh("cp /run/records/* " + DataDir + "/records")
		n.Sh(`for family in ip ip6; do
			rules=$(for id in ` + older.ID + " " + newer.ID + `; do
				nft list chain $family cni_hostport hostports | sed -n "/$id/s/^/add rule $family cni_hostport hostports/p"; done)
			printf 'flush chain %s cni_hostport hostports\n%s\n' $family "$rules" | nft -f -; done`)
		expectWeb(n, "older:80")

		repair(n)
		expectWeb(n, "newer:80")
		Equal(n, "repair", repair(n), "Nothing needs repair.\n")
	})
}

func TestRepairKeepsAPodsRulesInAnotherStoreUntilItsOwnAreRight(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		pod, demand := n.Pod("a"), Config(`"backend": "iptables"`)
		n.Add(pod, web, DualStack, demand)
		n.ReloadFirewall()
		n.Add(pod, web, DualStack, Stock, Config(`"backend": "nftables"`))
		n.Install(Broken)
		Equal(n, "exit status", n.Command("repair").Exit, 1)
		expectWeb(n, "a:80")

		n.Install(LegacyDefault)
		repair(n)
		expectWeb(n, "a:80")
		Equal(n, "nftables holds the pod", n.Holds(pod, Nftables), false)
	})
}

func TestJumpThatAKilledRewriteLeftTwiceIsRemoved(t *testing.T) {
	for name, plugin := range map[string][]Option{"our DEL": nil, "stock's DEL": {Stock}} {
		t.Run(name, func(t *testing.T) {
			On(t, IptablesNFT, func(n *Node) {
				older, newer := n.Pod("older"), n.Pod("newer")
				n.Add(older, web)
				n.Add(newer, web)
				// New jumps are added in one transaction, and the old ones are removed in the next.
				n.Sh(`{ echo '*nat'; iptables-save -t nat | grep '^-A CNI-HOSTPORT-DNAT'; echo COMMIT; } | iptables-restore --noflush`)

				n.Call(Check, newer, web).Refused(999, "twice")
				repair(n)
				Equal(n, "jumps", strings.Count(n.Rules(), "-A CNI-HOSTPORT-DNAT"), 2)
				n.Client.Expect(TCP(8080), "newer:80")
				n.Call(Del, newer, append(plugin, web)...).OK()
				Equal(n, "iptables holds the pod", n.Holds(newer, IptablesNFT), false)
				n.Client.Expect(TCP(8080), "older:80")
			})
		})
	}
}
