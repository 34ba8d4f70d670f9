package forwarding

import (
	"fmt"
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

func TestUDPFlowFollowsThePortFromPodToPod(t *testing.T) {
	Each(t, func(n *Node) {
		n.Add(n.Pod("bystander"), DualStack, Map(9090, 80)) // so that flows are tracked
		older, newer := n.Pod("older"), n.Pod("newer", 80, 81)
		expect := func(who string) {
			n.Helper()
			n.Client.Expect(UDP(5353).From(4000), who)
			n.Client.Expect(UDP(5353).At(NodeV6).From(4000), who)
		}
		expect(Nobody)

		n.Add(older, DualStack, Map(5353, 80).UDP())
		expect("older:80")
		n.Add(newer, DualStack, Map(5353, 80).UDP())
		expect("newer:80")
		n.Add(newer, DualStack, Map(5353, 81).UDP())
		expect("newer:81")
		n.Del(newer)
		expect("older:80")
		n.Del(older)
		expect(Nobody)
	})
}

func TestUnrelatedFlowsSurvive(t *testing.T) {
	Each(t, func(n *Node) {
		web, other := n.Pod("web"), n.Pod("other")
		n.Add(other, Map(5353, 80).UDP().On(NodeSecondV4))
		// Each flow has a source port of its own, and lasts longer than the test.
		track := func(protocol string, sourcePort int, address string, port int) string {
			state := map[string]string{"tcp": "--state ESTABLISHED", "sctp": "--state ESTABLISHED --orig-vtag 1 --reply-vtag 1"}[protocol]
			n.Sh(fmt.Sprintf("conntrack -I -t 3600 -p %s -s %s --sport %d -d %s --dport %d %s", protocol, ClientV4, sourcePort, address, port, state))
			return fmt.Sprintf("sport=%d ", sourcePort)
		}
		stale := []string{track("udp", 4001, NodeV4, 5353), track("sctp", 4002, NodeV4, 9000)}
		n.Sh("echo 3600 > /proc/sys/net/netfilter/nf_conntrack_udp_timeout")
		n.Client.Expect(UDP(5353).At(NodeSecondV4).From(4005), "other:80")
		unrelated := []string{
			track("udp", 4003, "198.51.100.53", 5353), track("udp", 4004, NodeV4, 5354), "sport=4005 ",
			track("tcp", 4006, NodeV4, 5353), track("udp", 4007, NodeV4, 9000), track("udp", 4008, web.IPv4, 80),
		}

		n.Add(web, Map(5353, 80).UDP().On(NodeV4), Map(5353, 80), sctp(9000))
		n.Lacks(n.Sh("conntrack -L"), stale...)
		n.Contains(n.Sh("conntrack -L"), unrelated...)

		n.Client.Expect(UDP(5353).From(4009), "web:80")
		n.Del(web)
		n.Lacks(n.Sh("conntrack -L"), "sport=4009 ")
		n.Contains(n.Sh("conntrack -L"), unrelated...)
	})
}

func TestRepeatedAddKeepsFlowsThatAreRight(t *testing.T) {
	Each(t, func(n *Node) {
		web := n.Pod("web")
		n.Add(web, Map(5353, 80).UDP())
		n.Sh("echo 3600 >/proc/sys/net/netfilter/nf_conntrack_udp_timeout")
		n.Client.Expect(UDP(5353).From(4000), "web:80")

		n.Add(web, Map(5353, 80).UDP())
		n.Contains(n.Sh("conntrack -L"), "sport=4000 ")
	})
}
