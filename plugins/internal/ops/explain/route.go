package explain

import (
	"bytes"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

const recreatePod = "recreate the pod, so that its network is set up again"

// checkRoute asks the kernel for its route to the pod, which must lead to the pod's own link.
func (m *mapping) checkRoute(as *lookup) Step {
	for _, link := range []*link{m.peer, m.own} {
		if link != nil && !link.isUp() && link.Type() != "openvswitch" {
			return fail(Unreachable, "%s, which leads to %s, is down", link.Name, m.Owner).
				advise("bring it up").
				run("ip link set %s up", link.Name)
		}
	}
	if m.peer != nil && !m.peer.hasCarrier() {
		return fail(Unreachable, "the interface with %s is down in %s", m.PodIP, m.Owner).advise(recreatePod)
	}
	route, err := routeTo(m.PodIP, as)
	out, outName := m.links[route.LinkIndex], m.name(route.LinkIndex)
	switch {
	case err != nil:
		return m.wrongRoute(suspect(Unreachable, "the node has no route to %s: %v", m.PodIP, err), route.Table)
	case m.inside != nil && m.inside.link.isSubinterface() &&
		route.LinkIndex == m.inside.link.ParentIndex && route.Gw == nil:
		return m.subinterfaceUnreachable(outName)
	case out == nil, m.own == nil, m.own.Type() == "openvswitch", out.isDatapath() && route.Table == unix.RT_TABLE_MAIN:
		return note("by %s, which is not known to be the pod's own link", outName)
	case out == m.own, out == m.peer:
		return pass("to the pod by its own link, %s", outName)
	}
	step := suspect(Unreachable, "the route to %s leads to %s, but %s is on %s", m.PodIP, outName, m.Owner, m.own.Name)
	switch {
	case route.Table != unix.RT_TABLE_MAIN || !m.hasSubnet(out, m.PodIP):
	case m.hasSubnet(m.own, m.PodIP):
		return step.adding("; both links have its subnet").proven().
			advise("give one of the two networks another subnet, and recreate its pods")
	case out.Type() == "bridge":
		return step.adding("; %s is not a port of that bridge", m.peer.Name).
			advise("attach it again").
			run("ip link set %s master %s", m.peer.Name, outName)
	}
	return m.wrongRoute(step, route.Table)
}

// isDatapath reports whether a link hands packets to a BPF program on this node, as Cilium's does.
func (l *link) isDatapath() bool { return l.Type() == "veth" && l.NetNsID < 0 }

// wrongRoute adds the routing rules and the remedy. The table is zero if the kernel found no route.
func (m *mapping) wrongRoute(step Step, table int) Step {
	rules, first := m.routingRules(table)
	step = step.adding("%s", rules).
		advise("route the pod's address to its link, and add that to the node's network configuration")
	if m.own != nil && (rules == "" || table == 0) {
		step = step.run("ip route replace %s dev %s", m.PodIP, m.own.Name)
	}
	if rules != "" {
		step = step.run("ip -%c rule add pref %d to %s lookup main", m.version(), max(first-1, 0), m.subnet.Masked())
	}
	return step
}

// routingRules describes the added rules that look up a table, or all of them for no table,
// and gives the first one's priority.
func (m *mapping) routingRules(table int) (text string, first int) {
	rules, _ := netlink.RuleList(int(m.family))
	for _, r := range slices.Backward(rules) {
		builtIn := r.Table >= unix.RT_TABLE_DEFAULT && r.Table <= unix.RT_TABLE_LOCAL
		if builtIn || table != 0 && r.Table != table {
			continue
		}
		does := "may refuse it"
		if r.Table != 0 {
			does = fmt.Sprint("looks up table ", r.Table)
		}
		text, first = fmt.Sprintf("; routing rule %d %s%s", r.Priority, does, text), r.Priority
	}
	return text, first
}

// version is the digit of the family, for the ip command.
func (m *mapping) version() byte { return m.family.String()[len("IPv")] }

// isSubinterface reports whether a link is of a kind that the kernel keeps apart from its parent.
func (l *link) isSubinterface() bool {
	ipvlan, isIPVlan := l.Link.(*netlink.IPVlan)
	return l.Type() == "macvlan" || isIPVlan && ipvlan.Mode == netlink.IPVLAN_MODE_L2
}

func (m *mapping) subinterfaceUnreachable(parent string) Step {
	kind := m.inside.link.Type()
	step := fail(Unreachable, "%s is on a %s of %s, and the kernel passes no packets between the two",
		m.Owner, kind, parent).
		advise(`let clients connect to %s directly, or have "masqAll" set and give the node a %s of its own`, m.target, kind)
	if m.Masquerades&hostport.FromElsewhere == 0 || kind != "macvlan" {
		return step
	}
	return step.
		run("ip link add hostport0 link %s up type macvlan mode bridge", parent).
		run("ip address add %s dev hostport0", m.subnet.Addr()).
		run("ip route replace %s dev hostport0", m.PodIP)
}

// neighbourAt returns the node's entry for an address on a link, and whether nobody has answered for it.
func (m *mapping) neighbourAt(ip netip.Addr, link string) (entry netlink.Neigh, silent bool) {
	neighbours, _ := netlink.NeighList(0, int(m.family))
	for _, n := range neighbours {
		if addrOf(n.IP) == ip && m.name(n.LinkIndex) == link {
			entry = n
		}
	}
	return entry, entry.State&(netlink.NUD_INCOMPLETE|netlink.NUD_FAILED) != 0
}

// checkNeighbour reads who has answered for the pod's address, once a packet was sent there.
func (m *mapping) checkNeighbour() Step {
	neighbour, silent := m.neighbourAt(m.PodIP, m.out)
	if silent {
		return suspect(Unreachable, "nobody on %s answers the node's requests for the link address of %s", m.out, m.PodIP).
			advise("if the pod runs, %s; if it is gone, run `%s --remove %s`",
				recreatePod, repairCommand, shellWord(m.ShortContainer()))
	}
	if neighbour.IP == nil || m.own == nil || m.own.Type() != "bridge" {
		return nothingToSay
	}
	// The bridge knows behind which of its ports that link address is.
	ports, _ := netlink.NeighList(0, unix.AF_BRIDGE)
	i := slices.IndexFunc(ports, func(port netlink.Neigh) bool {
		return port.MasterIndex == neighbour.LinkIndex && bytes.Equal(port.HardwareAddr, neighbour.HardwareAddr)
	})
	switch {
	case i >= 0 && ports[i].LinkIndex != m.link.Peer:
		return suspect(Unreachable, "%s of %s is also in use behind %s, another port of %s, which gets its traffic",
			m.PodIP, m.Owner, m.name(ports[i].LinkIndex), m.out).
			advise("remove what has the address there, or " + recreatePod)
	case i < 0 && m.seesStack() && !bytes.Equal(m.inside.link.HardwareAddr, neighbour.HardwareAddr):
		return suspect(Unreachable, "the node sends the packets for %s to %s, which is not the pod's link address",
			m.PodIP, neighbour.HardwareAddr).
			advise("delete that neighbour entry").
			run("ip neighbour del %s dev %s", m.PodIP, m.out)
	}
	return nothingToSay
}
