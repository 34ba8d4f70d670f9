package explain

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/inventory"
)

// Mapping is a row of the inventory, with what the checks need to know of its pod.
// One with no PodIP stands for any pod that is yet to come.
type Mapping struct {
	inventory.Row
	// Netns is the path of the pod's network namespace; empty if it is not known.
	Netns string

	masquerades hostport.Sources
	// conditional is true if the network's conditions choose among the clients.
	conditional bool
	// wildcard is true if the port is mapped at every address, and HostIP is the one in question.
	wildcard bool
}

// Mappings returns the inventory's rows.
func Mappings(inv *inventory.Inventory) (mappings []Mapping) {
	type key struct {
		owner inventory.Owner
		ip    netip.Addr
	}
	details := map[key]Mapping{}
	for _, a := range inv.Attachments {
		for _, entry := range a.Entries {
			if len(entry.Forwards) > 0 {
				f := entry.Forwards[0]
				details[key{a.Owner, f.Target.Addr()}] = Mapping{Netns: netnsOf(a), masquerades: f.Masquerades, conditional: entry.Conditional}
			}
		}
	}
	for _, row := range inv.Rows() {
		m := details[key{row.Owner, row.PodIP}]
		m.Row = row
		mappings = append(mappings, m)
	}
	return mappings
}

func netnsOf(a *inventory.AttachmentState) string {
	if a.Record == nil {
		return ""
	}
	return a.Record.Netns.Netns
}

// narrow returns the part of a mapping that a port asks for, if there is one.
func (m Mapping) narrow(port HostPort) (Mapping, bool) {
	if !port.In(m.Row) {
		return Mapping{}, false
	}
	m.ContainerPort, m.HostPort, m.Count = m.ContainerPort+(port.Number-m.HostPort), port.Number, 1
	if m.HostIP.IsUnspecified() && port.Address.IsValid() && !port.Address.IsUnspecified() {
		m.HostIP, m.wildcard = port.Address, true
	}
	return m, true
}

// In reports whether a row maps the port.
func (p HostPort) In(row inventory.Row) bool {
	return (p.Protocol == 0 || p.Protocol == row.Protocol) && overlap(p.Address, row.HostIP) &&
		row.HostPort <= p.Number && int(p.Number) < int(row.HostPort)+row.Count
}

func (m Mapping) family() xtables.Family { return xtables.FamilyOf(m.HostIP) }

func (m Mapping) target() netip.AddrPort { return netip.AddrPortFrom(m.PodIP, m.ContainerPort) }

// host leaves out an address only if it stands for all of IPv4.
func (m Mapping) host() HostPort {
	port := HostPort{m.HostIP, hostport.Port{Protocol: m.Protocol, Number: m.HostPort}}
	if m.HostIP == netip.IPv4Unspecified() {
		port.Address = netip.Addr{}
	}
	return port
}

func (m Mapping) masqueradesLocalhost() bool {
	return m.PodIP.Is4() && m.masquerades&hostport.FromLocalhost != 0
}

func (m Mapping) traceCommand() string {
	return "portmap-shim explain " + shellWord(m.host().String()) + " --wait 60s"
}

func some(items []string) string { return strings.ReplaceAll(inventory.Some(items), "; ", ", ") }

// claim is the mappings that want the port at one address, the one that gets it first.
type claim []Mapping

// claims sorts the mappings of a port by address: IPv4 first, and "every address" before single ones.
func claims(mappings []Mapping) (all []claim) {
	rank := func(m Mapping) int {
		return slices.Index([]inventory.State{inventory.Live, inventory.Unknown, inventory.Dead, inventory.Shadowed, inventory.Missing}, m.State)
	}
	slices.SortStableFunc(mappings, func(a, b Mapping) int {
		// A pod's mapping for one address goes before its own for all.
		return cmp.Or(a.HostIP.Compare(b.HostIP), cmp.Compare(rank(a), rank(b)), compareBool(a.wildcard, b.wildcard))
	})
	for i, m := range mappings {
		if i == 0 || m.HostIP != mappings[i-1].HostIP {
			all = append(all, nil)
		}
		all[len(all)-1] = append(all[len(all)-1], m)
	}
	return all
}

func compareBool(a, b bool) int {
	switch {
	case a == b:
		return 0
	case b:
		return -1
	}
	return 1
}

// checkRules says whether the kernel has the port's rules, and whose come first.
// The others are all mappings of the port.
func (e *explainer) checkRules(c claim, others []Mapping) Step {
	const name = "rules"
	m := c[0]
	for _, other := range c {
		if other.State == inventory.Missing {
			return fail(name, "missing for "+other.Owner.String(), verdictf(RulesMissing, "%s wants %s for %s, but %s", other.Owner, other.host(), other.target(), other.Reason).
				advise("a firewall reload does this; restore the rules, and run portmap-shim-agent to have that done at once", repairCommand))
		}
	}
	for _, behind := range c {
		for _, front := range others {
			// A pod that has only one of the addresses leaves the rest to this one.
			takesAll := front.HostIP == behind.HostIP || front.HostIP.IsUnspecified() && overlap(front.HostIP, behind.HostIP)
			inFront := front.State != inventory.Shadowed && front.State != inventory.Missing || front.Store != behind.Store
			if behind.State == inventory.Shadowed && front.Container != behind.Container && takesAll && inFront && e.pod(behind).Has(behind.PodIP) {
				return e.shadowed(behind, front)
			}
		}
	}
	if m.State == inventory.Dead {
		return fail(name, "left by a pod that is gone", verdictf(Unreachable, "%s leads to %s of %s, but %s", m.host(), m.target(), m.Owner, m.Reason).
			advise("remove its rules; if a new pod should have the port, see why it has not started", repairCommand))
	}
	return pass(name, fmt.Sprintf("in %s, with no other pod in front", m.Store))
}

func (e *explainer) shadowed(behind, front Mapping) Step {
	verdict := verdictf(Shadowed, "%s at %s wants %s, but the rules of %s come first, and lead to %s", behind.Owner, behind.target(), behind.host(), front.Owner, front.target())
	if front.Store != behind.Store {
		verdict = verdictf(Shadowed, "%s at %s has %s in %s, and %s at %s has it in %s. Only one gets the traffic, and the kernel does not tell which store comes first",
			behind.Owner, behind.target(), behind.host(), behind.Store, front.Owner, front.target(), front.Store)
	}
	switch {
	case front.State == inventory.Dead:
		verdict.advise("that pod is gone; remove its rules", repairCommand)
	case front.State != inventory.Live && !e.pod(front).Has(front.PodIP):
		verdict.advise("that pod seems to be gone; if it is, remove its rules", repairCommand+" --remove "+shellWord(front.ShortContainer()))
	default:
		verdict.advise("give one of the two pods another host port")
	}
	return fail("rules", front.Owner.String()+" is in front", verdict)
}
