package pod_test

import (
	"net/netip"
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
)

func TestRouteNamesTheInterfaceAndKnowsTheNodesAddresses(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		for address, want := range map[string]pod.Route{
			"10.88.0.2": {Link: "br0"}, "fd00:88::2": {Link: "br0"}, testbed.ClientV4: {Link: "lan0"},
			testbed.NodeV4: {Local: true, Link: "lo"}, testbed.NodeV6: {Local: true, Link: "lo"}, "127.0.0.53": {Local: true, Link: "lo"},
		} {
			got, err := pod.RouteTo(netip.MustParseAddr(address))
			n.Must(err)
			testbed.Equal(n, address, got, want)
		}
		_, err := pod.RouteTo(netip.MustParseAddr("198.51.100.1"))
		testbed.Equal(n, "an address with no route fails", err != nil, true)
	})
}

func TestLastLinkIsTheHighestIndex(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Sh("ip link add high index 70000 type bridge; ip link add low index 600 type bridge")
		testbed.Equal(n, "index", pod.LastLink(), 70000)
	})
}
