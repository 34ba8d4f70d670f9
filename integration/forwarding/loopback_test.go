package forwarding

import (
	"fmt"
	"strings"
	"testing"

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

		// Without the guard the same packets do arrive.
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
		n.Del(web) // route_localnet stays, so the guard must
		for _, service := range services {
			neighbour.Expect(service, Nobody)
		}

		// Without the guard the same packets do arrive.
		n.ReloadFirewall()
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
		n.Lacks(n.Rules(), "br0")
	})
}

func TestAnInterfaceHasOneGuardForAsLongAsItExists(t *testing.T) {
	Each(t, func(n *Node) {
		web := n.Ghost("web")
		// As with ptp, each pod has an interface of its own.
		for _, link := range []string{"gone0", `odd"0`, "kept0"} {
			n.Sh(fmt.Sprintf("ip link del gone0 || true; ip link add '%s' up type bridge; ip route replace 10.77.0.0/16 dev '%[1]s'", link))
			for range 2 {
				n.Add(web, addresses("eth0", "10.77.0.2/16"), Map(8080, 80))
			}
		}
		rules := n.Rules()
		n.Lacks(rules, "gone0")
		Equal(n, "rules that guard kept0", strings.Count(rules, "kept0"), 2)
		Equal(n, "rules that guard the interface with an odd name", strings.Count(rules, "odd"), 2)
	})
}
