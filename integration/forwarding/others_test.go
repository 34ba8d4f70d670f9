package forwarding

import (
	"fmt"
	"strings"
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

func TestTransitTrafficIsNotCaptured(t *testing.T) {
	Each(t, func(n *Node) {
		routeLANToPods(n)
		web, other := n.Pod("web"), n.Pod("other", 8080)
		n.Client.Serve("", 8080, "lan")
		n.Add(web, DualStack, Map(8080, 80), Map(8080, 80).UDP(), Map(8080, 80).On(ClientV4))

		for _, port := range []Target{TCP(8080), UDP(8080)} {
			for _, address := range []string{ClientV4, ClientV6} {
				other.Expect(port.At(address), "lan")
				n.Self.Expect(port.At(address), "lan")
			}
			n.Client.Expect(port.At(other.IPv4), "other:8080")
			n.Client.Expect(port.At(other.IPv6), "other:8080")
		}
	})
}

func TestKubeProxysRulesComeFirst(t *testing.T) {
	Each(t, func(n *Node) {
		web, service := n.Pod("web"), n.Pod("service")
		n.KubeletUses(n.Store)
		n.Sh(fmt.Sprintf(`%s -t nat -A OUTPUT -j KUBE-SERVICES
			%[1]s -t nat -A KUBE-SERVICES -d %s -p tcp --dport 8080 -j DNAT --to-destination %s:80`, n.Store, NodeSecondV4, service.IPv4))
		n.Add(web, Map(8080, 80))

		n.Client.Expect(TCP(8080), "web:80")
		n.Client.Expect(TCP(8080).At(NodeSecondV4), "service:80")
		n.Self.Expect(TCP(8080).At(NodeSecondV4), "service:80")
		n.Del(web)
		n.Client.Expect(TCP(8080).At(NodeSecondV4), "service:80")
	}, iptablesStores...)
}

func TestOperatorsRulesKeepTheirPlace(t *testing.T) {
	Each(t, func(n *Node) {
		first, second := n.Pod("first"), n.Pod("second")
		n.Add(first, Map(7070, 80))
		n.Sh(inSyntaxOf(n,
			fmt.Sprintf("%s -t nat -I CNI-HOSTPORT-DNAT -d %s -j RETURN; %[1]s -t nat -A CNI-HOSTPORT-DNAT -p udp --dport 9 -j RETURN", n.Store, NodeSecondV4),
			"nft insert rule ip cni_hostport hostports_all ip daddr "+NodeSecondV4+" return; nft add rule ip cni_hostport hostports udp dport 9 return"))
		before := n.Rules()

		n.Add(second, Map(8080, 80))
		n.Client.Expect(TCP(8080), "second:80")
		n.Client.Expect(TCP(8080).At(NodeSecondV4), Nobody)
		n.Del(second)
		Equal(n, "rules", n.Rules(), before)

		n.Del(first)
		n.Contains(n.Rules(), NodeSecondV4, "dport 9 ")
	})
}

func chainOf(n *Node, pod *Pod) string {
	n.Helper()
	for line := range strings.Lines(n.Rules(n.Store)) {
		if strings.HasPrefix(line, "-A CNI-DN-") && pod.NamedIn(line) {
			return strings.Fields(line)[1]
		}
	}
	n.Fatalf("%s has no chain", pod.Name)
	return ""
}

// Rancher Desktop does this.
func TestRulesThatOthersAppendToAPodsChainGoWithIt(t *testing.T) {
	Each(t, func(n *Node) {
		web := n.Pod("web")
		n.Add(web, Map(8080, 80).On(localhost))
		n.Sh(fmt.Sprintf("%s -t nat -A %s -p tcp --dport 8080 -j DNAT --to-destination %s:80", n.Store, chainOf(n, web), web.IPv4))

		n.Call(Check, web, Map(8080, 80).On(localhost)).OK()
		n.Del(web)
		expectGone(n, web)
	}, iptablesStores...)
}

func TestChainThatSomebodyElseJumpsToIsEmptied(t *testing.T) {
	Each(t, func(n *Node) {
		web := n.Pod("web")
		n.Add(web, Map(8080, 80))
		theirs := "PREROUTING -i lan0 -j " + chainOf(n, web)
		n.Sh(fmt.Sprintf("%s -t nat -A %s", n.Store, theirs))

		Equal(n, "warnings", n.Del(web).Stderr, "")
		Equal(n, "rules of the pod's", n.Holds(web), false)
		n.Contains(n.Rules(), theirs)

		n.Add(web, Map(8080, 80))
		n.Client.Expect(TCP(8080), "web:80")
	}, iptablesStores...)
}

func TestRulesFollowKubeletsMode(t *testing.T) {
	Each(t, func(n *Node) {
		kubelets := map[Store]Store{Legacy: IptablesNFT, IptablesNFT: Legacy}[n.Store]
		n.KubeletUses(kubelets)
		web := n.Pod("web")
		n.Add(web, Map(8080, 80))

		Equal(n, "rules beside kubelet's", n.Holds(web, kubelets), true)
		Equal(n, "rules in the mode of plain iptables", n.Holds(web, n.Store), false)
	}, iptablesStores...)
}

func TestPodWithoutPortsTouchesNothingAndWaitsForNoLock(t *testing.T) {
	On(t, Legacy, func(n *Node) {
		n.Add(n.Pod("web"), Map(8080, 80))
		plain, before := n.Pod("plain"), n.Rules()
		release := n.HoldLock()

		for _, verb := range []Verb{Add, Check, Del} {
			Equal(n, "warnings", n.Call(verb, plain).OK().Stderr, "")
		}
		release()
		Equal(n, "rules", n.Rules(), before)
	})
}
