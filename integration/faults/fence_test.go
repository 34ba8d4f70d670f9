package faults

import (
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

const fenceTable = "portmap_shim_fence"

// leaveStuck deletes a pod while iptables is broken, and leaves it broken.
func leaveStuck(n *Node, pod *Pod, options ...Option) {
	n.Helper()
	n.Add(pod, options...)
	n.Install(Broken)
	n.Del(pod, options...)
	pod.Kill()
}

func expectNoFence(n *Node) {
	n.Helper()
	n.Lacks(n.Sh("nft list ruleset"), "fence")
}

func TestAFenceDropsExactlyTheStaleTranslation(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		old, peer := n.Pod("old"), n.Pod("peer")
		leaveStuck(n, old, DualStack, port80, port80.UDP(), Map(9000, 80).Run(3))
		heir := n.Successor("heir", old, 80, 82)
		n.Add(heir, DualStack)
		n.Sh(`iptables-legacy -t nat -A PREROUTING -d 10.96.0.1 -p tcp --dport 8080 -j DNAT --to ` + heir.IPv4 + `:80
			iptables-legacy -t nat -A PREROUTING -d ` + NodeV4 + ` -p tcp --dport 30080 -j DNAT --to ` + heir.IPv4 + `:80
			ip -n lan route add default via ` + NodeV4 + `
			(echo flush ruleset; nft list ruleset) >/run/saved; nft -f /run/saved
			ip address add 192.0.2.77/24 dev lan0`)

		for _, stale := range []Target{TCP(8080), UDP(8080), TCP(9002), TCP(8080).At(NodeV6), TCP(8080).At("192.0.2.77")} {
			n.Client.Expect(stale, Nobody)
		}
		n.Self.Expect(TCP(8080).At("127.0.0.1"), Nobody)
		peer.Expect(TCP(8080), Nobody)
		for _, open := range []Target{TCP(80).At(heir.IPv4), TCP(8080).At("10.96.0.1"), TCP(30080)} {
			n.Client.Expect(open, "heir:80")
		}
		n.Self.Expect(TCP(80).At(heir.IPv6), "heir:80")

		n.Install(LegacyDefault)
		catchUp(n)
		expectNoFence(n)
		n.Client.Expect(TCP(8080), Nobody)
	})
}

func TestTheNextOwnersOwnMappingsPassTheFenceUntilItIsDeleted(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		old := n.Pod("old")
		leaveStuck(n, old, port80, Map(8081, 80), Map(8082, 80), Map(8083, 80))
		heir := n.Successor("heir", old, 80, 81)
		n.Add(heir, port80, Map(8081, 81), Map(8082, 80).On(NodeSecondV4))

		for range 2 {
			n.Client.Expect(TCP(8080), "heir:80")
			n.Client.Expect(TCP(8081), "heir:81")
			n.Client.Expect(TCP(8082).At(NodeSecondV4), "heir:80")
			n.Client.Expect(TCP(8082), Nobody)
			n.Client.Expect(TCP(8083), Nobody)
			n.Call(Status, nil).OK()
		}

		n.Del(heir)
		n.Client.Expect(TCP(8080), Nobody)
	})
}

func TestTheNextOwnersMappingPassesTheFenceWithoutItsRecord(t *testing.T) {
	for name, damage := range map[string]string{"missing": "rm", "damaged": "truncate --size 9"} {
		t.Run(name, func(t *testing.T) {
			On(t, Legacy, func(n *Node) {
				old := n.Pod("old")
				leaveStuck(n, old, DualStack, port80, Map(8081, 80))
				heir := n.Successor("heir", old)
				n.Add(heir, DualStack, port80)
				n.Sh(damage + " " + DataDir + "/records/*" + heir.ID + "*")

				n.Command("repair")
				n.Client.Expect(TCP(8080), "heir:80")
				n.Client.Expect(TCP(8080).At(NodeV6), "heir:80")
				n.Client.Expect(TCP(8081), Nobody)

				n.Del(heir, DualStack, port80)
				n.Client.Expect(TCP(8080), Nobody)
			})
		})
	}
}

func TestOneRepairRestoresAPodAndRemovesItsEarlierRules(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		pod := n.Pod("a")
		n.Add(pod, port80)
		n.Install(Broken)
		n.Add(pod, Map(8081, 80))
		n.Sh("nft flush ruleset")
		n.Install(LegacyDefault)

		n.Command("repair").OK()
		n.Client.Expect(TCP(8081), "a:80")
		n.Client.Expect(TCP(8080), Nobody)
		expectNoFence(n)
	})
}

func TestAReplacementPodBeatsAStuckRuleWhicheverStoreCameFirst(t *testing.T) {
	table(t, Legacy, map[string]Option{"nftables": Config(`"backend": "nftables"`), "iptables-nft": Config(`"iptablesMode": "nft"`)}, func(n *Node, store Option) {
		n.Add(n.Ghost("first"), Map(7000, 80), DualStack, store)
		old := n.Pod("old")
		n.Add(old, port80, DualStack)
		n.Install(NFTOnly)
		n.Del(old, port80, DualStack)
		old.Kill()

		n.Add(n.Pod("web"), port80, DualStack, store)

		n.Client.Expect(TCP(8080), "web:80")
		n.Client.Expect(TCP(8080).At(NodeV6), "web:80")
		n.Self.Expect(TCP(8080), "web:80")
	})
}

func TestAnAddThatMustUseIptablesIsNotSilentlyShadowed(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		old, web := n.Pod("old"), n.Pod("web")
		n.Add(old, port80)
		old.Kill()
		n.Install(NFTOnly)

		n.Call(Add, web, port80, onlyIptables, Config(`"iptablesMode": "nft"`)).Refused(tryAgain, "stale-state", old.ID, "8080/tcp")

		expectIn(n, web, nowhere)
	})
}

func TestRepairRaisesAFenceAfterAReloadAndLiftsOneThatIsLeftOver(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		n.Add(n.Ghost("first"), Map(7000, 80), Config(`"backend": "nftables"`))
		old := n.Pod("old")
		leaveStuck(n, old, port80, Map(8081, 80))
		n.Add(n.Successor("heir", old))
		n.Add(n.Pod("web"), Map(8081, 80))

		for _, reload := range []string{"nft flush ruleset", "nft flush table ip " + fenceTable} {
			n.Sh(reload)
			n.Contains(n.Command("repair", "--dry-run").Stdout, "the fence for "+old.IPv4)
			n.Client.Expect(TCP(8080), "heir:80")
			n.Command("repair")
			n.Client.Expect(TCP(8080), Nobody)
			n.Client.Expect(TCP(8081), "web:80")
			n.Lacks(n.Command("repair", "--dry-run").Stdout, "fence")
		}

		n.DeployStock()
		n.Contains(n.Command("uninstall", "--dry-run", "--bin-dir", DeployedBinDir, "--conf-dir", DeployedConfDir).Stdout, old.IPv4+" are fenced")

		// An earlier release finishes the teardown, and knows of no fence.
		n.Sh("iptables-legacy -t nat -F; iptables-legacy -t nat -X; rm " + fileOf(pendingDir, old) + " " + fileOf(recordsDir, old))
		n.Contains(n.Command("repair").OK().Stdout, "removed the fence for "+old.IPv4)
		expectNoFence(n)
	})
}

func TestAFenceThatIsLeftOverStopsNoNewMapping(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		old := n.Pod("old")
		leaveStuck(n, old, port80)
		n.Install(LegacyDefault)
		n.Del(old, port80, Stock)
		n.Sh("rm " + fileOf(pendingDir, old) + " " + fileOf(recordsDir, old))

		n.Add(n.Successor("heir", old), port80)

		n.Client.Expect(TCP(8080), "heir:80")
		expectNoFence(n)
	})
}

func TestWithNoFenceAnAddThatWouldInheritTrafficIsRefused(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		old := n.Pod("old")
		n.Denying(NoNftables, func() {
			leaveStuck(n, old, port80)
			heir := n.Successor("heir", old)
			n.Call(Add, heir).Refused(tryAgain, "stale-state", "8080/tcp", heir.IPv4)
			n.Add(n.Ghost("other"))

			n.Install(LegacyDefault)
			n.Add(heir)
		})
		n.Client.Expect(TCP(8080), Nobody)
	})
}

func TestNoFlowOfAnEarlierOwnerReachesTheNext(t *testing.T) {
	flow := UDP(8080).From(4000)
	killedDel := func(options ...Option) func(*Node, *Pod) {
		return func(n *Node, old *Pod) {
			beforeRestore(n, "iptables", "touch /run/began; "+HungCommand)
			del := n.Start(Del, old, options...)
			n.Sh("until [ -e /run/began ]; do sleep 0.02; done")
			del.Kill()
			n.Install(Broken)
		}
	}
	table(t, Legacy, map[string]func(*Node, *Pod){
		"a failed DEL": func(n *Node, old *Pod) { n.Install(Broken); n.Del(old, bare...) },
		"a killed DEL": killedDel(port80.UDP()),
		"a killed DEL that said nothing of a pod with no record": func(n *Node, old *Pod) {
			n.Sh("rm " + fileOf(recordsDir, old))
			killedDel(bare...)(n, old)
		},
		"a lost DEL": func(n *Node, _ *Pod) { n.Install(Broken) },
		"a DEL of the first release": func(n *Node, old *Pod) {
			n.Install(Broken)
			plant(n, "pending-1.json", pendingDir, old)
		},
	}, func(n *Node, leave func(*Node, *Pod)) {
		old := n.Pod("web")
		n.Add(old, port80.UDP())
		n.Client.Expect(flow, "web:80")
		leave(n, old)
		old.Kill()

		n.Add(n.Successor("heir", old))

		n.Client.Expect(flow, Nobody)
		n.Client.Expect(UDP(8080), Nobody)
		n.Install(LegacyDefault)
		catchUp(n)
		n.Client.Expect(flow, Nobody)
		expectNoFence(n)
	})
}

func TestAnAddTearsDownTheEarlierOwnerWhoseDelWasLost(t *testing.T) {
	Each(t, func(n *Node) {
		old := n.Pod("old")
		n.Add(old, port80, DualStack)
		old.Kill()
		second := n.Successor("second", old)
		n.Add(second, Map(8081, 80), DualStack)
		n.Client.Expect(TCP(8080), Nobody)
		n.Client.Expect(TCP(8080).At(NodeV6), Nobody)
		n.Client.Expect(TCP(8081), "second:80")
		second.Kill()

		n.Add(n.Successor("third", old), DualStack)

		n.Client.Expect(TCP(8081), Nobody)
		catchUp(n)
		expectIn(n, old, nowhere)
	})
}

func TestRulesThatARepeatedAddCannotRemoveStayFenced(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		n.Add(n.Ghost("first"), Map(7000, 80), Config(`"backend": "nftables"`))
		old := n.Pod("old")
		leaveStuck(n, old, port80, Map(8081, 80))
		again := n.Pod("again")
		again.ID = old.ID
		n.Add(again, port80)
		n.Add(n.Successor("heir", old))

		n.Client.Expect(TCP(8080), "again:80")
		n.Client.Expect(TCP(8081), Nobody)

		n.Install(LegacyDefault)
		n.Command("repair").OK()
		expectNoFence(n)
		n.Client.Expect(TCP(8080), "again:80")
		n.Client.Expect(TCP(8081), Nobody)
	})
}
