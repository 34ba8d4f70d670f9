package operating

import (
	"fmt"
	"strings"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

type row struct {
	HostIP, Protocol, PodIP, Container, Pod, Network, Store, State string
	HostPort, ContainerPort, Count                                 int
}

func list(n *testbed.Node) []row {
	n.Helper()
	return testbed.Decode[[]row](n, n.Command("list", "--json", "--conf-dir", confDir).OK().Stdout)
}

func TestListShowsRunsAsRanges(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		pod := n.Pod("a")
		n.Add(pod, named, testbed.DualStack, web.On(testbed.NodeV6), testbed.Map(20000, 30000).UDP().On("0.0.0.0").Run(100))
		rows := list(n)
		testbed.Equal(n, "rows", fmt.Sprint(rows), fmt.Sprint([]row{
			{testbed.NodeV6, "tcp", pod.IPv6, pod.ID, "shop/front", "pods", string(n.Store), "live", 8080, 80, 1},
			{"0.0.0.0", "udp", pod.IPv4, pod.ID, "shop/front", "pods", string(n.Store), "live", 20000, 30000, 100},
		}))

		lines := strings.Split(n.Command("list").OK().Stdout, "\n")
		testbed.Equal(n, "second row", strings.Join(strings.Fields(lines[2]), " "),
			fmt.Sprintf("0.0.0.0:20000-20099/udp %s:30000-30099 shop/front %s pods %s live", pod.IPv4, pod.ID[:12], n.Store))
		testbed.Equal(n, "column of the state", strings.Index(lines[1], "live"), strings.Index(lines[0], "STATE"))
	})
}

func TestListShowsEachState(t *testing.T) {
	testbed.Each(t, func(n *testbed.Node) {
		n.Add(n.Pod("missing"), testbed.Map(1, 80))
		n.ReloadFirewall()
		dead := n.Pod("dead")
		n.Add(dead, testbed.Map(2, 80))
		dead.Kill()
		n.Add(n.Pod("stock"), testbed.Map(3, 80), testbed.Stock)
		n.Add(n.Pod("older"), testbed.Map(4, 80).Run(2))
		n.Add(n.Pod("newer"), testbed.Map(5, 80))

		var states []string
		for _, r := range list(n) {
			states = append(states, fmt.Sprint(r.HostPort, " ", r.State))
		}
		testbed.Equal(n, "states", strings.Join(states, ", "), "1 missing, 2 dead, 3 unknown, 4 live, 5 shadowed, 5 live")
	})
}

func TestListNamesStocksPodsFromTheRuntimesCache(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		writeConflist(n, `{"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.99.0.0/24"}}`,
			`{"type": "portmap", "capabilities": {"portMappings": true}, "backend": "nftables"}`)
		n.Exec([]string{testbed.Cnitool, "add", "pods", n.BarePod("a").Netns}, named, testbed.Env("NETCONFPATH", confDir), testbed.Env("CNI_PATH", testbed.PeerDir),
			testbed.Env("CAP_ARGS", `{"portMappings": [{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}]}`)).OK()
		r := list(n)[0]
		testbed.Equal(n, "row", r.Pod+" "+r.Network+" "+r.State, "shop/front pods live")
		doctor(n).lacks("unknown-owner")
	})
}

func TestListNeedsNoIptablesAndNoLock(t *testing.T) {
	testbed.On(t, testbed.Legacy, func(n *testbed.Node) {
		testbed.Equal(n, "an empty list", n.Command("list", "--json").OK().Stdout, "[]\n")
		n.Add(n.Pod("a"), web)
		n.Install(testbed.Empty)
		defer n.HoldLock()()
		testbed.Equal(n, "rows", len(list(n)), 1)
	})
}

func TestListFailsRatherThanShowAnUnreadableNodeAsEmpty(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		reply := n.Exec([]string{testbed.Shim, "list"}, testbed.Without("net_admin"))
		testbed.Equal(n, "exit status", reply.Exit, 1)
		n.Contains(reply.Stderr, "CAP_NET_ADMIN")
	})
}
