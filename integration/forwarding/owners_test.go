package forwarding

import (
	"fmt"
	"strings"
	"testing"

	. "github.com/portmap-shim/portmap-shim/integration/testbed" //nolint:revive // the stories are written in its words
)

func TestRepeatedAddReplaces(t *testing.T) {
	Each(t, func(n *Node) {
		web := n.Pod("web", 80, 81)
		n.Add(web, DualStack, Map(8080, 80), Map(9090, 80))
		once := n.Rules()
		Equal(n, "warnings", n.Add(web, DualStack, Map(8080, 80), Map(9090, 80)).Stderr, "")
		Equal(n, "rules after the same ADD", n.Rules(), once)

		n.Add(web, Map(8080, 81))
		n.Client.Expect(TCP(8080), "web:81")
		n.Client.Expect(TCP(9090), Nobody)
		n.Lacks(n.Rules(), web.IPv6)

		n.Add(web)
		expectGone(n, web)
	})
}

func TestNewestAddGetsThePortAndTheLogNamesBoth(t *testing.T) {
	Each(t, func(n *Node) {
		older, newer := n.Pod("older"), n.Pod("newer")
		n.Add(older, DualStack, Map(8080, 80).On(NodeV4), Map(8080, 80), Map(7070, 80))
		n.Contains(n.Add(newer, DualStack, Map(8080, 80)).Stderr, older.ID, newer.ID, "8080/tcp")
		n.Contains(n.Log(), fmt.Sprintf(`"otherContainer":%q`, older.ID))

		n.Client.Expect(TCP(8080), "newer:80")
		n.Client.Expect(TCP(8080).At(NodeV6), "newer:80")
		n.Client.Expect(TCP(7070), "older:80")
		n.Del(newer)
		n.Client.Expect(TCP(8080), "older:80")
	})
}

func TestNewPodBeatsADeadPodsRule(t *testing.T) {
	Each(t, func(n *Node) {
		dead := n.Pod("dead")
		n.Add(dead, Stock, Map(8080, 80), Map(8081, 80).On(NodeV4))
		dead.Kill()

		n.Add(n.Pod("web"), Map(8080, 80), Map(8081, 80))
		n.Client.Expect(TCP(8080), "web:80")
		n.Client.Expect(TCP(8081), "web:80")
	})
}

func TestLateDelSparesTheNextOwnerOfTheAddress(t *testing.T) {
	Each(t, func(n *Node) {
		dead := n.Pod("dead")
		n.Add(dead, Map(8080, 80))
		dead.Kill()
		web := n.Successor("web", dead)
		n.Add(web, Map(8080, 80))

		n.Del(dead, Map(8080, 80))
		web.Expect(TCP(8080), "web:80")
		n.Lacks(n.Rules(), dead.ID)
	})
}

// Another pod's address stands in for that of the container's second interface.
func TestAttachmentsOfOneContainerAreIndependent(t *testing.T) {
	Each(t, func(n *Node) {
		web, leg := n.Pod("web"), n.Pod("leg")
		onEth1 := with(Env("CNI_IFNAME", "eth1"), addresses("eth1", leg.IPv4+"/16"))
		bare := Config(`"prevResult": null`)
		for _, second := range [][]Option{onEth1, and(onEth1, Config(`"name": "storage"`)), with(Config(`"name": "storage"`), addresses("eth0", leg.IPv4+"/16"))} {
			n.Add(web, Map(8080, 80))
			n.Add(web, and(second, Map(9090, 80))...)
			n.Call(Check, web, Map(8080, 80)).OK()

			n.Del(web, bare)
			n.Client.Expect(TCP(8080), Nobody)
			n.Client.Expect(TCP(9090), "leg:80")
			n.Add(web, and(second, Map(9091, 80))...)
			n.Call(Check, web, and(second, Map(9091, 80))...).OK()

			n.Add(web, Map(8080, 80))
			n.Del(web, and(with(bare), second...)...)
			n.Client.Expect(TCP(9091), Nobody)
			n.Client.Expect(TCP(8080), "web:80")
			n.Del(web, bare)
			expectGone(n, web)
		}
	})
}

// Stock's chain name is a hash of the two names with nothing between them.
func TestNamesThatHashAlikeStayApart(t *testing.T) {
	Each(t, func(n *Node) {
		one, two := n.Pod("one"), n.Pod("two")
		one.ID, two.ID = "1abc", "abc"
		n.Add(one, Config(`"name": "net"`), Map(8080, 80))
		n.Add(two, Config(`"name": "net1"`), Map(9090, 80))
		n.Client.Expect(TCP(8080), "one:80")

		n.Del(one, Config(`"name": "net"`))
		n.Client.Expect(TCP(8080), Nobody)
		n.Client.Expect(TCP(9090), "two:80")
	})
}

func TestLongNamesThatDifferOnlyAtTheEndStayApart(t *testing.T) {
	Each(t, func(n *Node) {
		one, two := n.Pod("one"), n.Pod("two")
		for _, length := range [][2]int{{64, 111}, {65, 127}, {4, 128}, {4, 1000}, {300, 63}, {1000, 1000}} {
			network := Config(fmt.Sprintf(`"name": %q`, strings.Repeat("n", length[0])))
			one.ID, two.ID = strings.Repeat("c", length[1])+"1", strings.Repeat("c", length[1])+"2"
			n.Add(one, network, Map(8080, 80))
			n.Add(two, network, Map(9090, 80))
			n.Call(Check, one, network, Map(8080, 80)).OK()

			n.Del(one, network)
			n.Client.Expect(TCP(8080), Nobody)
			n.Client.Expect(TCP(9090), "two:80")
			n.Call(GC, nil, network, Config(`"cni.dev/valid-attachments": [{"containerID": "`+two.ID+`", "ifname": "eth0"}]`)).OK()
			n.Client.Expect(TCP(9090), "two:80")
			n.Call(GC, nil, network, Config(`"cni.dev/valid-attachments": []`)).OK()
			expectGone(n, two)
		}
	})
}

func TestOddInterfaceNamesStayText(t *testing.T) {
	Each(t, func(n *Node) {
		web := n.Pod("web")
		for _, link := range []string{`e"th\0`, "-j", "é;#$'"} {
			request := with(Env("CNI_IFNAME", link), addresses(link, web.IPv4+"/16"), Map(8080, 80))
			n.Add(web, request...)
			n.Call(Check, web, request...).OK()
			n.Client.Expect(TCP(8080), "web:80")
			n.Del(web, request...)
			expectGone(n, web)
		}
	})
}
