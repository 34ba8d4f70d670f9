package differential

import (
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/portmap-shim/portmap-shim/integration/testbed/wire"
)

// faultKind says which promise was broken.
type faultKind string

const (
	callFailed     faultKind = "a call failed"
	strayed        faultKind = "a packet reached a pod that did not ask for it"
	wrongHolder    faultKind = "the port's holder did not get the packet"
	worseThanStock faultKind = "what works under stock does not work"
	deadPort       faultKind = "a port is dead"
	wrongSource    faultKind = "the pod saw the wrong client address"
	bystanderHit   faultKind = "traffic that is for no host port was disturbed"
)

// packet is a probe and the place that sends it.
type packet struct {
	from string
	wire.Probe
}

func at(address netip.Addr, port int) netip.AddrPort {
	return netip.AddrPortFrom(address, uint16(port))
}

// steadyPort is the source of the UDP flows that go on through all steps.
const steadyPort = 5000

func packetsTo(from string, addresses ...netip.Addr) (packets []packet) {
	for _, address := range addresses {
		for _, port := range hostPorts {
			to := at(address, port)
			packets = append(packets,
				packet{from, wire.Probe{Protocol: "tcp", To: to}},
				packet{from, wire.Probe{Protocol: "udp", To: to}},
				packet{from, wire.Probe{Protocol: "udp", To: to, SourcePort: steadyPort}})
		}
	}
	return packets
}

// sendPackets tries every host port from every place, and the same port numbers where nothing is mapped.
func (r *run) sendPackets() {
	for _, from := range slices.Sorted(maps.Keys(r.ours.places)) {
		for _, p := range packetsTo(from, r.nodeAddressesFor(from)...) {
			r.compare(p, r.judge)
		}
		for address, server := range r.bystandersFor(from) {
			for _, p := range packetsTo(from, address) {
				if p.SourcePort == 0 || server == theNode {
					r.compare(p, func(_ packet, ours, _ wire.Outcome) faultKind { return judgeBystander(ours, server, p.To) })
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
	case theLAN:
		return []netip.Addr{nodeV4, nodeSecondV4, nodeV6, nodeSecondV6}
	case theNode:
		return []netip.Addr{nodeV4, nodeV6, localhost}
	}
	for _, address := range []netip.Addr{nodeV4, nodeV6} {
		if r.defaultLink(from, address) != nil {
			addresses = append(addresses, address)
		} else if links := r.linksOf(from); links[0].link.Reach(address) != wire.NoAddress {
			addresses = append(addresses, links[0].link.Bridge.Gateway(address))
		}
	}
	return addresses
}

// bystandersFor returns who must answer at addresses that no mapping covers:
// a Service's, the pods' own and the LAN's.
func (r *run) bystandersFor(from string) map[netip.Addr]string {
	servers := map[netip.Addr]string{}
	for address, server := range map[netip.Addr]string{serviceV4: theNode, serviceV6: theNode, clientV4: theLAN, clientV6: theLAN} {
		if from == theNode || r.defaultLink(from, address) != nil {
			servers[address] = server
		}
	}
	for _, a := range r.those(func(a *attachment) bool { return from == theNode && a.stage == running }) {
		for _, p := range a.link.Addresses() {
			servers[p.Addr()] = a.name
		}
	}
	return servers
}

// compare sends a packet on both twins. A silence is tried again with a wait before it counts.
func (r *run) compare(p packet, judge func(p packet, ours, stock wire.Outcome) faultKind) {
	if r.fault != nil {
		return
	}
	send := func(t *twin, wait time.Duration) (outcome wire.Outcome) {
		t.places[p.from].Do(func() { outcome = r.prober.Send(p.Probe, wait) })
		return outcome
	}
	ours, stock := send(r.ours, 0), send(r.stock, 0)
	kind := judge(p, ours, stock)
	// The kernel may hold back a link's first packets while it sets the link up.
	for deadline := time.Now().Add(r.wait); kind != "" && kind != strayed && !ours.Answered && time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		ours = send(r.ours, r.wait/5)
		kind = judge(p, ours, stock)
	}
	if kind != "" {
		r.fail(kind, "Then a packet from %s to %s %s.\nUnder stock it %s.", p.from, p.Probe, ours, stock)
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
func (r *run) judge(p packet, ours, stock wire.Outcome) faultKind {
	got, holders := r.reached(ours), r.holders(p)
	if f := r.flowOf(p); f != nil {
		switch {
		case f.begunBy.stage != running && !f.fromHostPort():
			return "" // neither a DEL nor an ADD has had a reason to end it
		case got == f.begunBy && ours.At.Port() == p.To.Port():
			return ""
		case f.begunBy.stage == lost:
			holders = append(holders, f.begunBy)
		case r.defaultLink(f.begunBy.name, p.To.Addr()) != f.begunBy && ours.Server == "":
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
		return judgeBystander(ours, theNode, p.To)
	case ours.Server != "" && !slices.Contains(holders, got):
		return wrongHolder
	case ours.Answered && p.from == theLAN && (ours.From != clientV4 && ours.From != clientV6) != got.config.masqAll():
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
func (r *run) hasWayBack(a *attachment, p packet) bool {
	to := p.To.Addr()
	switch {
	case a.config.masqAll():
		return true
	case to.IsLoopback():
		return a.config.snat()
	case p.from == theLAN || p.from == theNode:
		return r.defaultLink(a.name, to) == a
	}
	client := r.defaultLink(p.from, to)
	return client != nil && client.network == a.network && a.config.snat()
}
