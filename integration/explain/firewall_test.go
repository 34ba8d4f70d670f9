package explain

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

func TestARuleInAUsersChainIsNamed(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		webPod(n)
		for _, target := range allTargets() {
			rule := fmt.Sprintf("-A DOCKER-USER -i lan0 -p %s -m %[1]s --dport 80 -j DROP", target.Network)
			n.Sh(fmt.Sprintf(`T=%s; $T -F; $T -X; $T -N DOCKER-USER; $T -A FORWARD -j DOCKER-USER
				$T -A DOCKER-USER -p sctp -j DROP; $T %s; $T -A DOCKER-USER -p icmp -j DROP`, iptablesFor(n, target), rule))
			broken(n, target).blames("dropped", rule, "rule 2", "table filter", iptablesFor(n, target)).cures(target)
		}
	})
}

func TestADropIsNamedInEveryTableAndInBothDirections(t *testing.T) {
	for name, rule := range map[string]string{
		"raw":                "raw -A PREROUTING -p tcp -m tcp --dport 8080 -j DROP",
		"mangle before NAT":  "mangle -A PREROUTING -i lan0 -j DROP",
		"mangle postrouting": "mangle -A POSTROUTING -o br0 -m mark ! --mark 0x1 -j DROP",
		"security":           "security -A FORWARD -j DROP",
		"reject":             "filter -A FORWARD -p tcp -j REJECT --reject-with tcp-reset",
		"policy":             "filter -P FORWARD DROP",
		"reply":              "filter -A FORWARD -i br0 -j DROP",
		"reply in raw":       "raw -A PREROUTING -s 10.88.0.0/16 -j DROP",
	} {
		t.Run(name, func(t *testing.T) {
			testbed.Each(t, func(n *testbed.Node) {
				webPod(n)
				n.Sh(fmt.Sprint(n.Store, " -t ", rule))
				table, text, _ := strings.Cut(rule, " ")
				broken(n, webPort).blames("dropped", text, "table "+table, string(n.Store)).cures(webPort)
			}, bothModes...)
		})
	}
}

func TestANativeRuleIsNamedAsNftPrintsIt(t *testing.T) {
	for name, c := range map[string]struct{ family, hook, rule string }{
		"forward":     {"inet", "forward priority 0", "tcp dport 80 reject with tcp reset"},
		"verdict map": {"ip", "forward priority 10", "ct state vmap { established : accept, new : drop }"},
		"prerouting":  {"inet", "prerouting priority -400", `iifname "lan0" tcp dport { 22, 8080 } drop`},
		"ingress":     {"netdev", `ingress device "lan0" priority 0`, "tcp dport 8080 drop"},
		"bridge":      {"bridge", "output priority 0", "tcp dport 80 drop"},
		"reply":       {"ip", "forward priority 0", `oifname "lan0" drop`},
	} {
		t.Run(name, func(t *testing.T) {
			testbed.Run(t, func(n *testbed.Node) {
				webPod(n)
				n.Sh(fmt.Sprintf("nft 'table %s filter { chain through { type filter hook %s; udp dport 80 drop; %s; }; }'", c.family, c.hook, c.rule))
				broken(n, webPort).blames("dropped", c.rule, "chain through of table "+c.family+" filter").cures(webPort)
			})
		})
	}
}

func TestAForwardPolicyIsNamedWithAndWithoutATrace(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		webPod(n)
		n.Sh(`nft 'table inet guard { chain through { type filter hook forward priority 0; policy drop
			ct state { established, related } accept; iifname "docker0" accept; }; }'`)
		const policy = "type filter hook forward priority filter; policy drop;"
		broken(n, webPort).blames("dropped", policy, "through", "inet guard")
		explain(n, "8080").blames("dropped", policy, "through", "inet guard").cures(webPort)
		explain(n, "8080").says("ok")
	})
}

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

func TestAQueueThatNobodyReadsIsNamed(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		webPod(n)
		const rule = "-A FORWARD -j NFQUEUE --queue-num 3"
		n.Sh(fmt.Sprint(n.Store, " ", rule))
		broken(n, webPort).blames("unknown", rule, "last seen")
	}, bothModes...)
}

func TestAFirewallInsideThePodIsUnknownWithTheLastStep(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		pod := webPod(n)
		n.Sh("ip netns exec a iptables-nft -A INPUT -s " + testbed.ClientV4 + " -j DROP")
		r := broken(n, webPort).says("unknown", "last seen leaving by br0", pod.IPv4)
		n.Contains(r.Verdict.Remedy, "nsenter --net=/run/netns/a")
	})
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
