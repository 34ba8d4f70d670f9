package explain

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"net"
	"testing"
	"time"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

func TestOnlyTheClientThatIsAskedAboutIsTraced(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		webPod(n)
		neighbour := n.Pod("b")
		rule := "-A FORWARD -s " + testbed.ClientV4 + "/32 -j DROP"
		n.Sh(fmt.Sprint(n.Store, " ", rule))
		both := func() {
			neighbour.Ask(webPort, 100*time.Millisecond)
			n.Client.Ask(webPort, time.Millisecond)
		}
		watchWhile(n, both, "8080", "--from", testbed.ClientV4).blames("dropped", rule)
		watchWhile(n, both, "8080", "--from", neighbour.IPv4).says("ok")
	}, bothModes...)
}

// flood keeps sending from the LAN until the story ends.
func flood(n *testbed.Node, target testbed.Target) {
	go func() {
		for {
			n.Client.Ask(target, 3*time.Millisecond)
		}
	}()
}

func TestLegacyCountersThatOtherTrafficMovesDoNotMislead(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		webPod(n, testbed.Map(8081, 81), testbed.Map(8082, 82))
		const rule = "-A FORWARD -p tcp -m tcp --dport 80 -j DROP"
		n.Sh(`T=iptables-legacy; $T -P FORWARD DROP; $T -A FORWARD -p udp -j DROP; $T -A FORWARD -p tcp --dport 81 -j DROP; $T ` + rule)
		for _, target := range []testbed.Target{testbed.UDP(8080), testbed.TCP(8081), testbed.TCP(8082)} {
			flood(n, target)
		}
		broken(n, webPort).blames("dropped", rule)
	})
}

func TestLegacyCountersThatAreNotConclusiveAreSaidToBeSo(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		webPod(n, testbed.Map(8081, 81))
		n.Sh("for port in 8081 8080; do iptables-legacy -A FORWARD -p tcp -m conntrack --ctorigdstport $port -j DROP; done")
		flood(n, testbed.TCP(8081))
		// A moment without the other traffic is conclusive, and then only the right rule may be named.
		if r := broken(n, webPort).says("dropped", "--ctorigdstport 8080"); len(r.Verdict.Rules) > 1 {
			r.says("dropped", "not conclusive")
		}
	})
}

func TestARuleIsNamedThoughItsToolIsBroken(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		webPod(n)
		n.Sh(fmt.Sprint(n.Store, " -A FORWARD -j REJECT"))
		n.Install(testbed.Broken)
		broken(n, webPort).says("dropped", "rule 1 in chain FORWARD", "REJECT")
	}, bothModes...)
}

// sendSCTPInit needs no SCTP in the kernel.
func sendSCTPInit(n *testbed.Node, address string, port uint16) {
	n.Must(n.Client.Do(func() error {
		conn, err := net.Dial("ip:132", address)
		if err != nil {
			return err
		}
		defer conn.Close()
		packet := binary.BigEndian.AppendUint16([]byte{0x80, byte(time.Now().UnixMilli())}, port)
		packet = append(packet, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 20, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1, 0, 1, 0, 0, 0, 1)
		binary.LittleEndian.PutUint32(packet[8:], crc32.Checksum(packet, crc32.MakeTable(crc32.Castagnoli)))
		_, err = conn.Write(packet)
		return err
	}))
}

func TestSCTPIsTraced(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		pod := n.Pod("a")
		n.Add(pod, testbed.Port{Host: 8080, Container: 80, Protocol: "sctp"}, testbed.DualStack)
		explain(n, "8080/sctp").says("not-listening", "80/sctp")

		n.Must(pod.Do(func() error {
			server, err := net.ListenPacket("ip4:132", "")
			n.Cleanup(func() { server.Close() })
			return err
		}))
		for _, target := range []testbed.Target{webPort, webPort.At(testbed.NodeV6)} {
			const rule = "-A FORWARD -p sctp -j DROP"
			n.Sh(iptablesFor(n, target) + " " + rule)
			watchWhile(n, func() { sendSCTPInit(n, target.Address, 8080) }, "8080/sctp").blames("dropped", rule)
		}
	})
}

func TestStrictForwardPortsIsNamed(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		webPod(n)
		n.Sh(`nft 'table inet firewalld { chain strict { reject; }
			chain through { type filter hook forward priority 10; ct state established accept; ct status dnat jump strict; }; }'`)
		n.Contains(broken(n, webPort).says("dropped").Verdict.Remedy, "StrictForwardPorts=no")
		n.Contains(explain(n, "8080").says("dropped").Verdict.Remedy, "StrictForwardPorts=no")
	})
}
