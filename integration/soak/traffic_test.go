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

// The ceilings, in percent of all probes. One reload with no repair leaves hundreds of probes in a row unjudged,
// so a shorter run than fewestProbes gets the allowance of that many.
const (
	mostSkipped  = 25
	mostOpen     = 15
	fewestProbes = 12000
)

// probeCounts says how much the model had to leave unjudged, of the probes to a live pod's ports.
type probeCounts struct {
	all int
	// skipped did not have to reach a pod, and open could reach one of several. Neither could stray.
	skipped, open int
}

func (c probeCounts) String() string {
	return fmt.Sprintf("of %d probes to live pods, %d were skipped and %d had several right answers",
		c.all, c.skipped, c.open)
}

func (s *soak) countProbe(probe wire.Probe, allowed *answers) {
	if s.first(func(a *attachment) bool { return a.isLive() && a.Maps(probe) != nil }) == nil {
		return
	}
	s.probes.all++
	if allowed.silence || slices.Contains(allowed.targets, probe.To) {
		s.probes.skipped++
	} else if len(allowed.targets) > 1 {
		s.probes.open++
	}
}

func (s *soak) verifyEnoughWasJudged() {
	all := max(s.probes.all, fewestProbes)
	if s.probes.skipped*100 > all*mostSkipped || s.probes.open*100 > all*mostOpen {
		s.Errorf("%s; the ceilings are %d%% and %d%%", s.probes, mostSkipped, mostOpen)
	}
}

// prepareTraffic has the node answer on each host port that no rule takes, so that a silence always means something.
func (s *soak) prepareTraffic() {
	s.host.Prober.Serve(s.host.Self, sim.TheNode, portRange(firstHostPort, hostPorts+longestRange)...)
	// Ended flows would slow every call that reads conntrack, and meet a later probe with their source port.
	for name, seconds := range map[string]string{"tcp_timeout_close": "0", "tcp_timeout_syn_sent": "2", "udp_timeout": "2"} {
		s.host.Self.Sysctl("net.netfilter.nf_conntrack_"+name, seconds)
	}
}

// packetsFor returns one from the LAN that the rule covers, and one to the node's loopback if it covers that.
func packetsFor(r rule) []sim.Packet {
	to := func(from, address string) sim.Packet {
		at := netip.AddrPortFrom(netip.MustParseAddr(address), uint16(r.port.Host))
		return sim.Packet{From: from, Probe: wire.Probe{Protocol: r.port.Protocol, To: at}}
	}
	switch {
	case r.to.Is6():
		return []sim.Packet{to(sim.TheLAN, testbed.NodeV6)}
	case r.port.HostIP != "":
		return []sim.Packet{to(sim.TheLAN, r.port.HostIP), to(sim.TheNode, r.port.HostIP)}
	}
	return []sim.Packet{to(sim.TheLAN, testbed.NodeV4), to(sim.TheNode, "127.0.0.1")}
}

// verifyTraffic sends to one port of each attachment, to every port that two rules contest, and to every stale rule.
func (s *soak) verifyTraffic() {
	var packets []sim.Packet
	rules := s.wantedRules()
	for _, r := range rules {
		if slices.ContainsFunc(rules, func(other rule) bool { return other != r && other.contests(r) }) {
			packets = append(packets, packetsFor(r)[0])
		}
	}
	for _, a := range s.those((*attachment).runs) {
		for _, r := range a.rulesFor([]testbed.Port{sim.OneOf(s.packetDice, a.Ports...)}) {
			if a.Ports != nil {
				packets = append(packets, packetsFor(r)...)
			}
		}
	}
	for r := range s.stale {
		packets = append(packets, packetsFor(r)[0])
		s.verifyHeirIsReachable(r)
	}
	s.expectAll(packets)
}

// verifyEveryPort follows a repair.
func (s *soak) verifyEveryPort() {
	var packets []sim.Packet
	for _, r := range s.wantedRules() {
		packets = append(packets, packetsFor(r)...)
	}
	s.expectAll(packets)
}

func (m *model) wantedRules() (rules []rule) {
	for _, a := range m.those((*attachment).runs) {
		rules = append(rules, a.rulesFor(a.versions...)...)
	}
	return rules
}

func (s *soak) expectAll(packets []sim.Packet) {
	slices.SortFunc(packets, func(a, b sim.Packet) int {
		return cmp.Or(cmp.Compare(a.From, b.From), a.To.Compare(b.To), cmp.Compare(a.Protocol, b.Protocol))
	})
	for _, p := range slices.Compact(packets) {
		s.expect(p)
	}
}

// expect sends a packet to a host port, and wants one of the answers that the model allows.
func (s *soak) expect(p sim.Packet) {
	allowed := s.answersTo(p.Probe)
	s.countProbe(p.Probe, allowed)
	isAllowed := func(o wire.Outcome) bool {
		if o.Server == "" {
			return allowed.silence
		}
		mayLoseReply := allowed.silence || o.Server != sim.TheNode && !s.hasWayBack(o.Server, p.Probe)
		return slices.Contains(allowed.targets, o.At) && (o.Answered || mayLoseReply)
	}
	isFinal := func(o wire.Outcome) bool {
		return isAllowed(o) || o.Server != "" && !slices.Contains(allowed.targets, o.At)
	}
	if outcome := s.host.SendUntil(p, patience, isFinal); !isAllowed(outcome) {
		s.Fatalf("%s %s; the model allows %v, and silence: %v", p, outcome, allowed.targets, allowed.silence)
	}
}

// verifyHeirIsReachable makes sure that a fence has not closed the port to the address's next owner.
func (s *soak) verifyHeirIsReachable(r rule) {
	if s.resident(r.to) == nil {
		return
	}
	s.tally["stale rules to an address in use"]++
	p := sim.Packet{From: sim.TheNode, Probe: wire.Probe{Protocol: r.port.Protocol, To: r.target()}}
	if outcome := s.host.SendUntil(p, patience, func(wire.Outcome) bool { return false }); !outcome.Answered {
		s.Fatalf("%s %s, beside %s", p, outcome, r)
	}
}

// steadyPackets belong to one UDP flow for each of the attachment's ports.
func steadyPackets(a *attachment) (packets []sim.Packet) {
	for _, r := range a.rulesFor(a.Ports) {
		if p := packetsFor(r)[0]; p.Protocol == "udp" {
			p.SourcePort = 5000
			packets = append(packets, p)
		}
	}
	return packets
}

// beginFlows comes before an ADD, and ties the flows to whoever has the ports now.
func (s *soak) beginFlows(a *attachment) {
	for _, p := range steadyPackets(a) {
		s.host.Send(p, 0)
	}
}

// verifyFlowsTurned follows that ADD, for the ports that it is sure to have won.
func (s *soak) verifyFlowsTurned(a *attachment) {
	for _, p := range steadyPackets(a) {
		if s.answersTo(p.Probe).areOnly(a) {
			s.expect(p)
		}
	}
}
