package explain

import (
	"fmt"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

func TestAnEarlierRuleThatTakesThePortIsNamed(t *testing.T) {
	for name, rule := range map[string]string{
		"redirect": "nat -A PREROUTING -p tcp -m tcp --dport 8080 -j REDIRECT --to-ports 9999",
		"dnat":     "nat -A PREROUTING -i lan0 -j DNAT --to-destination 10.88.7.7",
		"accept":   "nat -A CNI-HOSTPORT-DNAT -i lan0 -j ACCEPT",
		"return":   "nat -A PREROUTING -i lan0 -j RETURN",
		"notrack":  "raw -A PREROUTING -p tcp -m tcp --dport 8080 -j CT --notrack",
	} {
		t.Run(name, func(t *testing.T) {
			testbed.Each(t, func(n *testbed.Node) {
				webPod(n)
				n.Sh(fmt.Sprintf("%s -t %s; %[1]s -t nat -I PREROUTING -p udp -j REDIRECT", n.Store, strings.Replace(rule, "-A", "-I", 1)))
				table, text, _ := strings.Cut(rule, " ")
				broken(n, webPort).blames("diverted", text, "table "+table).cures(webPort)
			}, bothModes...)
		})
	}
}

func TestANativeDNATAheadOfAnyStoreIsNamed(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		webPod(n)
		other := n.Pod("b")
		rule := fmt.Sprintf("tcp dport 8080 dnat ip6 to [%s]:80", other.IPv6)
		n.Sh("nft 'table inet early { chain pre { type nat hook prerouting priority -150; " + rule + "; }; }'")
		if n.Store == testbed.Legacy {
			n.Client.Expect(webPort, "a:80")
		}
		target := webPort.At(testbed.NodeV6)
		n.Client.Expect(target, "b:80")
		watch(n, n.Client, target).blames("diverted", rule, "inet early", other.IPv6).cures(target)
	})
}

func TestAServiceOnThePortIsNamedWithAndWithoutATrace(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		webPod(n)
		rule := "-A KUBE-SEP-X -p tcp -j DNAT --to-destination " + n.Pod("b").IPv4 + ":80"
		n.Sh(fmt.Sprintf(`T="%s -t nat"; $T -N KUBE-SERVICES; $T -N KUBE-SEP-X; $T %s
			$T -A KUBE-SERVICES -p tcp --dport 8080 -m addrtype --dst-type LOCAL -j KUBE-SEP-X
			$T -I PREROUTING -j KUBE-SERVICES; $T -I OUTPUT -j KUBE-SERVICES`, n.Store, rule))
		n.Client.Expect(webPort, "b:80")
		n.Contains(explain(n, "8080").blames("diverted", rule).Verdict.Remedy, "Service")
		watch(n, n.Client, webPort).blames("diverted", rule)
	}, bothModes...)
}

func TestAnOldConntrackEntryIsNamed(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		webPod(n)
		flow := testbed.UDP(8080).From(40000)
		n.Sh("iptables-nft -t nat -I PREROUTING -p udp -j DNAT --to " + n.Pod("b").IPv4 + ":80")
		n.Client.Expect(flow, "b:80")
		watch(n, n.Client, flow).says("diverted", "-j DNAT")
		n.Sh("iptables-nft -t nat -D PREROUTING 1")
		watch(n, n.Client, flow).says("diverted", "conntrack").cures(flow)
	})
}

func TestAnotherPodInFrontIsNamed(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		webPod(n)
		newer := n.Pod("b")
		n.Add(newer, web)
		n.Client.Expect(webPort, "b:80")
		explain(n, "8080").says("shadowed", "shop/front", newer.ID[:12]+" come first")

		newer.Kill()
		explain(n, "8080").says("shadowed", "shop/front", newer.ID[:12]).cures(webPort)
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

func TestRulesThatAReloadDroppedAreMissing(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		webPod(n)
		n.ReloadFirewall()
		broken(n, webPort).says("rules-missing", "shop/front").cures(webPort)
	})
}

func TestAClientThatTheConditionsLeaveOutHasNoMapping(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		conditions := `["!", "-s", "` + testbed.ClientV4 + `"]`
		if n.Store == testbed.Nftables {
			conditions = `["ip", "saddr", "!=", "` + testbed.ClientV4 + `"]`
		}
		webPod(n, testbed.Config(`"conditionsV4": `+conditions))
		broken(n, webPort).says("no-mapping", "conditions", testbed.ClientV4)
	})
}
