package trace

import (
	"net/netip"
	"slices"
	"strings"
)

// LoopbackIndex is the index of lo in every network namespace.
const LoopbackIndex = 1

// Packet is one packet's way through the node.
type Packet struct {
	// Checkpoints are those that it passed, and Events what other chains did with it, in order.
	Checkpoints, Events []Event
	// KnownFlow is true if conntrack had an entry for it, which then takes the place of the NAT rules.
	KnownFlow bool

	// repeated is true once the sender's next packet has come, which is not recorded.
	repeated bool
	// header and mark are as the kernel last reported them.
	header Header
	mark   uint32
}

// Seen reports whether the packet reached the node.
func (p *Packet) Seen() bool { return len(p.Checkpoints) > 0 }

// First is the first checkpoint of a packet that was seen.
func (p *Packet) First() Event { return p.Checkpoints[0] }

// Last is the last checkpoint of a packet that was seen.
func (p *Packet) Last() Event { return p.Checkpoints[len(p.Checkpoints)-1] }

// Routed returns the packet as it was at the end of its first hook, which is after destination
// NAT and before routing. If it did not come that far, it returns the first checkpoint and false.
func (p *Packet) Routed() (Event, bool) {
	i := slices.IndexFunc(p.Checkpoints, func(e Event) bool { return e.Stage == Last })
	return p.Checkpoints[max(i, 0)], i >= 0
}

// Dropped reports whether an nf_tables rule or policy dropped the packet.
func (p *Packet) Dropped() bool {
	return slices.ContainsFunc(p.Events, func(e Event) bool { return e.Action == Drop })
}

// Left reports whether the packet passed the last hook on its way out of the node.
func (p *Packet) Left() bool {
	return p.Seen() && !p.Dropped() && p.Last().Checkpoint == Checkpoint{Hook: Postrouting, Stage: Last} && p.Last().Out != LoopbackIndex
}

// Delivered reports whether the packet passed the last hook on its way to the node's own sockets.
func (p *Packet) Delivered() bool {
	return p.Seen() && p.Last().Checkpoint == Checkpoint{Hook: Input, Stage: Last}
}

// Connection is the first packet from a client, the first one back, and for TCP the client's next.
type Connection struct {
	Request, Reply, Confirmation Packet
	// Counters tell which of iptables-legacy's rules matched something at the time.
	Counters Counters

	// sources are the client's address, and any that it was masqueraded to.
	sources []netip.AddrPort
	byID    map[uint32]*Packet
}

// packetOf goes by the addresses, since the kernel's ID changes at a bridge and is
// used again. The ID only carries a packet across source NAT, and through a chain.
func (c *Connection) packetOf(e Event) *Packet {
	switch fromClient := slices.Contains(c.sources, e.Source); {
	case fromClient && e.followUp:
		return &c.Confirmation
	case fromClient:
		return &c.Request
	case slices.Contains(c.sources, e.Dest):
		return &c.Reply
	case e.ours && e.Handle != 0 && e.Source.IsValid():
		return nil // the start of another client's trace
	}
	return c.byID[e.id]
}

// record reports whether the event was news of this connection.
func (c *Connection) record(e Event) bool {
	p := c.packetOf(e)
	if c.byID[e.id] = p; p == nil || p.repeated {
		return false
	}
	if !e.Source.IsValid() {
		e.Header = p.header
	}
	p.header = e.Header
	if p == &c.Request && !slices.Contains(c.sources, e.Source) {
		c.sources = append(c.sources, e.Source)
	}
	if e.endOfChain {
		return true
	}
	e.Remarked, p.mark = e.Mark != p.mark, e.Mark
	switch {
	case e.ours:
		p.pass(e)
	case p.Seen() && !strings.HasPrefix(e.Table, tablePrefix):
		e.Checkpoint = p.Last().Checkpoint
		p.Events = append(p.Events, e)
	}
	return !p.repeated
}

// pass records an event in one of the trace's own chains.
func (p *Packet) pass(e Event) {
	switch {
	case slices.ContainsFunc(p.Checkpoints, func(passed Event) bool { return passed.Chain == e.Chain }):
		p.repeated = true
	case e.Handle != 0:
		p.KnownFlow = p.KnownFlow || e.Chain == knownFlowChain
	case e.Stage != "": // the chain is a checkpoint
		p.Checkpoints = append(p.Checkpoints, e)
	}
}
