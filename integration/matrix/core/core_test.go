//go:build matrix

package core

import (
	"bytes"
	"fmt"
	"os/exec"
	"runtime"
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

const localhost = "127.0.0.1"

// everyKind has a mapping for each kind of rule that the stores write.
var everyKind = []Option{
	DualStack,
	Map(8080, 80),
	Map(8081, 81).On(NodeSecondV4),
	Map(5353, 80).UDP(),
	Map(20000, 80).Run(20),
}

func TestAPodsPortsFromAddToDel(t *testing.T) {
	Each(t, func(n *Node) {
		web := n.Pod("web", 80, 81, 99)
		n.Call(Status, nil).OK()
		// Debian's 64-bit kernels take no xfrm policy from a 32-bit program, so 127.0.0.1 must stay closed.
		lacksXfrm := runtime.GOARCH == "386" && n.Sh("uname -m") == "x86_64\n"
		atLocalhost := "web:80"
		for range 2 {
			if warnings := n.Add(web, everyKind...).Stderr; lacksXfrm {
				n.Contains(warnings, "install the 64-bit build")
				atLocalhost = Nobody
			} else {
				Equal(n, "ADD's warnings", warnings, "")
			}
		}

		for _, address := range []string{NodeV4, NodeV6} {
			n.Client.Expect(TCP(8080).At(address), "web:80")
			n.Client.Expect(UDP(5353).At(address), "web:80")
			n.Client.Expect(TCP(20019).At(address), "web:99")
			n.Self.Expect(TCP(8080).At(address), "web:80")
			web.Expect(TCP(8080).At(address), "web:80")
		}
		n.Self.Expect(TCP(8080).At(localhost), atLocalhost)
		n.Client.Expect(TCP(8081).At(NodeSecondV4), "web:81")
		n.Client.Expect(TCP(8081), Nobody)
		Equal(n, "the client's address in the pod", n.Client.SeenAs(TCP(8080)), ClientV4)
		Equal(n, "forwards that the system's tools list", len(n.ListNAT(n.Store).Forwards), 23+22)
		n.Call(Check, web, everyKind...).OK()

		Equal(n, "DEL's warnings", n.Del(web).Stderr, "")
		n.Client.Expect(TCP(8080), Nobody)
		Equal(n, "rules after DEL", n.Holds(web, n.Store), false)
	})
}

// With no iptables to fall back on, only a right decoding of the kernel's structs passes.
func TestRulesAreReadWithoutIptables(t *testing.T) {
	Each(t, func(n *Node) {
		web := n.Pod("web")
		request := []Option{DualStack, Map(8080, 80), Map(5353, 53).UDP().On(NodeV4), Port{Host: 9000, Container: 90, Protocol: "sctp"}}
		n.Add(web, request...)
		n.Install(Empty)

		n.Call(Check, web, request...).OK()
		n.Sh("rm -r " + DataDir)
		type row struct {
			Protocol, PodIP         string
			HostPort, ContainerPort int
		}
		rows := fmt.Sprint(Decode[[]row](n, n.Command("list", "--json").OK().Stdout))
		for _, want := range []row{
			{"tcp", web.IPv4, 8080, 80}, {"tcp", web.IPv6, 8080, 80}, {"udp", web.IPv4, 5353, 53}, {"sctp", web.IPv4, 9000, 90}, {"sctp", web.IPv6, 9000, 90},
		} {
			n.Contains(rows, fmt.Sprint(want))
		}
	})
}

func TestTheNewestPodGetsThePortAndItsFlows(t *testing.T) {
	Each(t, func(n *Node) {
		older, newer := n.Pod("older"), n.Pod("newer")
		request := []Option{DualStack, Map(53, 80).UDP()}
		expect := func(who string) {
			n.Helper()
			n.Client.Expect(UDP(53).From(4000), who)
			n.Client.Expect(UDP(53).At(NodeV6).From(4000), who)
		}

		n.Add(older, request...)
		expect("older:80")
		n.Add(newer, request...)
		expect("newer:80")
		n.Del(newer, request...)
		expect("older:80")
	})
}

func TestRepairRestoresPortsAndTheLoopbackGuard(t *testing.T) {
	Each(t, func(n *Node) {
		n.Self.Serve(localhost, 2379, "private")
		web := n.Pod("web")
		n.Sh(`nsenter --net=` + web.Netns + ` sh -ec 'ip address flush dev lo
			echo 1 >/proc/sys/net/ipv4/conf/eth0/route_localnet
			ip route add 127.0.0.0/8 via ` + GatewayV4 + `'`)
		n.Add(web, DualStack, Map(8080, 80))
		web.Expect(TCP(2379).At(localhost), Nobody)

		n.ReloadFirewall()
		n.Client.Expect(TCP(8080), Nobody)
		n.Command("repair").OK()

		n.Client.Expect(TCP(8080), "web:80")
		n.Client.Expect(TCP(8080).At(NodeV6), "web:80")
		web.Expect(TCP(2379).At(localhost), Nobody)
	})
}

func TestTheAgentRestoresPortsAfterAReload(t *testing.T) {
	Each(t, func(n *Node) {
		n.Add(n.Pod("web"), DualStack, Map(8080, 80))
		agent := n.StartAgent().AwaitReady()
		n.ReloadFirewall()
		agent.AwaitAnswer(TCP(8080), "web:80")
		agent.AwaitAnswer(TCP(8080).At(NodeV6), "web:80")
	})
}

func TestExplainTracesAPacketToTheRuleThatDropsIt(t *testing.T) {
	Each(t, func(n *Node) {
		n.Add(n.Pod("web"), Map(8080, 80))
		n.Command("explain", "8080").OK()

		rule := "-A FORWARD -i lan0 -p tcp -m tcp --dport 80 -j DROP"
		if n.Store == Nftables {
			rule = "tcp dport 80 drop"
			n.Sh("nft 'table inet wall { chain walled { type filter hook forward priority 0; " + rule + "; }; }'")
		} else {
			n.Sh(string(n.Store) + " " + rule)
		}
		explain, replies := n.Spawn([]string{Shim, "explain", "8080", "--wait", "30s"}), make(chan Reply, 1)
		go func() { replies <- explain.Wait() }()
		for len(replies) == 0 {
			n.Client.Expect(TCP(8080), Nobody)
		}
		n.Contains((<-replies).Stdout, "dropped", rule)
	})
}

func TestATeardownWithBrokenIptablesIsHarmlessAndIsFinished(t *testing.T) {
	Each(t, func(n *Node) {
		web := n.Pod("web")
		n.Add(web, DualStack, Map(8080, 80))
		n.Install(Broken)
		n.Del(web)
		n.Client.Expect(TCP(8080), Nobody)
		n.Client.Expect(TCP(8080).At(NodeV6), Nobody)

		n.Install(LegacyDefault)
		n.Command("repair").OK()
		n.Lacks(n.Rules(Legacy, IptablesNFT)+n.Sh("nft list ruleset"), web.IPv4, web.IPv6)
	}, Legacy, IptablesNFT)
}

func TestStockAndTheShimRemoveEachOthersRules(t *testing.T) {
	stores := Stores
	if banner, _ := exec.Command("nft", "--version").Output(); bytes.Contains(banner, []byte(" v0.")) {
		stores = []Store{Legacy, IptablesNFT} // stock refuses an nft before 1.0.1
	}
	Each(t, func(n *Node) {
		ours, stocks := n.Ghost("ours"), n.Ghost("stocks")
		n.Add(ours, Map(8080, 80))
		n.Add(stocks, Stock, Map(8081, 80))

		n.Del(ours, Stock, Map(8080, 80))
		n.Del(stocks)
		Equal(n, "what is left of the pods", len(n.ListNAT(n.Store).Traces), 0)
	}, stores...)
}

func TestAddWaitsForTheXtablesLockUntilItsDeadline(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		web := n.Pod("web")
		n.KubeletUses(Legacy)
		release := n.HoldLock()
		refusal := n.Call(Add, web, Map(8080, 80), Config(`"timeout": "5s", "backend": "iptables"`))
		refusal.Refused(11, "lock-timeout: ")

		waiting := n.Start(Add, web, Map(8080, 80))
		n.Sh("sleep 1")
		release()
		waiting.Wait().OK()
		n.Client.Expect(TCP(8080), "web:80")
	})
}
