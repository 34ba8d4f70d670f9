package traffic

import (
	"fmt"
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

// joinBack plugs the pod into a second bridge, and returns the options of that
// attachment's calls. They map port 8080 to port 81, so an answer tells the two apart.
func joinBack(n *Node, pod *Pod, routes string) []Option {
	n.Helper()
	n.Sh(fmt.Sprintf(`ip link add br1 up type bridge; ip address add 10.77.0.1/24 dev br1; ip address add fd00:77::1/64 dev br1 nodad
		ip link add back master br1 up type veth peer eth1 netns %s; ip -n %[1]s link set eth1 up
		ip -n %[1]s address add 10.77.0.2/24 dev eth1; ip -n %[1]s address add fd00:77::2/64 dev eth1 nodad`, pod.Name))
	return []Option{Map(8080, 81), Map(8080, 81).UDP(), Env("CNI_IFNAME", "eth1"), Config(fmt.Sprintf(`"name": "back", "prevResult": {
		"cniVersion": "1.1.0", "interfaces": [{"name": "eth1", "sandbox": %q}], "routes": [%s],
		"ips": [{"interface": 0, "address": "10.77.0.2/24"}, {"interface": 0, "address": "fd00:77::2/64"}]}`, pod.Netns, routes))}
}

// joinThird follows joinBack, and gives the pod one more interface, with IPv4 alone.
func joinThird(n *Node, pod *Pod) []Option {
	n.Helper()
	n.Sh(fmt.Sprintf(`ip link add third master br1 up type veth peer eth2 netns %s
		ip -n %[1]s link set eth2 up; ip -n %[1]s address add 10.77.0.3/32 dev eth2`, pod.Name))
	return []Option{Map(8080, 82), Env("CNI_IFNAME", "eth2"), Config(fmt.Sprintf(`"name": "third", "prevResult": {"cniVersion": "1.1.0",
		"interfaces": [{"name": "eth2", "sandbox": %q}], "ips": [{"interface": 0, "address": "10.77.0.3/24"}]}`, pod.Netns))}
}

func TestPortsStayWithTheFirstNetworkUntilItIsLeft(t *testing.T) {
	Each(t, func(n *Node) {
		pod := n.Pod("a", 80, 81)
		n.Add(pod, web, dns, DualStack)
		n.Client.Expect(UDP(8080).From(4000), "a:80")
		back := joinBack(n, pod, "")
		n.Lacks(n.Add(pod, back...).Stderr, "another container")
		expectWeb(n, "a:80")
		n.Contains(n.Sh("conntrack -L -p udp"), "sport=4000")

		Equal(n, "list", states(n), "8080 live, 8080 live, 8080 live, 8080 live")
		n.Lacks(n.Command("doctor").Stdout, "shadowed-port")
		Equal(n, "repair", repair(n), "Nothing needs repair.\n")
		n.Add(pod, back...)
		expectWeb(n, "a:80")
		n.Add(pod, web, dns, DualStack)
		n.ReloadFirewall()
		repair(n)
		expectWeb(n, "a:80")

		n.Del(pod, web, dns, DualStack)
		expectWeb(n, "a:81")
	})
}

func TestLaterNetworkTakesThePortsOfAFamilyWhoseDefaultRouteItBrings(t *testing.T) {
	Each(t, func(n *Node) {
		pod := n.Pod("a", 80, 81)
		n.Add(pod, web, DualStack)
		back := joinBack(n, pod, `{"dst": "0.0.0.0/0"}, {"dst": "fd00:99::/64"}`)
		n.Add(pod, back...)
		for _, step := range []func(){func() {}, func() { n.Add(pod, web, DualStack) }, func() { n.ReloadFirewall(); repair(n) }} {
			step()
			n.Client.Expect(TCP(8080), "a:81")
			n.Client.Expect(TCP(8080).At(NodeV6), "a:80")
			Equal(n, "repair", repair(n), "Nothing needs repair.\n")
		}
		n.Del(pod, back...)
		expectWeb(n, "a:80")
	})
}

func TestFirstNetworkThatIsAddedAgainAfterAReloadGetsItsPortsBack(t *testing.T) {
	Each(t, func(n *Node) {
		pod := n.Pod("a", 80, 81)
		n.Add(pod, web, DualStack)
		back := joinBack(n, pod, "")
		n.Add(pod, back...)
		n.ReloadFirewall()
		n.Add(pod, back...)
		n.Add(pod, web, DualStack)
		expectWeb(n, "a:80")
	})
}

func TestLostNetworkInAnotherStoreDoesNotKeepThePorts(t *testing.T) {
	Each(t, func(n *Node) {
		otherStore := Config(`"backend": "nftables"`)
		if n.Store == Nftables {
			otherStore = Config(`"backend": "iptables"`)
		}
		pod := n.Pod("a", 80, 81)
		n.Add(pod, append(joinBack(n, pod, ""), otherStore)...)
		n.Add(pod, web, DualStack)
		n.Contains(n.Rules(), "10.77.0.2")

		n.Sh("ip link delete back")
		n.Add(pod, web, DualStack)
		n.Lacks(n.Rules(), "10.77.0.2")
		expectWeb(n, "a:80")
	})
}

func TestLostNetworkGivesWayWhenAThirdIsJoined(t *testing.T) {
	Each(t, func(n *Node) {
		pod := n.Pod("a", 80, 81, 82)
		n.Add(pod, web, DualStack)
		n.Add(pod, joinBack(n, pod, `{"dst": "0.0.0.0/0"}, {"dst": "::/0"}`)...)
		n.Sh("ip link delete back")

		n.Add(pod, joinThird(n, pod)...)
		expectWeb(n, "a:80")
	})
}

func TestPortsStayWithTheFirstNetworkWhenTheSecondGoesToAnotherStore(t *testing.T) {
	for name, test := range map[string]struct {
		breaksFirst  bool
		routes, want string
	}{
		"iptables breaks":                      {want: "a:80"},
		"iptables is mended":                   {breaksFirst: true, want: "a:80"},
		"the second brings the default routes": {breaksFirst: true, routes: `{"dst": "0.0.0.0/0"}, {"dst": "::/0"}`, want: "a:81"},
	} {
		t.Run(name, func(t *testing.T) {
			Each(t, func(n *Node) {
				working := map[Store]Sbin{Legacy: LegacyDefault, IptablesNFT: NFTDefault}[n.Store]
				first, second := working, Broken
				if test.breaksFirst {
					first, second = second, first
				}
				pod := n.Pod("a", 80, 81)
				back := joinBack(n, pod, test.routes)
				n.Install(first)
				n.Add(pod, web, DualStack)
				n.Install(second)
				n.Add(pod, back...)
				expectWeb(n, test.want)

				n.Install(working)
				repair(n)
				expectWeb(n, test.want)
				Equal(n, "repair", repair(n), "Nothing needs repair.\n")
				n.Del(pod, web, DualStack)
				expectWeb(n, "a:81")
				n.Del(pod, back...)
				Equal(n, "holds the pod", n.Holds(pod), false)
			}, Legacy, IptablesNFT)
		})
	}
}

func TestTwoNetworksKeepTheirOrderWhenAThirdGoesToAnotherStore(t *testing.T) {
	for name, test := range map[string]struct{ routes, wantIPv4, wantIPv6 string }{
		"the first has the ports":        {"", "a:80", "a:80"},
		"the second has them in IPv4":    {`{"dst": "0.0.0.0/0"}`, "a:81", "a:80"},
		"the second has them everywhere": {`{"dst": "0.0.0.0/0"}, {"dst": "::/0"}`, "a:81", "a:81"},
	} {
		t.Run(name, func(t *testing.T) {
			Each(t, func(n *Node) {
				pod := n.Pod("a", 80, 81, 82)
				n.Install(Broken)
				n.Add(pod, web, DualStack)
				n.Add(pod, joinBack(n, pod, test.routes)...)
				n.Install(map[Store]Sbin{Legacy: LegacyDefault, IptablesNFT: NFTDefault}[n.Store])
				n.Add(pod, joinThird(n, pod)...)

				n.Client.Expect(TCP(8080).At(NodeV4), test.wantIPv4)
				n.Client.Expect(TCP(8080).At(NodeV6), test.wantIPv6)
				Equal(n, "repair", repair(n), "Nothing needs repair.\n")
			}, Legacy, IptablesNFT)
		})
	}
}

func TestNewestPodGetsThePortWhicheverStoresTheOthersAreIn(t *testing.T) {
	Each(t, func(n *Node) {
		older, pod, newer := n.Pod("older"), n.Pod("a", 80, 81), n.Pod("newer")
		n.Add(older, web, DualStack)
		n.Install(Broken)
		n.Add(pod, web, DualStack)
		n.Install(map[Store]Sbin{Legacy: LegacyDefault, IptablesNFT: NFTDefault}[n.Store])
		n.Add(newer, web, DualStack)
		n.Add(pod, joinBack(n, pod, "")...)
		expectWeb(n, "newer:80")
		n.Del(newer, web, DualStack)
		expectWeb(n, "a:80")
	}, Legacy, IptablesNFT)
}

func TestSecondNetworkPassesADeadPodButNotANewerOne(t *testing.T) {
	Each(t, func(n *Node) {
		dead, pod, newer := n.Pod("dead"), n.Pod("a", 80, 81), n.Pod("newer")
		n.Add(dead, web, DualStack)
		dead.Kill()
		n.Add(pod, web, DualStack)
		n.Add(newer, web, DualStack)
		n.Add(pod, joinBack(n, pod, "")...)
		n.Del(pod, web, DualStack)
		n.Lacks(repair(n, "--dry-run"), "restore")
		expectWeb(n, "newer:80")
		n.Del(newer, web, DualStack)
		expectWeb(n, "a:81")
	})
}

func TestSecondNetworkLeavesThePortsWithAnAttachmentThatStockAdded(t *testing.T) {
	Each(t, func(n *Node) {
		pod := n.Pod("a", 80, 81)
		n.Add(pod, web, DualStack, Stock)
		n.Add(pod, joinBack(n, pod, "")...)
		repair(n)
		expectWeb(n, "a:80")
	})
}

func TestPodInNftablesPassesAnOlderPodAndANewerPodsStaleRules(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		older, pod, newer := n.Pod("older"), n.Pod("a", 80, 81), n.Pod("newer")
		n.Add(newer, web, DualStack)
		n.Add(older, web, DualStack)
		n.Install(Broken)
		n.Add(pod, web, DualStack)
		// Its rules for 8080 cannot be removed, and stay behind the older pod's.
		n.Add(newer, Map(9090, 80), DualStack)
		n.Install(LegacyDefault)
		n.Add(pod, joinBack(n, pod, "")...)
		expectWeb(n, "a:80")
	})
}

func TestSecondNetworkPassesAnOlderPodThoughARuleAheadGoesMeanwhile(t *testing.T) {
	Each(t, func(n *Node) {
		pod := n.Pod("a", 80, 81)
		n.Add(n.Pod("older"), web)
		n.Add(pod, web)
		n.Add(n.Ghost("leaving"), Map(7000, 80))
		filterRestore(n, fmt.Sprintf("{ mkdir /run/once 2>/dev/null && %s/%s -t nat -D CNI-HOSTPORT-DNAT 1; cat; }", ToolDir, n.Store))
		n.Add(pod, joinBack(n, pod, "")...)
		n.Sh("test -d /run/once")

		n.Del(pod, web)
		n.Client.Expect(TCP(8080), "a:81")
	}, Legacy, IptablesNFT)
}

func TestJoiningANetworkDoesNotMakeAContainerNewerButARepeatedAddDoes(t *testing.T) {
	Each(t, func(n *Node) {
		pod := n.Pod("a", 80, 81)
		n.Add(pod, web, DualStack)
		n.Add(n.Pod("b"), web, DualStack)
		back := joinBack(n, pod, "")
		n.Add(pod, back...)
		expectWeb(n, "b:80")

		n.Add(pod, back...)
		expectWeb(n, "a:80")
		n.Del(pod, back...)
		n.ReloadFirewall()
		repair(n)
		expectWeb(n, "a:80")
	})
}
