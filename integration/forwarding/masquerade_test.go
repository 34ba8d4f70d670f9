package forwarding

import (
	"fmt"
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

func TestOnlyClientsWhoseRepliesWouldStrayAreMasqueraded(t *testing.T) {
	Each(t, func(n *Node) {
		web, neighbour := n.Pod("web"), n.Pod("neighbour")
		n.Add(web, DualStack, Map(8080, 80), Map(8080, 80).UDP())

		for _, port := range []Target{TCP(8080), UDP(8080)} {
			Equal(n, "LAN", n.Client.SeenAs(port), ClientV4)
			Equal(n, "LAN, IPv6", n.Client.SeenAs(port.At(NodeV6)), ClientV6)
			Equal(n, "node", n.Self.SeenAs(port), NodeV4)
			Equal(n, "localhost", n.Self.SeenAs(port.At(localhost)), GatewayV4)
			Equal(n, "hairpin", web.SeenAs(port), GatewayV4)
			Equal(n, "hairpin, IPv6", web.SeenAs(port.At(NodeV6)), GatewayV6)
			Equal(n, "neighbour", neighbour.SeenAs(port), GatewayV4)
			Equal(n, "neighbour, IPv6", neighbour.SeenAs(port.At(NodeV6)), GatewayV6)
		}
		Equal(n, "neighbour, straight to the pod", neighbour.SeenAs(TCP(80).At(web.IPv4)), neighbour.IPv4)
	})
}

func TestHairpinWorksOnABridgeThatBypassesNetfilter(t *testing.T) {
	Each(t, func(n *Node) {
		n.Sh(`shopt -s nullglob; for switch in /proc/sys/net/bridge/bridge-nf-call-ip*; do echo 0 >$switch; done`)
		web, neighbour := n.Pod("web"), n.Pod("neighbour")
		n.Add(web, DualStack, Map(8080, 80))

		for _, address := range []string{NodeV4, GatewayV4, NodeV6} {
			web.Expect(TCP(8080).At(address), "web:80")
			neighbour.Expect(TCP(8080).At(address), "web:80")
		}
	})
}

func TestMasqAllHidesEveryClientOfTheMappingAndNoOther(t *testing.T) {
	Each(t, func(n *Node) {
		routeLANToPods(n)
		web, other := n.Pod("web"), n.Pod("other")
		n.Add(web, DualStack, Config(`"masqAll": true`), Map(8080, 80))
		n.Add(other, Map(9090, 80))

		Equal(n, "LAN", n.Client.SeenAs(TCP(8080)), GatewayV4)
		Equal(n, "LAN, IPv6", n.Client.SeenAs(TCP(8080).At(NodeV6)), GatewayV6)
		Equal(n, "localhost", n.Self.SeenAs(TCP(8080).At(localhost)), GatewayV4)
		Equal(n, "LAN, straight to the pod", n.Client.SeenAs(TCP(80).At(web.IPv4)), ClientV4)
		Equal(n, "LAN, to another pod", n.Client.SeenAs(TCP(9090)), ClientV4)
	})
}

func TestWithoutSnatNothingIsMasqueraded(t *testing.T) {
	Each(t, func(n *Node) {
		web, request := n.Pod("web"), with(Config(`"snat": false, "masqAll": true`), Map(8080, 80))
		n.Add(web, request...)

		Equal(n, "LAN", n.Client.SeenAs(TCP(8080)), ClientV4)
		n.Self.Expect(TCP(8080).At(localhost), Nobody)
		n.Lacks(n.Rules(), "MASQUERADE", "masquerade", "0x2000", "label")
		Equal(n, "route_localnet", readFile(n, routeLocalnet), "0\n")
		n.Call(Check, web, request...).OK()
	})
}

func TestNetworksKeepTheirOwnMarkBits(t *testing.T) {
	Each(t, func(n *Node) {
		pods := map[int]*Pod{0: n.Pod("low"), 31: n.Pod("high")}
		request := func(bit int) []Option {
			return with(Config(fmt.Sprintf(`"name": "net%d", "markMasqBit": %[1]d`, bit)), Map(8000+bit, 80))
		}
		for bit, pod := range pods {
			n.Add(pod, request(bit)...)
		}

		for bit, pod := range pods {
			Equal(n, "hairpin", pod.SeenAs(TCP(8000+bit)), GatewayV4)
			Equal(n, "LAN", n.Client.SeenAs(TCP(8000+bit)), ClientV4)
			n.Call(Check, pod, request(bit)...).OK()
		}
		n.Contains(n.Rules(), "0x1/0x1", "0x80000000")
		n.Lacks(n.Rules(), "0x2000")
	}, iptablesStores...)
}

const (
	kubeMarkChain = `"externalSetMarkChain": "KUBE-MARK-MASQ"`
	// makeKubeMarkChain takes the command that writes to the store.
	makeKubeMarkChain = `%s -t nat -N KUBE-MARK-MASQ
		%[1]s -t nat -A KUBE-MARK-MASQ -j MARK --or-mark 0x4000
		%[1]s -t nat -A POSTROUTING -m mark --mark 0x4000/0x4000 -j MASQUERADE`
)

func TestExternalMarkChainDoesTheMarking(t *testing.T) {
	Each(t, func(n *Node) {
		web, request := n.Pod("web"), with(Config(kubeMarkChain), Map(8080, 80))
		n.Call(Add, web, request...).Refused(7, "externalSetMarkChain", "KUBE-MARK-MASQ", "no such chain")
		n.Sh(fmt.Sprintf(makeKubeMarkChain, n.Store))
		n.Add(web, request...)

		Equal(n, "hairpin", web.SeenAs(TCP(8080)), GatewayV4)
		Equal(n, "localhost", n.Self.SeenAs(TCP(8080).At(localhost)), GatewayV4)
		Equal(n, "LAN", n.Client.SeenAs(TCP(8080)), ClientV4)
		n.Lacks(n.Rules(), "CNI-HOSTPORT-SETMARK", "CNI-HOSTPORT-MASQ")
		n.Call(Check, web, request...).OK()

		n.Del(web, request...)
		expectGone(n, web)
		n.Contains(n.Rules(), "-A KUBE-MARK-MASQ -j MARK")
	}, iptablesStores...)
}

func TestAddThatFailsInItsSecondFamilyLeavesNothing(t *testing.T) {
	Each(t, func(n *Node) {
		n.Sh(fmt.Sprintf(makeKubeMarkChain, n.Store))
		web := n.Pod("web")

		n.Call(Add, web, DualStack, Config(kubeMarkChain), Map(8080, 80)).Refused(7, "KUBE-MARK-MASQ", "IPv6")
		expectGone(n, web)
	}, iptablesStores...)
}

func TestTrafficToAServiceIsNotMasqueraded(t *testing.T) {
	Each(t, func(n *Node) {
		web := n.Pod("web")
		n.Add(web, Config(`"masqAll": true`), Map(8080, 80))
		n.Sh("iptables-nft -t nat -I PREROUTING -p tcp --dport 30080 -j DNAT --to-destination " + web.IPv4 + ":80")

		Equal(n, "client of the NodePort", n.Client.SeenAs(TCP(30080)), ClientV4)
	})
}

func TestAServiceOnTheHostPortsNumberIsNotMasqueraded(t *testing.T) {
	Each(t, func(n *Node) {
		web, neighbour := n.Pod("web"), n.Pod("neighbour")
		routeLANToPods(n)
		n.Add(web, Config(`"masqAll": true`), Map(80, 80))
		n.Sh("iptables-nft -t nat -I PREROUTING -d 10.88.200.1 -j DNAT --to-destination " + web.IPv4)

		Equal(n, "client of the Service", n.Client.SeenAs(TCP(80).At("10.88.200.1")), ClientV4)
		Equal(n, "client of the host port", neighbour.SeenAs(TCP(80)), GatewayV4)
	})
}

func TestNftablesMasqueradesThoughTheMarksAreOverwritten(t *testing.T) {
	On(t, Nftables, func(n *Node) {
		web, neighbour := n.Pod("web"), n.Pod("neighbour")
		n.Add(web, DualStack, Map(8080, 80))
		n.Sh(`for tool in ip{,6}tables-nft; do for chain in FORWARD OUTPUT; do
			$tool -A $chain -j MARK --set-mark 0; $tool -A $chain -j CONNMARK --set-mark 0; done; done`)

		Equal(n, "hairpin", web.SeenAs(TCP(8080)), GatewayV4)
		Equal(n, "hairpin, IPv6", web.SeenAs(TCP(8080).At(NodeV6)), GatewayV6)
		Equal(n, "neighbour", neighbour.SeenAs(TCP(8080)), GatewayV4)
		Equal(n, "localhost", n.Self.SeenAs(TCP(8080).At(localhost)), GatewayV4)
	})
}

// markAsAVPNDoes gives the LAN's packets a mark that has bit 13 among others.
func markAsAVPNDoes(n *Node) {
	n.Helper()
	routeLANToPods(n)
	n.Sh(`for tool in ip{,6}tables-nft; do $tool -t mangle -A PREROUTING -i lan0 -j MARK --set-mark 0x6d6f6c65; done`)
}

func TestAnotherProgramsMarkIsNotMasqueraded(t *testing.T) {
	Each(t, func(n *Node) {
		web := n.Pod("web")
		markAsAVPNDoes(n)
		n.Add(web, DualStack, Config(`"masqAll": true`), Map(8080, 80))

		Equal(n, "straight to the pod", n.Client.SeenAs(TCP(80).At(web.IPv4)), ClientV4)
		Equal(n, "straight to the pod, IPv6", n.Client.SeenAs(TCP(80).At(web.IPv6)), ClientV6)
		Equal(n, "through the mapping", n.Client.SeenAs(TCP(8080)), GatewayV4)
	})
}

func TestStocksMasqueradeRuleIsNarrowedOnceAndForAll(t *testing.T) {
	for name, narrow := range map[string]func(*Node){
		"by ADD":    func(n *Node) { n.Add(n.Ghost("ours"), Map(9090, 80)) },
		"by repair": func(n *Node) { n.Command("repair").OK() },
	} {
		t.Run(name, func(t *testing.T) {
			Each(t, func(n *Node) {
				web, spared := n.Pod("web"), n.Pod("spared")
				markAsAVPNDoes(n)
				n.Add(web, Stock, Map(8080, 80))
				n.Sh(fmt.Sprintf("%s -t nat -I CNI-HOSTPORT-MASQ -d %s -j RETURN", n.Store, spared.IPv4))
				Equal(n, "under stock", n.Client.SeenAs(TCP(80).At(web.IPv4)), GatewayV4)
				n.Call(Check, web, Map(8080, 80)).OK()

				narrow(n)
				n.Add(spared, Stock, Config(`"masqAll": true`), Map(8081, 80))
				Equal(n, "straight to the pod", n.Client.SeenAs(TCP(80).At(web.IPv4)), ClientV4)
				Equal(n, "hairpin", web.SeenAs(TCP(8080)), GatewayV4)
				Equal(n, "the operator's exception", n.Client.SeenAs(TCP(8081)), ClientV4)
				n.Call(Check, web, Stock, Map(8080, 80)).OK()
				n.Lacks(n.Command("repair").OK().Stdout, "masquerade")
			}, iptablesStores...)
		})
	}
}
