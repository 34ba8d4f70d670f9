package traffic

import (
	"strings"
	"testing"
	"time"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

// Each story here is the shortest way to a fault that the soak has found.

var inNftables = Config(`"backend": "nftables"`)

// stopAtFirstWrite starts a call, and holds the xtables lock so that it stands there until finish.
func stopAtFirstWrite(n *Node, start func() *Process) (call *Process, finish func() Reply) {
	n.Helper()
	release := n.HoldLock()
	call = start()
	for deadline := time.Now().Add(time.Minute); !n.Running("-restore -w"); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			n.Fatal("the call did not come to the lock")
		}
	}
	return call, func() Reply {
		release()
		return call.Wait()
	}
}

func TestNewPodGetsAPortWhoseDelIsUnderWayInAnotherStore(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		old := n.Pod("old")
		n.Add(old, web)
		_, finish := stopAtFirstWrite(n, func() *Process { return n.Start(Del, old, web, Config(`"teardownTimeout": "2m"`)) })

		n.Add(n.Pod("new"), web, inNftables)
		n.Client.Expect(TCP(8080), "new:80")
		finish().OK()
		n.Client.Expect(TCP(8080), "new:80")
	})
}

func TestRepeatedAddWithNoRecordDoesNotChangeWhenANetworkWasJoined(t *testing.T) {
	Run(t, func(n *Node) {
		pod := n.Pod("a", 80, 81)
		n.Add(pod, web)
		n.Add(pod, joinBack(n, pod, "")...)
		n.Sh("rm " + DataDir + "/records/" + Network + ",*")

		n.Add(pod, web)
		n.Client.Expect(TCP(8080), "a:80")
	})
}

func TestRepairLeavesNoSavedRuleForTheNextPodAtItsAddress(t *testing.T) {
	Each(t, func(n *Node) {
		old := n.Pod("old")
		n.Add(old, web)
		load := saveRules(n)
		n.Del(old, web)
		old.Kill()
		load()

		repair(n)
		n.Add(n.Successor("next", old))
		n.Client.Expect(TCP(8080), Nobody)
	})
}

func TestPodThatStockAddedIsNewerThanAnEarlierRepeatedAdd(t *testing.T) {
	Run(t, func(n *Node) {
		d, older := deployStock(n), n.Pod("older")
		n.Add(older, web)
		n.Add(older, web)
		d.Launch("newer", 8080)

		repair(n, deployed...)
		n.Client.Expect(TCP(8080), "newer")
	})
}

func TestRepeatedAddSucceedsThoughItsEarlierRulesAreBehindStaleOnes(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		pod, gone := n.Pod("a"), n.Pod("gone")
		n.Add(pod, web)
		n.Add(gone, web)
		n.Install(Broken)
		n.Del(gone, web)

		n.Add(pod, web)
		n.Client.Expect(TCP(8080), "a:80")
		n.Call(Check, pod, web).OK()
	})
}

func TestRepairRevivesNoPodThatLeavesTheCacheWhileItRuns(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		d := n.DeployStock()
		// In nftables, and with no firewall plugin, the pod's DEL needs no xtables lock.
		edit := strings.NewReplacer(`{"type": "firewall"},`, "", `"portmap",`, `"portmap", "backend": "nftables",`)
		n.WriteFile(DeployedConflist, edit.Replace(StockConflist), 0o644)
		leaving := d.Launch("leaving", 8080)
		n.Add(n.Pod("flushed"), Map(8081, 80), DualStack)
		// Making the shared rules of IPv6 has repair read every store again.
		n.Sh("iptables-legacy -t nat -F CNI-HOSTPORT-DNAT; ip6tables-legacy -t nat -F")
		_, finish := stopAtFirstWrite(n, func() *Process { return n.Spawn([]string{Shim, "repair"}) })

		d.Retire(leaving, 8080)
		finish().OK()
		n.Lacks(n.Rules(), "dport 8080")
		n.Client.Expect(TCP(8081), "flushed:80")
	})
}

func TestNewPodGetsNoTrafficFromARuleWithNoRecordAtItsAddress(t *testing.T) {
	const record = DataDir + "/records/" + Network + ",*"
	for name, addOld := range map[string]func(*Node, *Pod){
		"stock added it": func(n *Node, old *Pod) { n.Add(old, Stock, web) },
		"it is damaged": func(n *Node, old *Pod) {
			n.Add(old, web)
			n.Sh("truncate -s 20 " + record)
		},
		"it is damaged and the index is gone": func(n *Node, old *Pod) {
			n.Add(old, web)
			n.Sh("truncate -s 20 " + record + "; rm -r /run/portmap-shim")
		},
		"only another network has one": func(n *Node, old *Pod) {
			n.Add(old, web)
			n.Add(old, joinBack(n, old, "")...)
			n.Sh("rm " + record)
		},
	} {
		t.Run(name, func(t *testing.T) {
			Each(t, func(n *Node) {
				old := n.Pod("old")
				addOld(n, old)
				old.Kill()

				n.Add(n.Successor("next", old), Map(9090, 80))
				n.Client.Expect(TCP(8080), Nobody)
				n.Client.Expect(TCP(9090), "next:80")
			})
		})
	}
}

func TestJoinGetsThePortOfItsContainersDeadNetworkWhoseAddressAnotherPodHas(t *testing.T) {
	Each(t, func(n *Node) {
		pod := n.Pod("a", 80, 81)
		n.Add(pod, web)
		n.Sh("rm " + DataDir + "/records/*; ip -n a link delete eth0")
		n.Successor("next", pod)

		n.Add(pod, joinBack(n, pod, "")...)
		n.Sh("ip -n a route add default via 10.77.0.1") // for the reply; the result has no such route
		n.Client.Expect(TCP(8080), "a:81")
	})
}

func TestGCRestoresNoPodAheadOfANewerOneOnAnotherNetwork(t *testing.T) {
	Run(t, func(n *Node) {
		n.Add(n.Pod("older"), web, Map(8081, 80), inNftables)
		n.ReloadFirewall()
		n.Add(n.Pod("newer"), web, Config(`"name": "other"`))

		n.Call(GC, nil).OK()
		n.Client.Expect(TCP(8081), "older:80")
		n.Client.Expect(TCP(8080), "newer:80")
		Equal(n, "the newer pod is where it is sure to come first", strings.Count(n.Rules(Nftables), "dport 8080"), 2)
	})
}

func TestAgeOfAPodThatStockAddedDoesNotDependOnWhichCallFirstMovesIt(t *testing.T) {
	Run(t, func(n *Node) {
		d := deployStock(n)
		n.Add(n.Pod("oldest"), web, inNftables)
		older := n.Pod("older")
		n.Add(older, web)
		n.Del(older, Stock, web, inNftables) // takes the rules and leaves the record
		d.Launch("newer", 8080)
		passing := n.Pod("passing")
		n.Add(passing, web)
		n.Del(passing, web)

		repair(n, deployed...)
		n.Client.Expect(TCP(8080), "newer")
	})
}

func TestOlderPodThatCannotMoveToNftablesStillYieldsToANewerOneThere(t *testing.T) {
	Run(t, func(n *Node) {
		gone := n.Pod("gone")
		n.Add(n.Pod("older"), DualStack, web, Map(8081, 80))
		n.Add(n.Pod("newer"), DualStack, web, inNftables)
		n.Add(gone, Map(8081, 80), inNftables)
		// Of two stores, the kernel asks first the one whose chains were made last.
		n.ReloadFirewall()
		repair(n)

		n.Del(gone, Map(8081, 80), Config(`"teardownTimeout": "1ms"`))
		expectWeb(n, "newer:80")
	})
}

func TestLateAddOfAnOldInterfaceMakesNoOtherPodNewer(t *testing.T) {
	Run(t, func(n *Node) {
		d, bystander := deployStock(n), n.Pod("bystander")
		d.Launch("older", 8080)
		n.Add(n.Pod("newer"), web)
		n.Add(bystander, Map(9090, 80)) // as when its first ADD was killed, or its record is lost

		repair(n, deployed...)
		n.Client.Expect(TCP(8080), "newer:80")
	})
}

func TestPodThatStockAddedIsNewerThanAContainerThatHasLeftItsFirstNetwork(t *testing.T) {
	Run(t, func(n *Node) {
		d, older := deployStock(n), n.Pod("older", 80, 81)
		n.Add(older, web)
		d.Launch("newer", 8080)
		n.Add(older, joinBack(n, older, "")...)
		n.Del(older, web)

		repair(n, deployed...)
		n.Client.Expect(TCP(8080), "newer")
	})
}

func TestKilledJoinDoesNotMakeItsContainerTheNewest(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		older := n.Pod("older", 80, 81)
		n.Add(older, web)
		n.Add(n.Pod("newer"), web)
		back := joinBack(n, older, "")
		join, finish := stopAtFirstWrite(n, func() *Process { return n.Start(Add, older, back...) })
		join.SendKill()
		finish()

		n.Del(older, web)
		n.Client.Expect(TCP(8080), "newer:80")
	})
}

func TestContainerWithNoRecordStaysNewWhenItLeavesTheNetworkThatWasAddedAgain(t *testing.T) {
	Run(t, func(n *Node) {
		d := deployStock(n)
		renewed := d.Launch("renewed", 8080)
		renewed.ID = cachedID(n)
		back := joinBack(n, renewed, "")
		n.Add(renewed, back...)
		n.Add(n.Pod("other"), web)
		n.Add(renewed, back...)
		n.Del(renewed, back...)

		repair(n, deployed...)
		n.Client.Expect(TCP(8080), "renewed")
	})
}

func TestRepairRemovesADeadPodsChainInAFamilyWithNoMapping(t *testing.T) {
	Run(t, func(n *Node) {
		old := n.Pod("old")
		n.Add(old, Stock, DualStack, web.On(NodeV4))
		old.Kill()

		repair(n)
		n.Lacks(n.Rules(), "CNI-DN-")
	})
}

func TestRepairThatIsKilledBetweenTheFamiliesLeavesTheProofThatAPodIsDead(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		old := n.Pod("old")
		n.Add(old, Stock, DualStack, web.On(NodeV4))
		old.Kill()
		n.Add(n.Pod("other"), DualStack, Map(9000, 80)) // so that repair has no shared rule to write first
		for _, command := range []string{"iptables", "ip6tables"} {
			n.Sh("rm /usr/sbin/" + command + "-restore")
			n.WriteFile("/usr/sbin/"+command+"-restore", "#!/bin/sh\n"+ToolDir+"/"+command+`-legacy-restore "$@"
				case $* in *--noflush*) kill -KILL $PPID; esac`, 0o755)
		}
		n.Command("repair")
		Equal(n, "families with rules of the pod", strings.Count(n.Rules(), "--dports 8080"), 1)

		n.Install(LegacyDefault)
		repair(n)
		n.Lacks(n.Rules(), old.ID)
	})
}

func TestCheckGoesByTheRecordedStoreWhileEarlierRulesAreLeftInAnother(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		pod := n.Pod("a")
		n.Add(pod, Map(8081, 80), inNftables)
		n.Sh("nft list ruleset >/run/earlier")
		n.Add(pod, web)
		n.Sh("nft flush ruleset; nft -f /run/earlier")

		n.Client.Expect(TCP(8080), "a:80")
		n.Call(Check, pod, web).OK()
	})
}

func TestRepairSeesAnOlderPodThatIsAheadWithOnlyOneOfItsJumps(t *testing.T) {
	Each(t, func(n *Node) {
		n.Add(n.Pod("older"), web, Map(53, 80).UDP())
		n.Add(n.Pod("newer"), web)
		// Two calls that insert by rule number at once can leave them so.
		n.Sh(string(n.Store) + "-save | sed '0,/^-A CNI-HOSTPORT-DNAT/{/^-A CNI-HOSTPORT-DNAT/{h;d}}; /^-A CNI-HOSTPORT-DNAT -p udp/{x;G}' >/run/mixed")
		n.Sh(string(n.Store) + "-restore </run/mixed")
		n.Client.Expect(TCP(8080), "older:80")

		repair(n)
		n.Client.Expect(TCP(8080), "newer:80")
	}, Legacy, IptablesNFT)
}

func TestRepeatedAddPutsAllOfAContainersNetworksAheadOfRulesOfUnknownAge(t *testing.T) {
	Each(t, func(n *Node) {
		pod, unknown := n.Pod("a", 80, 81), n.Pod("unknown")
		n.Add(pod, web)
		n.Add(unknown, web)
		n.Sh("rm " + DataDir + "/records/*" + unknown.ID + "*")
		back := joinBack(n, pod, "")[2:]
		back = append(back, Map(9090, 81))

		n.Add(pod, back...)
		n.Client.Expect(TCP(8080), "unknown:80")
		n.Add(pod, back...)
		n.Client.Expect(TCP(8080), "a:80")
	})
}
