package explain

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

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

// CheckForwarding looks at the interfaces by which requests and replies come in,
// since IPv4 forwards a packet only if the setting of that interface says so.
func (c *Checker) CheckForwarding(m Mapping) Step {
	const name = "forwarding"
	if m.HostIP.IsLoopback() {
		return c.checkLocalhost(m)
	}
	uplinks := c.uplinksOf(m)
	if verdict := forwardingOff(m.family(), "all"); verdict != nil && len(uplinks) == 0 {
		return suspect(name, "off", verdict)
	}
	needed := linkNames(slices.DeleteFunc(slices.Clone(uplinks), func(u uplink) bool { return !u.usual }))
	if len(needed) > 0 && !slices.ContainsFunc(needed, func(link string) bool { return forwardingOff(m.family(), link) == nil }) {
		return suspect(name, "off on "+needed[0], forwardingOff(m.family(), needed[0]))
	}
	links := linkNames(uplinks)
	if route, err := routeTo(m.PodIP, nil); err == nil {
		podLink := c.name(route.LinkIndex)
		if verdict := forwardingOff(m.family(), podLink); verdict != nil {
			return suspect(name, "off on "+podLink, verdict)
		}
		needed = append(needed, podLink)
	}
	for _, link := range links {
		if verdict := forwardingOff(m.family(), link); verdict != nil {
			return Step{Name: name, Status: Note, Detail: "off on " + link + ", which matters only to clients there", Verdict: verdict}
		}
	}
	return pass(name, strings.TrimSuffix("on for "+strings.Join(slices.Compact(needed), ", "), " for "))
}

// forwardingOff returns nil if packets that come in by the link are forwarded.
func forwardingOff(family xtables.Family, link string) *Verdict {
	setting := linkSysctl(link, "forwarding")
	if family == xtables.IPv6 {
		if sysctlIs("net.ipv6.conf."+strings.ReplaceAll(link, ".", "/")+".force_forwarding", "1") {
			return nil
		}
		setting = "net.ipv6.conf.all.forwarding"
	}
	if !sysctlIs(setting, "0") {
		return nil
	}
	if family == xtables.IPv4 && sysctlIs("net.ipv4.ip_forward", "0") {
		setting = "net.ipv4.ip_forward"
	}
	packets := "packets that come in by " + link
	if link == "all" {
		packets = "packets"
	}
	return verdictf(ForwardingOff, "%s is 0, so %s are not forwarded", setting, packets).
		advise("turn it on, and keep the setting in /etc/sysctl.d", "sysctl -w "+shellWord(setting+"=1"))
}

func (c *Checker) checkLocalhost(m Mapping) Step {
	const name = "forwarding"
	if !m.masqueradesLocalhost() {
		return fail(name, fmt.Sprint(m.HostIP, " is not masqueraded"),
			verdictf(Unreachable, "%s cannot answer a client at %s, because its network does not masquerade that address", m.Owner, m.HostIP).
				advise(`connect to another address of the node; for 127.0.0.1, set "snat" to true and recreate the pod`))
	}
	route, err := routeTo(m.PodIP, nil)
	link := c.name(route.LinkIndex)
	if setting := linkSysctl(link, "route_localnet"); err == nil && sysctlIs(setting, "0") && sysctlIs(linkSysctl("all", "route_localnet"), "0") {
		return fail(name, "route_localnet is off on "+link, verdictf(ForwardingOff, "%s is 0, so packets from %s may not leave by %s", setting, m.HostIP, link).
			advise("have it turned on, together with the rules that keep pods away from localhost", repairCommand))
	}
	return pass(name, "not needed from the node itself")
}

func isLocal(ip netip.Addr) bool {
	route, err := routeTo(ip, nil)
	return err == nil && route.Type == unix.RTN_LOCAL
}
