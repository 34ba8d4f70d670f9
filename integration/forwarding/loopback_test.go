package forwarding

import (
	"fmt"
	"net"
	"testing"
	"time"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

const routeLocalnet = "/proc/sys/net/ipv4/conf/br0/route_localnet"

// sendLoopbackVia makes one of the story's namespaces hand 127.0.0.0/8 to the node.
func sendLoopbackVia(n *Node, netns, gateway string) {
	n.Helper()
	n.Sh(fmt.Sprintf(`nsenter --net=/run/netns/%s sh -ec 'ip address flush dev lo
		echo 1 >/proc/sys/net/ipv4/conf/eth0/route_localnet
		ip route add 127.0.0.0/8 via %s'`, netns, gateway))
}

func TestLoopbackHostIPIsForTheNodeAlone(t *testing.T) {
	Each(t, func(n *Node) {
		web, neighbour := n.Pod("web"), n.Pod("neighbour")
		sendLoopbackVia(n, "lan", NodeV4)
		sendLoopbackVia(n, "neighbour", GatewayV4)
		request := with(Map(8080, 80).On(localhost), Map(8080, 80).UDP().On(localhost), Map(9090, 80).On("127.0.0.53"))
		n.Add(web, request...)

		for _, port := range []Target{TCP(8080), UDP(8080)} {
			n.Self.Expect(port.At(localhost), "web:80")
			n.Client.Expect(port, Nobody)
			n.Client.Expect(port.At(localhost), Nobody)
			neighbour.Expect(port.At(localhost), Nobody)
		}
		n.Self.Expect(TCP(9090).At("127.0.0.53"), "web:80")
		n.Self.Expect(TCP(9090).At(localhost), Nobody)

		// The rule holds by itself. Without it too, the same packets do arrive.
		n.Sh("ip xfrm policy flush")
		n.Client.Expect(TCP(8080).At(localhost), Nobody)
		saveAndLoad(n, inSyntaxOf(n, "/--src-type LOCAL/d", "s/fib saddr type local//"))
		n.Client.Expect(TCP(8080).At(localhost), "web:80")
	})
}

func TestPodsCannotReachTheNodesLoopbackServices(t *testing.T) {
	Each(t, func(n *Node) {
		n.Self.Serve(localhost, 2379, "private")
		web, neighbour := n.Pod("web"), n.Pod("neighbour")
		sendLoopbackVia(n, "neighbour", GatewayV4)
		n.Add(web, Map(8080, 80))
		Equal(n, "route_localnet", readFile(n, routeLocalnet), "1\n")
		services := []Target{TCP(2379).At(localhost), UDP(2379).At(localhost)}

		n.Self.Expect(TCP(8080).At(localhost), "web:80")
		for _, service := range services {
			n.Self.Expect(service, "private")
			neighbour.Expect(service, Nobody)
		}
		n.Del(web) // route_localnet stays, so the policies must
		n.ReloadFirewall()
		for _, service := range services {
			n.Self.Expect(service, "private")
			neighbour.Expect(service, Nobody)
		}

		// Without the policies the same packets do arrive.
		n.Sh("ip xfrm policy flush")
		for _, service := range services {
			neighbour.Expect(service, "private")
		}
	})
}

func TestIPv6LoopbackStaysTheNodes(t *testing.T) {
	Each(t, func(n *Node) {
		n.Self.Serve("::1", 8080, "node")
		n.Add(n.Pod("web"), DualStack, Map(8080, 80), Map(8080, 80).UDP().On("::1"))

		n.Self.Expect(TCP(8080).At("::1"), "node")
		n.Self.Expect(UDP(8080).At("::1"), "node")
	})
}

func TestRouteLocalnetIsSetOnlyWhenAMappingNeedsIt(t *testing.T) {
	Each(t, func(n *Node) {
		n.Add(n.Pod("web"), Map(8080, 80).On(NodeV4))
		Equal(n, "route_localnet", readFile(n, routeLocalnet), "0\n")
		Equal(n, "policies", n.Sh("ip xfrm policy"), "")
	})
}

// arrives sends one datagram from an address of 127.0.0.0/8, and reports whether the receiver gets it.
func arrives(n *Node, sender, receiver Place, to string) bool {
	n.Helper()
	var listener net.PacketConn
	n.Must(receiver.Do(func() (err error) {
		listener, err = net.ListenPacket("udp4", ":7000")
		return err
	}))
	defer listener.Close()
	n.Must(sender.Do(func() error {
		conn, err := net.DialUDP("udp4", &net.UDPAddr{IP: net.IP{127, 0, 0, 2}}, &net.UDPAddr{IP: net.ParseIP(to), Port: 7000})
		if err == nil {
			defer conn.Close()
			_, err = conn.Write([]byte("?"))
		}
		return err
	}))
	n.Must(listener.SetDeadline(time.Now().Add(time.Second)))
	_, _, err := listener.ReadFrom(make([]byte, 1))
	return err == nil
}

func TestPodsCannotPoseAsLoopback(t *testing.T) {
	On(t, Nftables, func(n *Node) {
		web := n.Pod("web")
		n.Add(web, Map(8080, 80))
		n.Sh(`for netns in web lan; do nsenter --net=/run/netns/$netns sh -c 'echo 1 >/proc/sys/net/ipv4/conf/eth0/route_localnet'; done`)
		n.Client.Expect(TCP(8080), "web:80") // the neighbours are then known
		n.ReloadFirewall()
		Equal(n, "to the node", arrives(n, web.Place, n.Self, GatewayV4), false)
		Equal(n, "through the node", arrives(n, web.Place, n.Client, ClientV4), false)

		n.Sh("ip xfrm policy flush")
		Equal(n, "to the node, without the policies", arrives(n, web.Place, n.Self, GatewayV4), true)
		Equal(n, "through the node, without the policies", arrives(n, web.Place, n.Client, ClientV4), true)
	})
}

func TestAnOperatorsOwnDNATToLoopbackKeepsWorking(t *testing.T) {
	Each(t, func(n *Node) {
		web := n.Pod("web")
		n.Self.Serve(localhost, 2379, "private")
		n.Sh(`echo 1 >/proc/sys/net/ipv4/conf/lan0/route_localnet
			iptables-nft -t nat -A PREROUTING -p tcp --dport 12379 -j DNAT --to-destination 127.0.0.1:2379`)
		n.Add(web, Map(8080, 80))

		n.Client.Expect(TCP(12379), "private")
		web.Expect(TCP(12379), "private")
	})
}

func TestANodeThatWasLeftOpenIsClosedByTheNextCall(t *testing.T) {
	On(t, Nftables, func(n *Node) {
		n.Self.Serve(localhost, 2379, "private")
		web, neighbour := n.Pod("web"), n.Pod("neighbour")
		sendLoopbackVia(n, "neighbour", GatewayV4)
		n.Sh("echo 1 >" + routeLocalnet)
		for _, call := range []func(){
			func() { n.Contains(n.Command("repair").OK().Stdout, "br0") },
			func() { n.Add(neighbour) },
			func() { n.Add(web, Map(8080, 80).On(NodeV4)) },
			func() { n.Call(Check, web, Map(8080, 80).On(NodeV4)).OK() },
		} {
			n.Sh("ip xfrm policy flush")
			neighbour.Expect(TCP(2379).At(localhost), "private")
			n.Contains(n.Command("doctor").Stdout, "no-loopback-guard", "br0")
			call()
			neighbour.Expect(TCP(2379).At(localhost), Nobody)
		}
	})
}

func TestRepairRestoresALostPolicyOrSysctl(t *testing.T) {
	On(t, Nftables, func(n *Node) {
		web := n.Pod("web")
		n.Add(web, Map(8080, 80))
		for damage, complaint := range map[string]string{
			"ip xfrm policy delete dir fwd src 127.0.0.0/8 dst 0.0.0.0/0": "no xfrm policy",
			"echo 0 >" + routeLocalnet:                                    "route_localnet is off on br0",
		} {
			n.Sh(damage)
			n.Contains(n.Command("repair").OK().Stdout, complaint)
			n.Lacks(n.Command("repair").OK().Stdout, "restored")
			n.Self.Expect(TCP(8080).At(localhost), "web:80")
		}
	})
}

func TestWherePoliciesCannotProtectLoopbackTheSysctlIsLeftAlone(t *testing.T) {
	for name, obstacle := range map[string]struct{ script, warning string }{
		"an exempt bridge": {"echo 1 >/proc/sys/net/ipv4/conf/br0/disable_policy", "br0 has disable_policy"},
		"policies on lo":   {"echo 0 >/proc/sys/net/ipv4/conf/lo/disable_policy", "own traffic on lo"},
		"a second lo":      {"ip link add vrf0 up type bridge; ip address add 127.0.0.9/32 dev vrf0", "own traffic on vrf0"},
		"an older policy":  {"ip xfrm policy add dir in src 10.0.0.0/8 dst 0.0.0.0/0", "lets that traffic in"},
		"the same match":   {"ip xfrm policy add dir fwd src 0.0.0.0/0 dst 127.0.0.0/8 priority 7", "lets that traffic in"},
	} {
		t.Run(name, func(t *testing.T) {
			On(t, Nftables, func(n *Node) {
				web := n.Pod("web")
				n.Self.Serve(localhost, 2379, "private")
				n.Sh(obstacle.script)
				before := n.Sh("ip xfrm policy")
				n.Contains(n.Add(web, Map(8080, 80)).Stderr, obstacle.warning)

				Equal(n, "route_localnet", readFile(n, routeLocalnet), "0\n")
				Equal(n, "policies", n.Sh("ip xfrm policy"), before)
				n.Client.Expect(TCP(8080), "web:80")
				n.Self.Expect(TCP(2379).At(localhost), "private")
				n.Call(Check, web, Map(8080, 80)).OK()
				n.Lacks(n.Command("repair").OK().Stdout, "restored")
				n.Contains(n.Command("doctor").Stdout, "no-loopback-guard", obstacle.warning)
			})
		})
	}
}

func TestAnOperatorsIPsecPoliciesStayInForce(t *testing.T) {
	On(t, Nftables, func(n *Node) {
		web, neighbour := n.Pod("web"), n.Pod("neighbour")
		sendLoopbackVia(n, "neighbour", GatewayV4)
		n.Self.Serve("", 2379, "node")
		n.Sh(`ip xfrm policy add dir in src 0.0.0.0/0 dst 0.0.0.0/0 priority 1
			ip xfrm policy add dir in src ` + ClientV4 + ` dst 0.0.0.0/0 tmpl proto esp mode transport`)
		Equal(n, "warnings", n.Add(web, Map(8080, 80)).Stderr, "")
		n.Sh("ip xfrm policy add dir in src 10.0.0.0/8 dst 0.0.0.0/0")

		n.Self.Expect(TCP(8080).At(localhost), "web:80")
		neighbour.Expect(TCP(2379).At(GatewayV4), "node")
		neighbour.Expect(TCP(2379).At(localhost), Nobody)
		n.Client.Expect(TCP(2379), Nobody)
	})
}

func TestAnInterfacesNameIsText(t *testing.T) {
	Each(t, func(n *Node) {
		web := n.Pod("web")
		n.Self.Serve(localhost, 2379, "private")
		name := "br0"
		for _, link := range []string{"l+", "l*", `odd"0`, "br.100", "-j"} {
			n.Sh(fmt.Sprintf("ip link set dev %s down; ip link set dev %[1]s name '%s'; ip link set dev '%[2]s' up", name, link))
			name = "'" + link + "'"
			n.Add(web, Map(8080, 80))
			n.Self.Expect(TCP(8080).At(localhost), "web:80")
			n.Self.Expect(TCP(2379).At(localhost), "private")
			n.Sh(fmt.Sprintf("echo 0 >'/proc/sys/net/ipv4/conf/%s/route_localnet'", link))
		}
	})
}
