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
		n.Lacks(n.Rules(), "MASQUERADE", "masquerade", "0x2000", "0x00002000")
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
		n.Contains(n.Rules(), inSyntaxOf(n, "0x1/0x1", "0x00000001"), "0x80000000")
		n.Lacks(n.Rules(), "0x2000", "0x00002000")
	})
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
