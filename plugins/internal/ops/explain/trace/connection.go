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
	// Last is the last of the checkpoints.
	Last Event
	// Routed is the one that ends its first hook, after destination NAT and before routing.
	// It is zero if the packet did not come that far.
	Routed Event
	// Dropped is true if an nf_tables rule or policy dropped it.
	Dropped bool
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

// Left reports whether the packet passed the last hook on its way out of the node.
func (p *Packet) Left() bool {
	return !p.Dropped && p.Last.Hook == Postrouting && p.Last.Stage == Last && p.Last.Out != LoopbackIndex
}

// Delivered reports whether the packet passed the last hook on its way to the node's own sockets.
func (p *Packet) Delivered() bool { return p.Last.Hook == Input && p.Last.Stage == Last }

// Connection is the first packet from a client, the first one back, and for TCP the client's next.
type Connection struct {
	Request, Reply, Confirmation Packet

	// before and after have iptables-legacy's counters.
	before, after Snapshot
	// sources are the client's address, and any that it was masqueraded to.
	sources []netip.AddrPort
	byID    map[uint64]*Packet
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
	c.byID[e.id] = p
	if p == nil || p.repeated {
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
		e.Checkpoint = p.Last.Checkpoint
		p.Dropped = p.Dropped || e.Action == Drop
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
		p.Checkpoints, p.Last = append(p.Checkpoints, e), e
		if e.Stage == Last && p.Routed.Stage == "" {
			p.Routed = e
		}
	}
}
