package explain

import (
	"net"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

func TestAHostIPThatIsGoneIsNamed(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		n.Add(n.Pod("a"), web.On(testbed.NodeSecondV4))
		explain(n, "8080").says("ok")
		n.Sh("ip address del " + testbed.NodeSecondV4 + "/24 dev lan0")
		explain(n, "8080").says("address-missing", testbed.NodeSecondV4, testbed.NodeV4)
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

func TestAnUplinkThatIsDownIsNamed(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Add(n.Pod("a"), web)
		n.Sh("ip link set lan0 down")
		explain(n, "8080").says("unreachable", "lan0").cures(webPort)
	})
}

func TestTheWayBackToANamedClientIsFollowedWithoutATrace(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		pod := webPod(n)
		n.Sh("ip -netns a route del default; ip -netns a route add " + testbed.NodeV4 + " via " + testbed.GatewayV4)
		explain(n, "8080").says("ok")
		explain(n, "8080", "--from", testbed.ClientV4).says("unreachable", "no route back to "+testbed.ClientV4).cures(webPort)

		n.Sh(bridgeCalls + "ip link set v-a type bridge_slave hairpin off")
		explain(n, "8080", "--from", pod.IPv4).says("unreachable", "hairpin", "v-a").follow()
		pod.Expect(webPort, "a:80")
	})
}

func TestAPodThatIsGoneIsUnreachableUntilANewOneHasThePort(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		old := n.Pod("old")
		n.Add(old, web)
		old.Kill()
		explain(n, "8080").says("unreachable", old.ID[:12], "gone")
		webPod(n)
		explain(n, "8080").says("ok", "shop/front")
	})
}

// The agent's container has no CAP_SYS_ADMIN.
func TestAPodThatCannotBeEnteredIsJudgedFromOutside(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		webPod(n, testbed.Map(8081, 81), testbed.Map(8081, 81).UDP())
		outside := func(port string) report {
			return decode(n, n.Exec([]string{testbed.Shim, "explain", "--json", port}, testbed.Without("sys_admin")))
		}
		outside("8080").says("ok")
		outside("8081").says("not-listening", "refused")
		outside("8081/udp").says("not-listening", "refused")
		n.Sh("ip link add br1 up type bridge; ip address add 10.88.0.1/16 dev br1; ip link set v-a master br1")
		outside("8080").says("unreachable", "br0", "br1")
	})
}

func TestADatagramWithNoReplyIsNoProof(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		pod := n.Pod("a", 81)
		n.Must(pod.Do(func() error {
			sink, err := net.ListenPacket("udp", ":80")
			n.Cleanup(func() { sink.Close() })
			return err
		}))
		n.Add(pod, web.UDP())
		explain(n, "8080/udp").says("ok")
		broken(n, testbed.UDP(8080)).says("unknown", "no reply came")
	})
}

// Cilium routes pods' addresses to one end of a veth whose other end is on the node too.
func TestARouteIntoADatapathIsOKOnlyIfThePodGetsTheProbe(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		pod := n.Pod("a")
		n.Add(pod, web)
		n.Sh(`ip link add path0 up type veth peer path1; ip link set path1 master br0 up
			ip address flush dev br0; ip address add ` + testbed.GatewayV4 + `/16 dev path0
			echo 0 | tee /proc/sys/net/bridge/bridge-nf-call-ip*tables; ip -netns a neighbour flush dev eth0`)
		n.Client.Expect(webPort, "a:80")
		explain(n, "8080").says("ok")
		watch(n, n.Client, webPort).says("ok")
		n.Lacks(n.Command("doctor").Stdout, "unreachable")

		n.Successor("b", pod)
		n.Sh("ip link set v-a nomaster; ip neighbour flush dev path0")
		n.Client.Expect(webPort, "b:80")
		explain(n, "8080").says("unknown", "nothing shows")
		watch(n, n.Client, webPort).says("unknown", "nothing shows")
	})
}
