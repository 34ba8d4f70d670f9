package explain

import (
	"net/netip"
	"strings"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
)

// Mapping is a row of the inventory, with what the checks need to know of its pod.
// One with no PodIP stands for any pod that is yet to come.
type Mapping struct {
	inventory.Row
	// Netns is the path of the pod's network namespace; empty if it is not known.
	Netns string

	alive bool
	// outranked is true if rules that should come after its own are ahead of them.
	outranked   bool
	masquerades hostport.Sources
	// conditional is true if the network's conditions choose among the clients.
	conditional bool
	// wildcard is true if the port is mapped at every address, and HostIP is the one in question.
	wildcard bool
	// taken are the addresses at which the port has other mappings.
	taken []netip.Addr
}

// Mappings returns the inventory's rows, but for those on standby, which get no traffic.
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
				details[key{a.Owner, f.Target.Addr()}] = Mapping{
					Netns: netnsOf(a), alive: a.Liveness.Life == pod.Alive, outranked: a.Outranked,
					masquerades: f.Masquerades, conditional: entry.Conditional,
				}
			}
		}
	}
	for _, row := range inv.Rows() {
		if m := details[key{row.Owner, row.PodIP}]; !row.Standby {
			m.Row = row
			mappings = append(mappings, m)
		}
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
