package explain

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
)

// The steps that their readers tell apart.
const (
	RouteStep     = "route"
	WayBackStep   = "way back"
	SocketStep    = "socket"
	conflictsStep = "conflicts"
	probeStep     = "probe"
)

// mapping is a row of the inventory under examination. One with no PodIP stands for any pod that is yet to come.
type mapping struct {
	*Checker
	inventory.Row
	*podSide
	family xtables.Family
	// target is the pod's address and port.
	target netip.AddrPort
	// taken are the addresses at which the port has mappings.
	taken []netip.Addr
	steps []Step
	// receivedBefore is the count of the pod's packets before the probe.
	receivedBefore uint64
}

// check follows the mapping from the node's address to the pod's socket, for one client or for any. It
// stops at a certain failure, since what lies behind that would only fail for the same reason.
func (m *mapping) check(client netip.Addr) bool {
	return m.add("address", m.checkAddress()) &&
		m.add(conflictsStep, m.checkNAT()) &&
		m.add(RouteStep, m.checkRoute(nil)) &&
		m.add("forwarding", m.checkForwarding()) &&
		m.add("policy", m.checkFirewall()) &&
		m.add(WayBackStep, m.checkWayBack(client)) &&
		m.add(SocketStep, m.checkSocket())
}

// add returns false for a certain failure.
func (m *mapping) add(name string, step Step) bool {
	m.steps = append(m.steps, step.named(name))
	return !step.certain
}

// step returns one that has been added.
func (m *mapping) step(name string) *Step {
	return &m.steps[slices.IndexFunc(m.steps, func(s Step) bool { return s.Name == name })]
}

// failure returns the first failed step, but a certain one before any other.
func (m *mapping) failure() (first Step) {
	for _, step := range slices.Backward(m.steps) {
		if step.Status == Fail && (step.certain || !first.certain) {
			first = step
		}
	}
	return first
}

func (m *mapping) host() HostPort {
	return HostPort{m.HostIP, hostport.Port{Protocol: m.Protocol, Number: m.HostPort}}
}

// ownUplinks returns those by which other machines may reach the mapping.
func (m *mapping) ownUplinks() (uplinks []address) {
	for _, u := range m.uplinks[m.family] {
		if u.Addr() == m.HostIP {
			u.usual = true
			return []address{u}
		}
		if u.Name != m.out || u.usual {
			uplinks = append(uplinks, u)
		}
	}
	return uplinks
}

// sampleAddress is the mapping's address, or else one that other machines would use.
func (m *mapping) sampleAddress() netip.Addr {
	if !m.HostIP.IsUnspecified() {
		return m.HostIP
	}
	for _, a := range append(m.ownUplinks(), m.addresses...) {
		usable := a.Addr().IsGlobalUnicast() && a.hasCarrier() && !a.isService()
		if usable && overlap(a.Addr(), m.HostIP) && !slices.Contains(m.taken, a.Addr()) {
			return a.Addr()
		}
	}
	return netip.MustParseAddr("127.0.0.1")
}

// checkAddress looks for the address at which the port is mapped.
func (m *mapping) checkAddress() Step {
	held, found := m.holder(m.HostIP)
	if uplinks := m.ownUplinks(); m.HostIP.IsUnspecified() {
		if uplinks == nil {
			return note("the node has no %s address for other machines", m.family)
		}
		working := slices.IndexFunc(uplinks, address.hasCarrier)
		held, found = uplinks[max(0, working)], true
	}
	switch {
	case !found && isLocal(m.HostIP):
		return pass("%s, by a local route", m.HostIP)
	case !found:
		return fail(AddressMissing, "no interface of this node has %s, so %s does not reach %s; the node has %s",
			m.HostIP, m.host(), m.Owner, some(m.uplinks[m.family])).
			advise("connect to an address that it has; if this is the pod's hostIP, restore it or recreate the pod with another")
	case held.isService():
		return fail(NoMapping, "%s is a Service's address on %s, and host ports are not mapped there", m.HostIP, held.Name).
			advise("connect to one of the node's own addresses")
	case !held.isUp():
		return suspect(Unreachable, "%s, which has the node's address %s, is down", held.Name, held.Addr()).
			advise("bring it up").
			run("ip link set %s up", held.Name)
	case !held.hasCarrier():
		return suspect(Unreachable, "%s, which has the node's address %s, has no carrier", held.Name, held.Addr()).
			advise("check its cable, or the other end of the link")
	}
	return pass("%s on %s", held.Addr(), held.Name)
}

// some lists the first few items.
func some[T fmt.Stringer](items []T) string {
	var names []string
	for _, item := range items {
		names = append(names, item.String())
	}
	return cmp.Or(inventory.Some(slices.Compact(names)), "none")
}
