package explain

import (
	"context"
	"net/netip"
	"sync"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/node"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
)

// Checker makes the checks that need no client. It reads each fact about the node
// once, so that doctor can ask about every mapped port.
type Checker struct {
	node *node.Node
	network
	*ruleset
	uplinks map[xtables.Family][]address

	finder pod.Finder
	pods   map[podID]*podSide
	// netnsPaths has a path for each namespace's ID.
	netnsPaths func() map[int]string
}

// NewChecker reads the node's interfaces, addresses, sockets and base chains. The Checker must be closed.
func NewChecker(ctx context.Context, n *node.Node) (*Checker, error) {
	network, err := readNetwork()
	c := &Checker{node: n, network: network, ruleset: readRuleset(ctx, n.Conn), pods: map[podID]*podSide{}}
	// The addresses are only looked up, to find the default routes.
	c.uplinks = map[xtables.Family][]address{
		xtables.IPv4: network.uplinks(netip.MustParseAddr("203.0.113.1")),
		xtables.IPv6: network.uplinks(netip.MustParseAddr("2001:db8:ffff::1")),
	}
	c.netnsPaths = sync.OnceValue(c.readNetnsPaths)
	return c, err
}

// Close releases the pods' namespaces.
func (c *Checker) Close() {
	for _, side := range c.pods {
		if side.inside != nil {
			side.inside.Close()
		}
	}
}

// Check returns the steps from the node's address to the socket in a row's pod.
func (c *Checker) Check(row inventory.Row) []Step {
	m := c.mappingOf(row)
	m.check(netip.Addr{})
	return m.steps
}

// CheckNode makes the checks that need no pod.
func (c *Checker) CheckNode() []Step {
	m := mapping{Checker: c, family: xtables.IPv4, podSide: &podSide{out: allLinks}}
	return []Step{m.checkForwarding(), m.checkFirewall()}
}

func (c *Checker) mappingOf(row inventory.Row) *mapping {
	id := podID{row.Of, row.PodIP}
	if c.pods[id] == nil {
		c.pods[id] = c.locate(row)
	}
	return &mapping{
		Checker: c, Row: row, podSide: c.pods[id],
		family: xtables.FamilyOf(row.HostIP), target: netip.AddrPortFrom(row.PodIP, row.ContainerPort),
	}
}
