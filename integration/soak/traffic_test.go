package soak

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/integration/testbed/sim"
	"github.com/portmap-shim/portmap-shim/integration/testbed/wire"
)

// patience is how long a silence lasts before it counts as a fault.
const patience = 10 * time.Second

// probeOf returns a probe to a port, at its hostIP if it has one.
func probeOf(port testbed.Port, address string) wire.Probe {
	return wire.Probe{Protocol: port.Protocol, To: netip.AddrPortFrom(netip.MustParseAddr(cmp.Or(port.HostIP, address)), uint16(port.Host))}
}

// verifyTraffic sends to one of the attachment's ports from the LAN, in each family, and from the node.
func (s *soak) verifyTraffic(a *attachment) {
	if len(a.ports) == 0 || a.flushed {
		return
	}
	port := sim.OneOf(s.dice, a.ports...)
	s.expectAnswer(sim.TheLAN, probeOf(port, testbed.NodeV4))
	s.expectAnswer(sim.TheNode, probeOf(port, "127.0.0.1"))
	if a.link.IPv6 != wire.NoAddress {
		s.expectAnswer(sim.TheLAN, probeOf(port, testbed.NodeV6))
	}
}

// firstRules returns the first rule that matches in each store. The kernel sets the order between those.
func (s *soak) firstRules(probe wire.Probe) (rules []testbed.ListedForward) {
	asked := testbed.Port{Host: int(probe.To.Port()), Protocol: probe.Protocol, HostIP: probe.To.Addr().String()}
	for _, f := range s.kernel.Forwards {
		if f.Of.Address.Is4() == probe.To.Addr().Is4() && contest(f.Port, asked) &&
			!slices.ContainsFunc(rules, func(first testbed.ListedForward) bool { return first.Of.Store == f.Of.Store }) {
			rules = append(rules, f)
		}
	}
	return rules
}

// isCurrent reports whether a rule is one that a live attachment has asked for.
func (s *soak) isCurrent(f testbed.ListedForward) bool {
	a := s.owner(f.Of)
	return a.isLive() && !a.flushed && slices.Contains(a.wanted()[f.Of.Address], f.Port)
}

// expectAnswer wants the pod of a first rule. A rule whose teardown is pending
// must give way to a newer pod's in another store. Other leftovers may take the
// packet until something has had to remove them.
func (s *soak) expectAnswer(from string, probe wire.Probe) {
	var want []netip.AddrPort
	rules := s.firstRules(probe)
	for _, f := range rules {
		switch owner := s.owner(f.Of); {
		case owner.byStock && s.isFenced(f.Of.Address):
			return // stock lifts no fence, and its pod may have the very ports of the address's last owner
		case s.isCurrent(f) && (probe.Protocol == "udp" || s.hasWayBack(owner, probe)):
			want = append(want, netip.AddrPortFrom(f.Of.Address, uint16(f.Container)))
		case owner.stage != deleted || !owner.provablyGone():
			return
		case !slices.ContainsFunc(rules, func(newer testbed.ListedForward) bool {
			a := s.owner(newer.Of)
			return s.isCurrent(newer) && !a.byStock && a.turn > owner.endedAt
		}):
			return
		default:
			s.tally["packets past a pending teardown"]++
		}
	}
	arrived := func(o wire.Outcome) bool {
		return slices.Contains(want, o.At) && (o.Answered || !s.hasWayBack(s.resident(o.At.Addr()), probe))
	}
	packet := sim.Packet{From: from, Probe: probe}
	if outcome := s.host.SendUntil(packet, patience, arrived); !arrived(outcome) {
		s.Fatalf("%s %s; want an answer from one of %v", packet, outcome, want)
	}
}

func (s *soak) isFenced(address netip.Addr) bool {
	family := map[bool]string{true: "ip", false: "ip6"}[address.Is4()]
	return s.TrySh(fmt.Sprintf("nft get element %s portmap_shim_fence pods { %s }", family, address)).Exit == 0
}

func (s *soak) hasWayBack(a *attachment, probe wire.Probe) bool {
	return probe.To.Addr().IsLoopback() || slices.ContainsFunc(s.ofContainer(a.id), func(other *attachment) bool {
		return other.plugged && other.link.Reach(probe.To.Addr()) == wire.DefaultRoute
	})
}

// verifyNobodyInherits sends to each leftover rule whose address has a new
// owner. That pod must not get the packet, and must still be reachable itself.
func (s *soak) verifyNobodyInherits() {
	for _, f := range s.kernel.Forwards {
		owner, heir := s.owner(f.Of), s.resident(f.Of.Address)
		switch {
		case heir == nil || heir == owner || !heir.isLive() || heir.byStock:
			continue
		// A pod with no record, which includes one with no ports, is known only from libcni's cache, and the soak has none.
		case owner.revenant && !heir.repaired, owner.unannounced && (!heir.unhindered || !owner.recorded):
			continue
		}
		s.tally["packets to a leftover rule"]++
		probe := probeOf(f.Port, map[bool]string{true: testbed.NodeV4, false: testbed.NodeV6}[f.Of.Address.Is4()])
		asked := slices.ContainsFunc(heir.ports, func(p testbed.Port) bool {
			return p.Container == f.Container && contest(p, testbed.Port{Host: f.Host, Protocol: f.Protocol, HostIP: probe.To.Addr().String()})
		})
		// An earlier ADD of its own may have asked.
		asked = asked || slices.ContainsFunc(s.kernel.Forwards, func(own testbed.ListedForward) bool {
			return s.owner(own.Of) == heir && own.Container == f.Container && contest(own.Port, f.Port)
		})
		target := netip.AddrPortFrom(f.Of.Address, uint16(f.Container))
		if outcome := s.host.Send(sim.Packet{From: sim.TheLAN, Probe: probe}, 0); outcome.At == target && !asked {
			s.Fatalf("a packet to %s %s, by a rule that %s left in %s", probe, outcome, owner, f.Of.Store)
		}
		if probe.To = target; !s.host.Send(sim.Packet{From: sim.TheNode, Probe: probe}, patience).Answered {
			s.Fatalf("%s does not answer at its own address, %s", heir, probe)
		}
	}
}
