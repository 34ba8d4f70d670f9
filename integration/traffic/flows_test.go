package traffic

import (
	"fmt"
	"net"
	"net/netip"
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

var gossip = Map(7946, 7946).UDP()

func masqueradeOutbound(n *Node) {
	n.Sh(`nft 'add table inet cluster; add chain inet cluster out { type nat hook postrouting priority 110; }
		add rule inet cluster out iifname "br0" oifname "lan0" masquerade'`)
}

// send begins a flow to the client in each family, from port 7946 of the place.
func send(n *Node, from Place, destPort uint16) {
	n.Helper()
	n.Must(from.Do(func() error {
		socket, err := net.ListenUDP("udp", &net.UDPAddr{Port: 7946})
		if err != nil {
			return err
		}
		defer socket.Close()
		for _, client := range []string{ClientV4, ClientV6} {
			if _, err := socket.WriteToUDPAddrPort([]byte("hello"), netip.AddrPortFrom(netip.MustParseAddr(client), destPort)); err != nil {
				return err
			}
		}
		return nil
	}))
	// A datagram waits for its neighbour's address, and a connection on the same path ends after it.
	n.Client.Serve("", 10000+int(destPort), "peer")
	from.Expect(TCP(10000+int(destPort)).At(ClientV4), "peer")
	from.Expect(TCP(10000+int(destPort)).At(ClientV6), "peer")
}

func expectGossip(n *Node, peerPort int, want string) {
	n.Helper()
	for _, address := range nodeAddresses {
		n.Client.Expect(UDP(7946).At(address).From(peerPort), want)
	}
}

func TestFlowThatTheOldPodBeganFromItsHostPortGoesWithIt(t *testing.T) {
	for name, end := range map[string]func(*Node, *Pod){
		"DEL": func(n *Node, old *Pod) {
			n.Del(old, gossip, DualStack)
			n.Lacks(n.Sh("conntrack -L -p udp -f ipv4; conntrack -L -p udp -f ipv6"), "dport=9000")
		},
		"lost DEL":            func(_ *Node, old *Pod) { old.Kill() },
		"lost DEL and reload": func(n *Node, old *Pod) { old.Kill(); n.ReloadFirewall(); masqueradeOutbound(n) },
		"still running":       func(*Node, *Pod) {},
	} {
		t.Run(name, func(t *testing.T) {
			Each(t, func(n *Node) {
				masqueradeOutbound(n)
				old := n.Pod("old")
				n.Add(old, gossip, DualStack)
				send(n, old.Place, 9000)
				end(n, old)
				n.Add(n.Pod("new", 7946), gossip, DualStack)
				expectGossip(n, 9000, "new:7946")
			})
		})
	}
}

func TestPeerOfADaemonThatHadThePortReachesThePod(t *testing.T) {
	Each(t, func(n *Node) {
		masqueradeOutbound(n)
		send(n, n.Self, 7946)
		n.Add(n.Pod("new", 7946), gossip, DualStack)
		expectGossip(n, 7946, "new:7946")
	})
}

func TestFlowOfADeadPodInAnotherSubnetGivesWay(t *testing.T) {
	Run(t, func(n *Node) {
		masqueradeOutbound(n)
		old, pod := n.Pod("old"), n.Pod("new", 7946)
		send(n, old.Place, 9000)
		old.Kill()
		n.Add(pod, gossip, Config(fmt.Sprintf(`"prevResult": {"cniVersion": "1.1.0", "ips": [{"address": "%s/32"}, {"address": "%s/128"}]}`, pod.IPv4, pod.IPv6)))
		expectGossip(n, 9000, "new:7946")
	})
}

func TestRepeatedAddSparesThePodsFlowFromAnotherAddressOfTheNode(t *testing.T) {
	Run(t, func(n *Node) {
		masqueradeOutbound(n)
		pod := n.Pod("a")
		n.Add(pod, gossip.On(NodeSecondV4))
		send(n, pod.Place, 9000)
		n.Add(pod, gossip.On(NodeSecondV4))
		n.Contains(n.Sh("conntrack -L -p udp -f ipv4"), "sport=7946 dport=9000")
	})
}

func TestRunningPodsFlowFromTheSamePortNumberSurvives(t *testing.T) {
	Each(t, func(n *Node) {
		masqueradeOutbound(n)
		send(n, n.Pod("bystander").Place, 9000)
		pod := n.Pod("a")
		n.Add(pod, gossip, DualStack)
		n.Del(pod, gossip, DualStack)
		for _, family := range []string{"ipv4", "ipv6"} {
			n.Contains(n.Sh("conntrack -L -p udp -f "+family), "sport=7946 dport=9000")
		}
	})
}

func TestPodKeepsItsFlowFromTheNumberOfAHostPortThatLeadsElsewhere(t *testing.T) {
	Each(t, func(n *Node) {
		masqueradeOutbound(n)
		pod, elsewhere := n.Pod("a"), Map(7946, 80).UDP()
		n.Add(pod, elsewhere, DualStack)
		send(n, pod.Place, 9000)
		n.Add(pod, elsewhere, DualStack)
		n.Add(n.Pod("other"), elsewhere.On("127.0.0.1"))
		for _, family := range []string{"ipv4", "ipv6"} {
			n.Contains(n.Sh("conntrack -L -p udp -f "+family), "sport=7946 dport=9000")
		}
	})
}

func TestFlowGivesWayWhenItsHostPortMovesToAnotherPortOfThePod(t *testing.T) {
	Each(t, func(n *Node) {
		masqueradeOutbound(n)
		pod := n.Pod("a")
		n.Add(pod, gossip, DualStack)
		send(n, pod.Place, 9000)
		n.Add(pod, Map(7946, 80).UDP(), DualStack)
		expectGossip(n, 9000, "a:80")
	})
}

func TestNewPodInheritsNoFlowWithItsAddress(t *testing.T) {
	for _, containerPort := range []int{80, 7946} {
		t.Run(fmt.Sprint(containerPort), func(t *testing.T) {
			Run(t, func(n *Node) {
				masqueradeOutbound(n)
				// Before its ADD, whatever came from the address was an earlier pod's.
				pod := n.Pod("new")
				send(n, pod.Place, 9000)
				n.Add(pod, Map(7946, containerPort).UDP(), DualStack)
				n.Lacks(n.Sh("conntrack -L -p udp -f ipv4; conntrack -L -p udp -f ipv6"), "dport=9000")
			})
		})
	}
}
