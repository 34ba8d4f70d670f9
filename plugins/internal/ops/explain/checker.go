package explain

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/vishvananda/netlink"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/node"
)

// Checker makes the checks that need no packet. It reads each fact about the node
// once, so that doctor can ask about every mapped port.
type Checker struct {
	node *node.Node
	network
	uplinks map[xtables.Family][]uplink

	hostSockets map[hostport.Protocol]map[uint16][]Socket
	policies    map[xtables.Family][]*policy
}

// NewChecker reads the node's interfaces and addresses.
func NewChecker(n *node.Node) (*Checker, error) {
	network, err := readNetwork()
	c := &Checker{
		node: n, network: network, uplinks: map[xtables.Family][]uplink{},
		hostSockets: map[hostport.Protocol]map[uint16][]Socket{}, policies: map[xtables.Family][]*policy{},
	}
	for _, family := range xtables.Families() {
		c.uplinks[family] = network.uplinks(family)
	}
	return c, err
}

// uplinksOf returns those by which other machines may reach a mapping.
func (c *Checker) uplinksOf(m Mapping) (uplinks []uplink) {
	if m.HostIP.IsLoopback() {
		return nil
	}
	podRoute, _ := routeTo(m.PodIP, nil)
	for _, u := range c.uplinks[m.family()] {
		if u.Addr() == m.HostIP {
			return []uplink{{u.address, true}}
		}
		if u.link.Attrs().Index != podRoute.LinkIndex || u.usual {
			uplinks = append(uplinks, u)
		}
	}
	return uplinks
}

// CheckAddress looks for the address at which the port is mapped.
func (c *Checker) CheckAddress(m Mapping) Step {
	const name = "address"
	if m.HostIP.IsUnspecified() {
		uplinks := c.uplinksOf(m)
		if len(uplinks) == 0 {
			return note(name, fmt.Sprintf("the node has no %s address for other machines", m.family()))
		}
		working := slices.IndexFunc(uplinks, func(u uplink) bool { return hasCarrier(u.link) })
		if working < 0 {
			return suspect(name, uplinks[0].link.Attrs().Name+" is down", linkDown(uplinks[0].link, "which has the node's address "+uplinks[0].Addr().String()))
		}
		return pass(name, fmt.Sprintf("every local address, such as %s on %s", uplinks[working].Addr(), uplinks[working].link.Attrs().Name))
	}
	switch link := c.holder(m.HostIP); {
	case link == nil && isLocal(m.HostIP):
		return pass(name, fmt.Sprint(m.HostIP, ", by a local route"))
	case link == nil:
		return fail(name, fmt.Sprint("the node does not have ", m.HostIP), c.addressMissing(m))
	case link.Attrs().Name == serviceLink:
		return fail(name, fmt.Sprint(m.HostIP, " is a Service's"), verdictf(NoMapping, "%s is a Service's address on %s, and host ports are not mapped there", m.HostIP, serviceLink).
			advise("connect to one of the node's own addresses"))
	case !hasCarrier(link):
		return suspect(name, link.Attrs().Name+" is down", linkDown(link, "which has the address "+m.HostIP.String()))
	default:
		return pass(name, fmt.Sprint(m.HostIP, " on ", link.Attrs().Name))
	}
}

func (c *Checker) addressMissing(m Mapping) *Verdict {
	var present []string
	for _, u := range c.uplinks[m.family()] {
		present = append(present, u.Addr().String())
	}
	verdict := verdictf(AddressMissing, "no interface of this node has %s, so %s does not reach %s; the node has %s",
		m.HostIP, m.host(), m.Owner, cmp.Or(some(present), "no such address"))
	if m.wildcard {
		return verdict.advise("connect to one of the node's own addresses")
	}
	return verdict.advise("give the node that address again, or recreate the pod with another hostIP or none")
}

func linkDown(link netlink.Link, role string) *Verdict {
	name := link.Attrs().Name
	if isUp(link) {
		return verdictf(Unreachable, "%s, %s, has no carrier", name, role).advise("check its cable, or the other end of the link")
	}
	return verdictf(Unreachable, "%s, %s, is down", name, role).advise("bring it up", "ip link set "+shellWord(name)+" up")
}
