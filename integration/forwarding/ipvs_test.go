package forwarding

import (
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

// service does what kube-proxy does in IPVS mode, with a socket on the node in place of IPVS itself.
func service(n *Node, addresses ...string) {
	n.Helper()
	for _, address := range addresses {
		n.Sh(`address=` + address + ` command=iptables; [[ $address != *:* ]] || command=ip6tables flags=nodad
			ip link show kube-ipvs0 || ip link add kube-ipvs0 up type bridge
			ip address add $address dev kube-ipvs0 $flags
			for chain in PREROUTING OUTPUT; do $command -t nat -I $chain -d $address -j ACCEPT; done`)
		n.Self.Serve(address, 53, "service")
	}
}

func expectServices(n *Node, from *Pod, addresses ...string) {
	n.Helper()
	for _, address := range addresses {
		from.Expect(TCP(53).At(address), "service")
		from.Expect(UDP(53).At(address), "service")
		n.Self.Expect(TCP(53).At(address), "service")
	}
}

var dnsPorts = []Option{DualStack, Map(53, 80), Map(53, 80).UDP()}

func TestServicesUnderIPVSAreNotHostPorts(t *testing.T) {
	Each(t, func(n *Node) {
		dns, client := n.Pod("dns"), n.Pod("client")
		// The last two are a load balancer's, on the node's own LAN.
		early := []string{"10.96.0.10", "fd00:96::10", "192.0.2.50", "2001:db8::50"}
		service(n, early...)
		n.Add(dns, dnsPorts...)
		late := []string{"10.100.0.11", "fd00:96::11", "203.0.113.5"}
		service(n, late...)
		n.Sh("ip address add 192.0.2.77/24 dev lan0")

		expectServices(n, client, append(early, late...)...)
		for _, address := range []string{NodeV4, NodeV6, "192.0.2.77"} {
			n.Client.Expect(TCP(53).At(address), "dns:80")
		}
		n.Self.Expect(TCP(53).At("127.0.0.1"), "dns:80")
		client.Expect(TCP(53).At(GatewayV4), "dns:80")
		n.Call(Check, dns, dnsPorts...).OK()
	})
}

func TestServicesStaySafeWhenStockMakesAndRefillsTheSharedChains(t *testing.T) {
	On(t, Nftables, func(n *Node) {
		dns, client, before, after := n.Pod("dns"), n.Pod("client"), n.Pod("before"), n.Pod("after")
		service(n, "10.96.0.10", "fd00:96::10")
		n.Add(before, Plugin(StockPortmap), DualStack, Map(7070, 80))
		n.Add(dns, dnsPorts...)
		n.Add(after, Plugin(StockPortmap), DualStack, Map(9090, 80))
		n.Call(Check, after, Plugin(StockPortmap), DualStack, Map(9090, 80)).OK()
		n.Del(before, Plugin(StockPortmap), DualStack, Map(7070, 80))

		expectServices(n, client, "10.96.0.10", "fd00:96::10")
		n.Client.Expect(TCP(53), "dns:80")
		n.Client.Expect(TCP(9090).At(NodeV6), "after:80")
	})
}

func TestServicesStaySafeAheadOfRulesThatAnOldStockLeft(t *testing.T) {
	On(t, Nftables, func(n *Node) {
		dns, client := n.Pod("dns"), n.Pod("client")
		service(n, "10.96.0.10")
		n.Add(client, Map(7070, 80))
		n.Sh(`nft add rule ip cni_hostport hostip_hostports ip daddr ` + NodeV4 + ` tcp dport 53 dnat to 10.88.9.9:80 comment '"dead"'`)
		n.Add(dns, dnsPorts...)

		expectServices(n, client, "10.96.0.10")
		n.Client.Expect(TCP(53), "dns:80")
	})
}

func TestRepairFollowsTheAddressesOfANodeUnderIPVS(t *testing.T) {
	On(t, Nftables, func(n *Node) {
		dns, client := n.Pod("dns"), n.Pod("client")
		n.Add(dns, dnsPorts...)
		service(n, "10.96.0.10")
		n.Command("repair").OK()
		expectServices(n, client, "10.96.0.10")

		service(n, "192.0.2.50")
		// A Service may have the node's own address as its external IP.
		n.Sh("ip address add 198.51.100.1/24 dev lan0; ip address add " + NodeV4 + " dev kube-ipvs0")
		n.Command("repair").OK()
		expectServices(n, client, "192.0.2.50")
		client.Expect(TCP(53).At("198.51.100.1"), "dns:80")
		n.Client.Expect(TCP(53), "dns:80")

		n.Sh("ip link delete kube-ipvs0")
		n.Command("repair").OK()
		n.Sh("ip address add 203.0.113.1/24 dev lan0")
		client.Expect(TCP(53).At("203.0.113.1"), "dns:80")
	})
}

// bind is service for a program that writes no rule to shield the address.
func bind(n *Node, link string, addresses ...string) {
	n.Helper()
	for _, address := range addresses {
		n.Sh(`address=` + address + ` link=` + link + `; [[ $address != *:* ]] || flags=nodad
			ip link show $link || ip link add $link up type bridge
			ip address add $address dev $link $flags`)
		n.Self.Serve(address, 53, "service")
	}
}

func TestServicesOfKubeRouterAreNotHostPorts(t *testing.T) {
	Each(t, func(n *Node) {
		dns, client := n.Pod("dns"), n.Pod("client")
		n.Add(client, Stock, DualStack, Map(7070, 80))
		bind(n, "kube-dummy-if", "10.96.0.10", "fd00:96::10", "192.0.2.50")
		n.Add(dns, dnsPorts...)
		bind(n, "kube-dummy-if", "10.96.0.11")

		expectServices(n, client, "10.96.0.10", "fd00:96::10", "192.0.2.50", "10.96.0.11")
		n.Client.Expect(TCP(53), "dns:80")
		n.Client.Expect(TCP(53).At(NodeV6), "dns:80")
		n.Self.Expect(TCP(53).At(localhost), "dns:80")
		n.Call(Check, dns, dnsPorts...).OK()
		n.Call(Check, client, Stock, DualStack, Map(7070, 80)).OK()

		bind(n, "kube-dummy-if", "192.0.2.51")
		n.Sh("ip address add 198.51.100.1/24 dev lan0")
		n.Command("repair").OK()
		expectServices(n, client, "192.0.2.51")
		client.Expect(TCP(53).At("198.51.100.1"), "dns:80")

		n.Sh("ip link delete kube-dummy-if")
		n.Command("repair").OK()
		n.Sh("ip address add 203.0.113.1/24 dev lan0")
		client.Expect(TCP(53).At("203.0.113.1"), "dns:80")
	})
}

func TestAFewBoundServicesLeaveTheNodesNewAddressesAlone(t *testing.T) {
	Each(t, func(n *Node) {
		dns, client := n.Pod("dns"), n.Pod("client")
		bind(n, "nodelocaldns", "169.254.20.10", "10.96.0.10")
		n.Add(dns, dnsPorts...)
		n.Sh("ip address add 198.51.100.1/24 dev lan0")

		expectServices(n, client, "169.254.20.10", "10.96.0.10")
		client.Expect(TCP(53).At("198.51.100.1"), "dns:80")
		n.Call(Check, dns, dnsPorts...).OK()
	})
}

func TestIptablesLeavesKubeProxyToShieldItsServices(t *testing.T) {
	Each(t, func(n *Node) {
		dns, client := n.Pod("dns"), n.Pod("client")
		n.KubeletUses(n.Store)
		service(n, "10.96.0.10")
		n.Add(dns, dnsPorts...)
		n.Sh("ip address add 198.51.100.1/24 dev lan0")

		expectServices(n, client, "10.96.0.10")
		client.Expect(TCP(53).At("198.51.100.1"), "dns:80")
	}, iptablesStores...)
}
