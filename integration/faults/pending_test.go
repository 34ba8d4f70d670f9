package faults

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
	"github.com/portmap-shim/portmap-shim/pkg/cause"
)

func TestAnyLaterCallFinishesAPendingTeardown(t *testing.T) {
	table(t, Legacy, map[string]Verb{"ADD": Add, "DEL": Del, "CHECK": Check, "GC": GC, "STATUS": Status}, func(n *Node, verb Verb) {
		web, other, ports := n.Ghost("web"), n.Ghost("other"), Map(9090, 80)
		n.Add(other, ports)
		strand(n, web, port80)

		eventually(n, "the teardown finishes", func() bool {
			n.Call(verb, other, ports).OK()
			return pendingCount() == 0
		})

		expectIn(n, web, nowhere)
		Equal(n, "the container in the log", logged(n, "finished a pending teardown").Container, web.ID)
	})
}

func TestANewAddCancelsItsPendingTeardown(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		web := n.Pod("web")
		strand(n, web, port80)

		n.Add(web, port80)

		Equal(n, "pending teardowns", pendingCount(), 0)
		n.Call(Status, nil).OK()
		n.Client.Expect(TCP(8080), "web:80")
	})
}

func TestAFailedAddLeavesThePendingTeardownInForce(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		web := n.Ghost("web")
		strand(n, web, port80)
		n.Install(Broken)

		n.Call(Add, web, port80, onlyIptables).Refused(internal, "binary-broken")

		n.Install(LegacyDefault)
		catchUp(n)
		expectIn(n, web, nowhere)
	})
}

func TestAnAddThatMovesToNftablesDoesNotForgetItsOldRules(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		web := n.Pod("web")
		strand(n, web, Map(9090, 80))
		n.Install(Broken)

		n.Contains(n.Add(web, port80).Stderr, "earlier rules could not be removed")

		n.Install(LegacyDefault)
		n.Call(Status, nil).OK()
		n.Client.Expect(TCP(8080), "web:80")
		n.Del(web)
		expectIn(n, web, nowhere)
	})
}

func TestAPortlessPodRunsNoCommandForOthersTeardowns(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		strand(n, n.Ghost("web"), port80)
		n.Add(n.Ghost("plain"), debug)
		Equal(n, "commands", len(ran(n)), 0)
	})
}

func TestTheNextOwnerOfAnAddressGetsNoneOfItsOldTraffic(t *testing.T) {
	table(t, Legacy, map[string][]Option{"a full DEL": {port80}, "a bare DEL": bare}, func(n *Node, del []Option) {
		web := n.Pod("web")
		n.Add(web, port80)
		n.Install(Broken)
		n.Del(web, del...)
		web.Kill()
		n.Install(LegacyDefault)
		heir := n.Successor("heir", web)
		n.Client.Expect(TCP(8080), Nobody)

		eventually(n, "the heir's ADD finishes the teardown", func() bool {
			n.Add(heir)
			return pendingCount() == 0
		})

		n.Client.Expect(TCP(8080), Nobody)
	})
}

func TestTeardownsThatKeepFailingShareOneTryPerCall(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		var pods []*Pod
		for i := range 12 {
			pods = append(pods, n.Ghost(fmt.Sprint("pod", i)))
			n.Add(pods[i], Map(8000+i, 80))
		}
		beforeRestore(n, "iptables", "echo >>/run/restores; kill -SEGV $$")
		for _, pod := range pods {
			n.Del(pod)
		}
		forgetLog(n)
		n.Sh("rm /run/restores")

		n.Call(Status, nil).OK()
		Equal(n, "teardowns that were tried", strings.Count(n.Log(), "a teardown is still pending"), len(pods))
		Equal(n, "runs of iptables", n.Sh("wc -l </run/restores"), "1\n")
	})
}

func TestATeardownThatHangsIsNotTriedByEveryCall(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		web, other := n.Ghost("web"), n.Ghost("other")
		strand(n, web, port80)
		beforeRestore(n, "iptables", HungCommand)
		n.Del(other)
		Equal(n, "the first try's cause", logged(n, "still pending").Cause, string(cause.CommandTimeout))

		n.Del(other, debug)

		Equal(n, "commands in the next call", len(ran(n)), 0)
	})
}

// containernetworking/plugins#683
func TestANewPodBeatsADeadPodsRule(t *testing.T) {
	Each(t, func(n *Node) {
		dead := n.Pod("dead")
		n.Add(dead, port80, Stock)
		dead.Kill()
		web := n.Pod("web")

		reply := n.Add(web, port80)

		n.Client.Expect(TCP(8080), "web:80")
		n.Contains(reply.Stderr, dead.ID, web.ID)
	})
}

func TestADeadOwnersRuleInAnotherStoreIsRemoved(t *testing.T) {
	to := map[Store]Option{
		Legacy: Config(`"iptablesMode": "legacy"`), IptablesNFT: Config(`"iptablesMode": "nft"`), Nftables: Config(`"backend": "nftables"`),
	}
	moves := map[string][2]Store{}
	for i, from := range Stores {
		for _, next := range slices.Delete(slices.Clone(Stores), i, i+1) {
			moves[fmt.Sprint(from, " then ", next)] = [2]Store{from, next}
		}
	}
	table(t, IptablesNFT, moves, func(n *Node, move [2]Store) {
		dead := n.Pod("dead")
		n.Add(dead, port80, to[move[0]])
		dead.Kill()

		n.Add(n.Pod("web"), port80, to[move[1]])

		expectIn(n, dead, nowhere)
		n.Client.Expect(TCP(8080), "web:80")
	})
}

func TestARuleInAnotherStoreWhoseOwnerMayLiveIsKeptAndNamed(t *testing.T) {
	Run(t, func(n *Node) {
		other := n.Pod("other")
		n.Add(other, port80, Stock, Config(`"backend": "nftables"`))

		reply := n.Add(n.Pod("web"), port80)

		n.Client.Expect(TCP(8080), "web:80")
		n.Contains(reply.Stderr, "stale-state", "repair --remove "+other.ID)
		expectIn(n, other, Nftables)
	})
}
