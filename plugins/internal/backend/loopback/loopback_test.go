package loopback

import (
	"testing"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/pkg/mountns"
)

func TestPurgeKeepsThePoliciesWhileAnInterfaceRoutesLocalnet(t *testing.T) {
	testbed.Run(t, func(n *testbed.Node) {
		n.Sh("ip xfrm policy add dir in src 198.51.100.0/24 dst 203.0.113.0/24")
		operators := n.Sh("ip xfrm policy")
		n.Must(Observe([]string{"br0"}).Apply(mountns.Here()))

		n.Must(Purge())
		testbed.Equal(n, "fault", Observe([]string{"br0"}).Fault(), "")

		n.Sh("ip link delete br0")
		n.Must(Purge())
		testbed.Equal(n, "policies", n.Sh("ip xfrm policy"), operators)
	})
}
