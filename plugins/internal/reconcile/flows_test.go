package reconcile

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/conntrack"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

func udp(port uint16, target string) hostport.DNATRule {
	return hostport.DNATRule{Port: hostport.Port{Protocol: hostport.UDP, Number: port}, Target: netip.MustParseAddrPort(target)}
}

func TestOnlyFlowsThatGoToTheWrongPlaceAreOutdated(t *testing.T) {
	local := []string{"192.0.2.1", "192.0.2.9"}
	const web = "10.88.0.2:80"
	onOne := udp(54, web)
	onOne.HostIP = netip.MustParseAddr("192.0.2.9")
	change := flowChange{
		added:   hostport.IndexOf([]hostport.DNATRule{udp(53, web), onOne}),
		removed: hostport.IndexOf([]hostport.DNATRule{udp(53, web), udp(55, "10.88.0.3:80")}),
		isLocal: func(address netip.Addr) bool { return slices.Contains(local, address.String()) },
	}
	for _, c := range []struct {
		name, asked, server string
		want                bool
	}{
		{"began before the rule", "192.0.2.1:53", "192.0.2.1:53", true},
		{"goes to the last owner", "192.0.2.1:53", "10.88.0.3:80", true},
		{"goes to the pod, whose rule was replaced", "192.0.2.1:53", web, false},
		{"goes to a resolver elsewhere", "198.51.100.1:53", "198.51.100.1:53", false},
		{"is for the hostIP", "192.0.2.9:54", "192.0.2.9:54", true},
		{"is for another hostIP", "192.0.2.1:54", "192.0.2.1:54", false},
		{"went by a removed rule", "192.0.2.1:55", "10.88.0.3:80", true},
		{"goes to a rival of the removed rule", "192.0.2.1:55", "10.88.0.4:80", false},
	} {
		flow := conntrack.Flow{Protocol: uint8(hostport.UDP), Original: conntrack.Tuple{Dest: netip.MustParseAddrPort(c.asked)}, Reply: conntrack.Tuple{Source: netip.MustParseAddrPort(c.server)}}
		if got := change.isStale(flow); got != c.want {
			t.Errorf("a flow that %s: got %v", c.name, got)
		}
	}
}
