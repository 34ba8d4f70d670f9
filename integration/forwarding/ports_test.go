package forwarding

import (
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

func TestOnlyTheMappedPortAndProtocolAreForwarded(t *testing.T) {
	Each(t, func(n *Node) {
		web := n.Pod("web", 80, 53)
		reply := n.Add(web, Map(8080, 80), Map(5353, 53).UDP(), Map(1, 80), Map(65535, 53))
		Equal(n, "stderr", reply.Stderr, "")

		n.Client.Expect(TCP(8080), "web:80")
		n.Client.Expect(TCP(8080).At(NodeSecondV4), "web:80")
		n.Client.Expect(UDP(5353), "web:53")
		n.Client.Expect(TCP(1), "web:80")
		n.Client.Expect(TCP(65535), "web:53")
		for _, closed := range []Target{UDP(8080), TCP(5353), TCP(80), TCP(8081), TCP(8080).At(NodeV6)} {
			n.Client.Expect(closed, Nobody)
		}

		n.Del(web)
		n.Client.Expect(TCP(8080), Nobody)
		expectGone(n, web)
	})
}

// The kernel may have no SCTP sockets, so this reads the rules.
func TestSCTPGetsRules(t *testing.T) {
	Each(t, func(n *Node) {
		web, request := n.Pod("web"), with(DualStack, sctp(9000))
		n.Add(web, request...)

		n.Contains(n.Rules(n.Store), inSyntaxOf(n, "-p sctp -m sctp --dport 9000 -j DNAT", "sctp dport 9000"), web.IPv4+":90", "["+web.IPv6+"]:90")
		n.Call(Check, web, request...).OK()
		n.Del(web)
		expectGone(n, web)
	})
}

func TestDualStackForwardsBothFamilies(t *testing.T) {
	Each(t, func(n *Node) {
		web := n.Pod("web")
		n.Add(web, DualStack, Map(8080, 80), Map(8080, 80).UDP())

		for _, address := range []string{NodeV4, NodeV6} {
			n.Client.Expect(TCP(8080).At(address), "web:80")
			n.Client.Expect(UDP(8080).At(address), "web:80")
			n.Self.Expect(TCP(8080).At(address), "web:80")
		}
		n.Del(web)
		expectGone(n, web)
	})
}

func TestIPv6OnlyPodLeavesIPv4Alone(t *testing.T) {
	Each(t, func(n *Node) {
		web := n.Pod("web")
		request := with(addresses("eth0", web.IPv6+"/64"), Map(8080, 80))
		n.Add(web, request...)

		n.Client.Expect(TCP(8080).At(NodeV6), "web:80")
		n.Client.Expect(TCP(8080), Nobody)
		n.Lacks(n.Sh("iptables-legacy-save; iptables-nft-save; nft list tables ip"), "CNI-", "cni_hostport")
		n.Call(Check, web, request...).OK()
		n.Del(web, request...)
		expectGone(n, web)
	})
}

func TestHostIPNarrowsAMapping(t *testing.T) {
	Each(t, func(n *Node) {
		web := n.Pod("web")
		request := with(DualStack, Map(1001, 80).On(NodeSecondV4), Map(1002, 80).On(NodeV6), Map(1003, 80).On("0.0.0.0"),
			Map(1004, 80).On("::"), Map(1005, 80).On("::ffff:"+NodeV4))
		n.Add(web, request...)

		for port, answers := range map[int][3]string{
			1001: {Nobody, "web:80", Nobody},
			1002: {Nobody, Nobody, "web:80"},
			1003: {"web:80", "web:80", Nobody},
			1004: {Nobody, Nobody, "web:80"},
			1005: {"web:80", Nobody, Nobody},
		} {
			for i, address := range []string{NodeV4, NodeSecondV4, NodeV6} {
				n.Client.Expect(TCP(port).At(address), answers[i])
			}
		}
		n.Call(Check, web, request...).OK()
	})
}

func TestMappingForOneAddressBeatsOneForAll(t *testing.T) {
	Each(t, func(n *Node) {
		web, request := n.Pod("web", 80, 81), with(Map(8080, 80), Map(8080, 81).On(NodeSecondV4))
		n.Add(web, request...)

		n.Client.Expect(TCP(8080), "web:80")
		n.Client.Expect(TCP(8080).At(NodeSecondV4), "web:81")
		n.Call(Check, web, request...).OK()
	})
}

func TestFirstOfTwoMappingsOfOnePortCounts(t *testing.T) {
	Each(t, func(n *Node) {
		web, request := n.Pod("web", 80, 81), with(Map(8080, 81), Map(8080, 80), Map(8080, 81), Map(8080, 80).On("0.0.0.0"))
		n.Add(web, request...)

		n.Client.Expect(TCP(8080), "web:81")
		n.Call(Check, web, request...).OK()
		n.Del(web)
		expectGone(n, web)
	})
}

func TestTwoPodsShareAPortOnDifferentAddresses(t *testing.T) {
	Each(t, func(n *Node) {
		n.Add(n.Pod("one"), Map(8080, 80).On(NodeV4))
		reply := n.Add(n.Pod("two"), Map(8080, 80).On(NodeSecondV4))

		Equal(n, "warnings", reply.Stderr, "")
		n.Client.Expect(TCP(8080), "one:80")
		n.Client.Expect(TCP(8080).At(NodeSecondV4), "two:80")
	})
}

func TestMappingThatNoPacketCanUseIsAWarning(t *testing.T) {
	Each(t, func(n *Node) {
		web := n.Pod("web")
		for reason, request := range map[string][]Option{
			"no address in its family": with(Map(8080, 80).On(NodeV6)),
			"cannot forward ::1":       with(DualStack, Map(8080, 80).On("::1")),
			"snat":                     with(Config(`"snat": false`), Map(8080, 80).On(localhost)),
		} {
			n.Contains(n.Add(web, request...).Stderr, "has no effect", reason)
			n.Client.Expect(TCP(8080), Nobody)
			n.Call(Check, web, request...).OK()
			n.Del(web, request...)
			expectGone(n, web)
		}
	})
}

func TestBackendKeyPicksTheStore(t *testing.T) {
	Each(t, func(n *Node) {
		web := n.Pod("web")
		n.Add(web, Config(`"backend": "NFTables"`), Map(8080, 80))
		Equal(n, "rules in nftables", n.Holds(web, Nftables), true)
		Equal(n, "rules in iptables", n.Holds(web, iptablesStores...), false)

		n.Add(web, Config(`"backend": "iptables"`), Map(8080, 80))
		Equal(n, "rules in the node's iptables", n.Holds(web, n.Store), true)
		Equal(n, "rules left in nftables", n.Holds(web, Nftables), false)
		n.Client.Expect(TCP(8080), "web:80")
	}, iptablesStores...)
}
