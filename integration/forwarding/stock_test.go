package forwarding

import (
	"fmt"
	"strings"
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

// requestsOfEachShape are those in which our rules and stock's differ in some way.
func requestsOfEachShape(n *Node) map[string][]Option {
	return map[string][]Option{
		"one port":   with(Map(8080, 80)),
		"dual stack": with(DualStack, Map(8080, 80), Map(53, 53).UDP(), sctp(90)),
		"many ports": with(Map(9000, 9000).Run(16), Map(8080, 80)),
		"hostIPs":    with(DualStack, Map(8080, 80).On("0.0.0.0"), Map(8080, 80).On("::"), Map(8081, 80).On(NodeV4), Map(8082, 80).On(localhost)),
		"masqAll":    with(DualStack, Config(`"masqAll": true`), Map(8080, 80)),
		"no snat":    with(Config(`"snat": false`), Map(8080, 80)),
		"conditions": with(conditions("conditionsV4", inSyntaxOf(n, "! -d ", "ip daddr != ")+NodeSecondV4), Map(8080, 80)),
	}
}

func TestWeCheckAndRemoveStocksRules(t *testing.T) {
	Each(t, func(n *Node) {
		web := n.Pod("web")
		for name, request := range requestsOfEachShape(n) {
			n.ReloadFirewall()
			n.Add(web, and(request, Stock)...)
			if reply := n.Call(Check, web, request...); reply.Exit != 0 {
				n.Errorf("%s: %s\n%s", name, reply, n.Rules())
			}
			Equal(n, "warnings", n.Del(web, Config(`"prevResult": null`)).Stderr, "")
			expectGone(n, web)
		}
	})
}

func TestStockChecksAndRemovesOurRules(t *testing.T) {
	Each(t, func(n *Node) {
		web := n.Pod("web")
		for name, request := range requestsOfEachShape(n) {
			n.ReloadFirewall()
			n.Add(web, request...)
			// In nftables stock counts a rule for each port, and a map is one rule.
			accepted := n.Store != Nftables || name != "many ports"
			if reply := n.Call(Check, web, and(request, Stock)...); (reply.Exit == 0) != accepted {
				n.Errorf("%s: %s", name, reply)
			}
			n.Del(web, and(request, Stock)...)
			expectGone(n, web)
		}
	})
}

// A comment holds 255 bytes, and stock's CHECK compares it.
func TestStockAndWeCutALongCommentAlike(t *testing.T) {
	Each(t, func(n *Node) {
		web := n.Pod("web")
		for _, length := range []int{254, 255, 256, 400} {
			name := strings.Repeat("n", length-len(`dnat name: "" id: ""`)-len(web.ID))
			request := with(Config(fmt.Sprintf(`"name": %q`, name)), Map(8080, 80))
			jumps := fmt.Sprintf("%s -t nat -S CNI-HOSTPORT-DNAT", n.Store)
			n.Add(web, and(request, Stock)...)
			stocks := n.Sh(jumps)
			n.Call(Check, web, request...).OK()

			n.Add(web, request...)
			Equal(n, "jump", n.Sh(jumps), stocks)
			n.Del(web, request...)
			expectGone(n, web)
		}
	}, iptablesStores...)
}

func TestStocksPodsAndOursLiveSideBySide(t *testing.T) {
	Each(t, func(n *Node) {
		first, second, third := n.Pod("first"), n.Pod("second"), n.Pod("third")
		n.Add(first, DualStack, Map(8001, 80))
		n.Add(second, DualStack, Stock, Map(8002, 80))
		n.Add(third, DualStack, Map(8003, 80))

		for i, pod := range []*Pod{first, second, third} {
			n.Client.Expect(TCP(8001+i).At(NodeV6), pod.Name+":80")
			n.Self.Expect(TCP(8001+i).At(localhost), pod.Name+":80")
			pod.Expect(TCP(8001+i), pod.Name+":80")
			n.Call(Check, pod, DualStack, Map(8001+i, 80)).OK()
		}
		Equal(n, "entry rules", strings.Count(n.Rules(), inSyntaxOf(n, "-j CNI-HOSTPORT-DNAT", "jump hostports_all")), 4)

		n.Del(first, DualStack, Stock, Map(8001, 80))
		n.Del(second, DualStack)
		Equal(n, "rules of the deleted pods", n.Holds(first) || n.Holds(second), false)
		n.Client.Expect(TCP(8003), "third:80")
	})
}

func TestOurAddReplacesStocks(t *testing.T) {
	Each(t, func(n *Node) {
		web := n.Pod("web")
		n.Add(web, Stock, Map(7070, 80))
		n.Add(web, Map(8080, 80))

		n.Client.Expect(TCP(7070), Nobody)
		n.Client.Expect(TCP(8080), "web:80")
	})
}

// tableOfOlderStock is what portmap 1.7 leaves for a pod with a hostIP and no snat.
const tableOfOlderStock = `table ip cni_hostport {
	chain hostports {
	}
	chain hostip_hostports {
		ip daddr 192.0.2.1 tcp dport 8080 dnat to 10.88.0.2:80 comment "older"
	}
	chain prerouting {
		type nat hook prerouting priority -100
		jump hostip_hostports
		jump hostports
	}
	chain output {
		type nat hook output priority -100
		jump hostip_hostports
		fib daddr type local jump hostports
	}
}
`

func TestTableOfAnOlderStockIsSharedWithoutCapturingTransitTraffic(t *testing.T) {
	On(t, Nftables, func(n *Node) {
		routeLANToPods(n)
		older, web := n.Pod("older"), n.Pod("web")
		older.ID = "older"
		n.Client.Serve("", 8080, "lan")
		n.WriteFile("/run/table", tableOfOlderStock, 0o644)
		n.Sh("nft -f /run/table")
		n.Call(Check, older, Config(`"snat": false`), Map(8080, 80).On(NodeV4)).OK()

		n.Add(web, Map(8080, 80))
		n.Call(Check, web, Map(8080, 80)).OK()
		n.Client.Expect(TCP(8080), "web:80")
		web.Expect(TCP(8080), "web:80")
		n.Self.Expect(TCP(8080).At(ClientV4), "lan")
		older.Expect(TCP(8080).At(ClientV4), "lan")

		n.Del(web, Stock, Map(8080, 80))
		n.Client.Expect(TCP(8080), "older:80")
		n.Del(older)
		expectGone(n, older)
	})
}
