package differential

import (
	"net/netip"
	"slices"

	"github.com/portmap-shim/portmap-shim/integration/testbed/sim"
	"github.com/portmap-shim/portmap-shim/integration/testbed/wire"
)

// faultKind says which promise was broken.
type faultKind string

const (
	callFailed     faultKind = "a call failed"
	planLeft       faultKind = "repair has left work"
	shadowUnseen   faultKind = "CHECK succeeded though a newer pod has the port"
	strayed        faultKind = "a packet reached a pod that did not ask for it"
	wrongHolder    faultKind = "the port's holder did not get the packet"
	worseThanStock faultKind = "what works under stock does not work"
	deadPort       faultKind = "a port is dead"
	wrongSource    faultKind = "the pod saw the wrong client address"
	bystanderHit   faultKind = "traffic that is for no host port was disturbed"
)

func at(address netip.Addr, port int) netip.AddrPort {
	return netip.AddrPortFrom(address, uint16(port))
}

// steadyPort is the source of the UDP flows that go on through all steps.
const steadyPort = 5000

func packetsTo(from string, addresses ...netip.Addr) (packets []sim.Packet) {
	for _, address := range addresses {
		for _, port := range hostPorts {
			to := at(address, port)
			packets = append(packets,
				sim.Packet{From: from, Probe: wire.Probe{Protocol: "tcp", To: to}},
				sim.Packet{From: from, Probe: wire.Probe{Protocol: "udp", To: to}},
				sim.Packet{From: from, Probe: wire.Probe{Protocol: "udp", To: to, SourcePort: steadyPort}})
		}
	}
	return packets
}

// sendPackets tries every host port from every place, and the same port numbers where nothing is mapped.
func (r *run) sendPackets() {
	for _, from := range r.ours.Places() {
		for _, p := range packetsTo(from, r.nodeAddressesFor(from)...) {
			r.compare(p, r.judge)
		}
		for address, server := range r.bystandersFor(from) {
			for _, p := range packetsTo(from, address) {
				if p.SourcePort == 0 || server == sim.TheNode {
					r.compare(p, func(_ sim.Packet, ours, _ wire.Outcome) faultKind { return judgeBystander(ours, server, p.To) })
				}
			}
		}
	}
	for _, f := range r.flows {
		r.compare(f.reply, r.judge)
	}
}

// nodeAddressesFor returns those of the node's addresses that a place has a route to.
func (r *run) nodeAddressesFor(from string) (addresses []netip.Addr) {
	switch from {
	case sim.TheLAN:
		return []netip.Addr{nodeV4, nodeSecondV4, nodeV6, nodeSecondV6}
	case sim.TheNode:
		return []netip.Addr{nodeV4, nodeV6, localhost}
	}
	for _, address := range []netip.Addr{nodeV4, nodeV6} {
		if r.defaultLink(from, address) != nil {
			addresses = append(addresses, address)
		} else if links := r.linksOf(from); links[0].Link.Reach(address) != wire.NoAddress {
			addresses = append(addresses, links[0].Link.Bridge.Gateway(address))
		}
	}
	return addresses
}

// bystandersFor returns who must answer at addresses that no mapping covers:
// a Service's, the pods' own and the LAN's.
func (r *run) bystandersFor(from string) map[netip.Addr]string {
	servers := map[netip.Addr]string{}
	for address, server := range map[netip.Addr]string{serviceV4: sim.TheNode, serviceV6: sim.TheNode, clientV4: sim.TheLAN, clientV6: sim.TheLAN} {
		if from == sim.TheNode || r.defaultLink(from, address) != nil {
			servers[address] = server
		}
	}
	for _, a := range r.those(func(a *attachment) bool { return from == sim.TheNode && a.stage == running }) {
		for _, p := range a.Link.Addresses() {
			servers[p.Addr()] = a.Container
		}
	}
	return servers
}

// compare sends a packet on both twins. A silence is tried again with a wait before it counts.
func (r *run) compare(p sim.Packet, judge func(p sim.Packet, ours, stock wire.Outcome) faultKind) {
	if r.fault != nil {
		return
	}
	stock := r.stock.Send(p, 0)
	ours := r.ours.SendUntil(p, r.wait, func(ours wire.Outcome) bool {
		kind := judge(p, ours, stock)
		return kind == "" || kind == strayed
	})
	kind := judge(p, ours, stock)
	if kind != "" {
		r.fail(kind, "Then %s %s.\nUnder stock it %s.", p, ours, stock)
	} else if a := r.reached(stock); a != nil && stock.Answered && a == r.reached(ours) && stock.At != p.To {
		r.matched++
	}
}

func judgeBystander(ours wire.Outcome, server string, to netip.AddrPort) faultKind {
	if !ours.Answered || ours.Server != server || ours.At != to {
		return bystanderHit
	}
	return ""
}

// judge returns the empty kind if a packet to one of the node's addresses went as it should.
func (r *run) judge(p sim.Packet, ours, stock wire.Outcome) faultKind {
	got, holders := r.reached(ours), r.holders(p)
	if f := r.flowOf(p); f != nil {
		switch {
		case f.begunBy.stage != running && !f.fromHostPort():
			return "" // neither a DEL nor an ADD has had a reason to end it
		case got == f.begunBy && ours.At.Port() == p.To.Port():
			return ""
		case f.begunBy.stage == lost:
			holders = append(holders, f.begunBy)
		case r.defaultLink(f.begunBy.Container, p.To.Addr()) != f.begunBy && ours.Server == "":
			return "" // the pod has another way to the peer now, and drops what comes by the old one
		case !f.contested && !f.fromHostPort():
			return bystanderHit
		}
	}
	switch {
	case got != nil && !slices.Contains(got.asksFor(p), int(ours.At.Port())):
		return strayed
	case slices.ContainsFunc(holders, func(a *attachment) bool { return a.stage == lost }):
		return "" // nothing has told the node that the port is free
	case len(holders) == 0:
		return judgeBystander(ours, sim.TheNode, p.To)
	case ours.Server != "" && !slices.Contains(holders, got):
		return wrongHolder
	case ours.Answered && p.From == sim.TheLAN && (ours.From != clientV4 && ours.From != clientV6) != got.config.masqAll():
		return wrongSource
	case ours.Answered:
		return ""
	}
	kind := deadPort
	for _, a := range holders {
		if stock.Answered && r.reached(stock) == a {
			kind = worseThanStock
		} else if !r.hasWayBack(a, p) {
			return ""
		}
	}
	return kind
}

// hasWayBack reports whether a reply from the attachment is sure to reach the
// client. Stock gives a port to the oldest, so it cannot show that for the others.
func (r *run) hasWayBack(a *attachment, p sim.Packet) bool {
	to := p.To.Addr()
	switch {
	case a.config.masqAll():
		return true
	case to.IsLoopback():
		return a.config.snat()
	case p.From == sim.TheLAN || p.From == sim.TheNode:
		return r.defaultLink(a.Container, to) == a
	}
	client := r.defaultLink(p.From, to)
	return client != nil && client.Link.Bridge == a.Link.Bridge && a.config.snat()
}
