package explain

import (
	"net"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

func TestForwardingThatIsOffIsNamedWithItsInterface(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		webPod(n)
		for _, c := range []struct {
			file, name, port string
			target           testbed.Target
		}{
			{"ipv4/conf/lan0/forwarding", "net.ipv4.conf.lan0.forwarding", "8080", webPort},
			{"ipv4/conf/br0/forwarding", "net.ipv4.conf.br0.forwarding", "8080", webPort},
			{"ipv4/ip_forward", "net.ipv4.ip_forward", "8080", webPort},
			{"ipv6/conf/all/forwarding", "net.ipv6.conf.all.forwarding", "[::]:8080", webPort.At(testbed.NodeV6)},
		} {
			n.Sh("echo 0 >/proc/sys/net/" + c.file)
			explain(n, c.port).says("forwarding-off", c.name)
			r := broken(n, c.target).says("forwarding-off", c.name)
			testbed.Equal(n, "the command", r.Verdict.Commands[0], "sysctl -w "+c.name+"=1")
			n.Sh("echo 1 >/proc/sys/net/" + c.file)
		}
	})
}

func TestALinkThatIsDownIsNamed(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Add(n.Pod("a"), web)
		n.Sh("ip route add default via " + testbed.ClientV4)
		for _, link := range []string{"br0", "v-a"} {
			n.Sh("ip link set " + link + " down")
			broken(n, webPort).says("unreachable", link+", which leads to", "is down").cures(webPort)
		}
		n.Sh("ip link set v-a nomaster")
		broken(n, webPort).says("unreachable", "v-a is not a port").cures(webPort)
		n.Sh("ip route del 10.88.0.0/16")
		broken(n, webPort).says("unreachable", "no route to 10.88.0.2").cures(webPort)
		n.Sh("ip link set lan0 down")
		explain(n, "8080").says("unreachable", "lan0").cures(webPort)
		n.Sh("ip -netns a link set eth0 down")
		explain(n, "8080").says("unreachable", "eth0 is down in")
	})
}

func TestAHostIPThatIsGoneIsNamed(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		n.Add(n.Pod("a"), web.On(testbed.NodeSecondV4))
		explain(n, "8080").says("ok")
		n.Sh("ip address del " + testbed.NodeSecondV4 + "/24 dev lan0")
		explain(n, "8080").says("address-missing", testbed.NodeSecondV4, testbed.NodeV4)
	})
}

func TestAPodWithNoRouteBackIsUnreachable(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		webPod(n)
		n.Sh("ip -netns a route del default; ip -netns a route add " + testbed.NodeV4 + " via " + testbed.GatewayV4)
		explain(n, "8080").says("ok")
		explain(n, "8080", "--from", testbed.ClientV4).says("unreachable", "no route back to "+testbed.ClientV4)
		broken(n, webPort).says("unreachable", "no route back to "+testbed.ClientV4).cures(webPort)

		n.Sh(`ip link add net1 up type veth peer net1 netns a; ip -netns a link set net1 up
			ip -netns a address add 10.77.0.2/24 dev net1; ip -netns a route replace default via 10.77.0.1`)
		broken(n, webPort).says("unreachable", "route back", "net1")
	})
}

func TestANodeWithNoRouteBackIsUnreachable(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		webPod(n)
		n.Sh(`ip -netns lan address add 198.51.100.7/32 dev eth0; ip -netns lan route add ` + testbed.NodeV4 + ` dev eth0 src 198.51.100.7
			ip neighbour replace 198.51.100.7 lladdr 02:00:00:00:00:07 dev lan0
			ip -netns lan neighbour replace ` + testbed.NodeV4 + ` dev eth0 lladdr $(ip -brief link show lan0 | awk '{print $3}')
			echo 0 | tee /proc/sys/net/ipv4/conf/{all,lan0}/rp_filter`)
		broken(n, webPort).says("unreachable", "no route to 198.51.100.7")
		n.Sh("echo 1 >/proc/sys/net/ipv4/conf/lan0/rp_filter")
		broken(n, webPort).says("unreachable", "198.51.100.7", "rp_filter")
	})
}

func TestAMacvlanPodIsUnreachable(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		pod := n.BarePod("a")
		pod.IPv4 = "192.0.2.50"
		n.Sh(`ip link add eth0 link lan0 netns a type macvlan mode bridge; ip -netns a link set eth0 up; ip -netns a address add 192.0.2.50/24 dev eth0`)
		pod.Serve("", 80, "a:80")
		n.Add(pod, web, testbed.Config(`"masqAll": true`))
		broken(n, webPort).says("unreachable", "macvlan of lan0").cures(webPort)
		explain(n, "8080").says("ok")
	})
}

func TestHairpinModeMattersOnlyToThePodItself(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		pod := webPod(n)
		n.Sh("ip link set v-a type bridge_slave hairpin off; echo 1 >/proc/sys/net/bridge/bridge-nf-call-iptables")
		pod.Expect(webPort, testbed.Nobody)
		watch(n, n.Client, webPort).says("ok")
		explain(n, "8080", "--from", pod.IPv4).says("unreachable", "hairpin", "v-a")
		watch(n, pod.Place, webPort).says("unreachable", "hairpin", "v-a").follow()
		pod.Expect(webPort, "a:80")
	})
}

func TestANeighbourThatIsNotMasqueradedGetsNoUsableReply(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		webPod(n, testbed.Config(`"snat": false`))
		neighbour := n.Pod("b")
		n.Sh("echo 0 >/proc/sys/net/bridge/bridge-nf-call-iptables")
		neighbour.Expect(webPort, testbed.Nobody)
		watch(n, neighbour.Place, webPort).says("unreachable", "not masqueraded", neighbour.IPv4)
	})
}

func TestARoutingRuleThatTakesTheRequestIsUnreachable(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		webPod(n)
		n.Sh("ip rule add iif lan0 to 10.88.0.0/16 prohibit")
		broken(n, webPort).says("unreachable", "no route to 10.88.0.2", "lan0")
		n.Sh(`ip rule del iif lan0; ip link add vpn0 up type veth peer vpn1; ip link set vpn1 up
			ip rule add iif lan0 table 7; ip route add default dev vpn0 table 7`)
		broken(n, webPort).says("unreachable", "left by vpn0")
	})
}

func TestLocalhostNeedsMasquerading(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		webPod(n, testbed.Config(`"snat": false`))
		explain(n, "127.0.0.1:8080").says("unreachable", "masquerade")
	})
}

func TestWhatThePodListensOnInsteadIsNamed(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		pod := n.Pod("a", 81)
		n.Add(pod, web, web.UDP(), testbed.DualStack)
		broken(n, webPort).says("not-listening", "[::]:81/tcp")
		broken(n, testbed.UDP(8080)).says("not-listening", "[::]:81/udp")

		pod.Serve("127.0.0.1", 80, "a:80")
		explain(n, "8080").says("not-listening", "127.0.0.1:80/tcp")

		n.Must(pod.Do(func() error {
			listener, err := net.Listen("tcp6", "[::]:80")
			n.Cleanup(func() { listener.Close() })
			return err
		}))
		broken(n, webPort).says("not-listening", "[::]:80/tcp (IPv6 only)")
		explain(n, "[::]:8080").says("ok")
	})
}

func TestTheProbeSendsNoDataToATCPService(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		pod := n.Pod("a", 81)
		var listener net.Listener
		n.Must(pod.Do(func() (err error) { listener, err = net.Listen("tcp", ":80"); return err }))
		n.Add(pod, web)
		explain(n, "8080").says("ok")
		conn, err := listener.Accept()
		n.Must(err)
		size, _ := conn.Read(make([]byte, 1))
		testbed.Equal(n, "bytes received", size, 0)
	})
}

func TestNothingArrives(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		webPod(n, testbed.Map(8081, 80))
		flood(n, testbed.TCP(8081))
		flood(n, testbed.UDP(8080))
		explain(n, "8080", "--wait", "500ms").says("no-packet", "8080/tcp")
	})
}
