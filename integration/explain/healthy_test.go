package explain

import (
	"testing"
	"time"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

func TestAWorkingPortIsOK(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		pod := webPod(n)
		before := ruleset(n)
		explain(n, "8080").says("ok", "shop/front", pod.IPv4+":80", "PID 1", "[::]:80/tcp", "outside was not observed")
		explain(n, "8080/UDP").says("ok", "[::]:80/udp")
		explain(n, "[::]:8080").says("ok", pod.IPv6)
		explain(n, "127.0.0.1:8080").says("ok", pod.IPv4)
		testbed.Equal(n, "the rules", ruleset(n), before)

		for _, target := range allTargets() {
			r := watch(n, n.Client, target).says("ok", "was answered")
			n.Lacks(r.Verdict.Evidence, "not observed")
		}
		watch(n, n.Self, webPort).says("ok", "outside was not observed")
		watch(n, n.Pod("b").Place, webPort).says("ok", "was answered")
		watch(n, pod.Place, webPort).says("ok", "was answered")
	})
}

func TestStocksPodIsFoundByItsAddress(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		pod := n.Pod("a")
		n.Add(pod, web, testbed.Map(8081, 81), testbed.Stock)
		explain(n, "8080").says("ok", pod.IPv4, "[::]:80/tcp")
		watch(n, n.Client, webPort).says("ok")
		explain(n, "8081").says("not-listening", "[::]:80/tcp")
	})
}

func TestStocksPodIsKnownFromTheRuntimesCache(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.DeployStock().Launch("a", 8080)
		watch(n, n.Client, webPort).says("ok", "10.99.0.2:80")
		explain(n, "127.0.0.1:8080").says("ok")
		n.ReloadFirewall()
		explain(n, "8080").says("rules-missing", "10.99.0.2:80")
	})
}

func TestAPortInARangeIsFollowedToItsOwnContainerPort(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		pod := n.Pod("a", 105)
		n.Add(pod, testbed.Map(9000, 100).Run(20))
		watch(n, n.Client, testbed.TCP(9005)).says("ok", pod.IPv4+":105")
		explain(n, "9006").says("not-listening", pod.IPv4+":106")
	})
}

// Each of these drops other traffic, some of it while explain watches.
const guiltyLooking = `
	for T in iptables-nft iptables-legacy; do
		$T -P INPUT DROP; $T -P FORWARD DROP; $T -N DOCKER-USER; $T -N UNUSED
		$T -A INPUT -m conntrack --ctstate ESTABLISHED -j ACCEPT
		$T -A INPUT -p tcp --dport 8080 -j REJECT
		$T -A UNUSED -j DROP
		$T -A FORWARD -j DOCKER-USER
		$T -A DOCKER-USER -p tcp --dport 8080 -j DROP
		$T -A DOCKER-USER -p udp -j DROP
		$T -A DOCKER-USER -s 198.51.100.0/24 -j DROP
		$T -t mangle -A FORWARD -j MARK --set-mark 0x10/0x10
		$T -A FORWARD -m mark --mark 0x10/0x10 -j ACCEPT
		$T -t nat -I PREROUTING -p tcp -d 192.0.2.9 --dport 8080 -j REDIRECT --to-ports 9
	done
	nft -f - <<END
	table inet filter {
		chain pods { tcp dport 80 accept; }
		chain forward {
			type filter hook forward priority 0; policy drop;
			ct state vmap { established : accept, invalid : drop }
			oifname vmap { "br0" : jump pods }
		}
	}
	table inet asleep {
		flags dormant
		chain forward { type filter hook forward priority 0; policy drop; }
	}
END`

func TestAFirewallThatLooksGuiltyIsNotBlamed(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		webPod(n)
		n.Sh(guiltyLooking)
		n.Client.Expect(webPort, "a:80")
		explain(n, "8080").says("ok")
		watchWhile(n, func() {
			n.Client.Ask(testbed.UDP(8080), time.Millisecond)
			n.Client.Ask(webPort, 100*time.Millisecond)
		}, "8080").says("ok")
	})
}

func TestAnOutputRuleThatStopsOnlyTheProbeIsNotTheVerdict(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		webPod(n)
		n.Sh(iptablesFor(n, webPort) + " -A OUTPUT -p tcp -j REJECT --reject-with tcp-reset")
		explain(n, "8080").says("unknown", "from this node")
		watch(n, n.Client, webPort).says("ok")
	}, bothModes...)
}

func TestAPolicyThatAdmitsTheClientIsNotBlamed(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		webPod(n)
		for _, source := range []string{testbed.ClientV4, "192.0.2.0/24", "0.0.0.0/1 -j ACCEPT; $T -s 128.0.0.0/1"} {
			n.Sh(`iptables-nft -F; iptables-nft -P FORWARD DROP; T="iptables-nft -A FORWARD"; $T -i br0 -j ACCEPT; $T -s ` + source + " -j ACCEPT")
			n.Client.Expect(webPort, "a:80")
			explain(n, "8080").says("ok")
		}
	})
}

func TestMappingsThatShareAPortNumberAreToldApart(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		n.Add(n.Pod("a", 80, 81), web, testbed.Map(8080, 81).On(testbed.NodeV4))
		b := n.Pod("b")
		n.Add(b, web.On(testbed.NodeSecondV4))
		explain(n, "8080").says("ok")
		explain(n, testbed.NodeV4+":8080").says("ok", ":81")
		watch(n, n.Client, webPort).says("ok", ":81")
		watch(n, n.Client, webPort.At(testbed.NodeSecondV4)).says("ok", b.IPv4)
	})
}

func TestAPodOnTwoNetworksIsFollowedToTheOneThatHasThePort(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		pod := n.Pod("a")
		n.Sh(`ip link add net1 up type veth peer net1 netns a; ip address add 10.77.0.1/24 dev net1
			ip -netns a link set net1 up; ip -netns a address add 10.77.0.2/24 dev net1
			echo 0 | tee /proc/sys/net/ipv4/conf/*/rp_filter; ip netns exec a sh -c 'echo 0 | tee /proc/sys/net/ipv4/conf/*/rp_filter'`)
		n.Add(pod, web)
		n.Add(pod, web, testbed.Env("CNI_IFNAME", "net1"), testbed.Config(`"name": "second", "prevResult":
			{"cniVersion": "1.1.0", "ips": [{"address": "10.77.0.2/24"}], "routes": [{"dst": "0.0.0.0/0"}]}`))
		n.Client.Expect(webPort, "a:80")
		explain(n, "8080").says("ok", "10.77.0.2")
		watch(n, n.Client, webPort).says("ok", "10.77.0.2")
	})
}

func TestANodeWhoseUplinkIsABridgeIsTraced(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		webPod(n, testbed.Config(`"masqAll": true`))
		n.Sh(`ip link add uplink up type bridge; ip address flush dev lan0; ip link set lan0 master uplink
			ip address add ` + testbed.NodeV4 + `/24 dev uplink; ip route add default via ` + testbed.ClientV4 + `
			` + iptablesFor(n, webPort) + ` -t nat -I POSTROUTING -o br0 -j MASQUERADE --random`)
		n.Client.Expect(webPort, "a:80")
		watch(n, n.Client, webPort).says("ok", "was answered")
		const rule = "-A FORWARD -o uplink -j DROP"
		n.Sh(iptablesFor(n, webPort) + " " + rule)
		broken(n, webPort).blames("dropped", rule, "the reply")
	}, bothModes...)
}

func TestForwardingNeedsToBeOnOnlyWherePacketsComeIn(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		webPod(n)
		n.Sh(`cd /proc/sys/net/ipv4; echo 0 >ip_forward; echo 1 | tee conf/{lan0,br0}/forwarding
			ip link add mgmt0 up type veth peer mgmt1; ip link set mgmt1 up; ip address add 198.51.100.1/24 dev mgmt0`)
		n.Client.Expect(webPort, "a:80")
		explain(n, "8080").says("ok")
	})
}
