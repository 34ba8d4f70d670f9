package differential

import (
	"net/netip"
	"slices"

	"github.com/portmap-shim/portmap-shim/integration/testbed/sim"
	"github.com/portmap-shim/portmap-shim/integration/testbed/wire"
)

type stage int

const (
	running stage = iota
	// lost is gone, and nothing has told the node.
	lost
	removed
)

type attachment struct {
	sim.Attachment
	config network
	stage  stage
	// joined is the turn of its first ADD, and age is its container's.
	joined int
	age    sim.Age
}

// asksFor returns the container ports to which the attachment maps the packet.
func (a *attachment) asksFor(p sim.Packet) []int {
	if !a.config.admits(p) {
		return nil
	}
	return a.Maps(p.Probe)
}

// flow is one that a pod began, and that its peer keeps replying to.
type flow struct {
	begunBy *attachment
	reply   sim.Packet
	// contested is true once an ADD has come while another attachment maps its port.
	contested bool
}

// fromHostPort is false for a flow whose port only happens to have a host port's number.
func (f *flow) fromHostPort() bool {
	return slices.Contains(f.begunBy.asksFor(f.reply), int(f.reply.To.Port()))
}

// model is what the runtime knows. It holds nothing that was read from the product.
type model struct {
	// attachments are in the order of their first ADDs.
	attachments []*attachment
	flows       []*flow
	turn        int
}

func (m *model) those(wanted func(*attachment) bool) []*attachment {
	return slices.DeleteFunc(slices.Clone(m.attachments), func(a *attachment) bool { return !wanted(a) })
}

func last(attachments []*attachment) *attachment {
	if len(attachments) == 0 {
		return nil
	}
	return attachments[len(attachments)-1]
}

func (m *model) find(id attachmentID) *attachment {
	return last(m.those(func(a *attachment) bool { return idOf(a.Attachment) == id }))
}

func (m *model) linksOf(container string) []*attachment {
	return m.those(func(a *attachment) bool { return a.Container == container && a.stage == running })
}

// defaultLink returns nil if the container has no default route in the family.
func (m *model) defaultLink(container string, family netip.Addr) *attachment {
	return last(slices.DeleteFunc(m.linksOf(container), func(a *attachment) bool { return a.Link.Reach(family) != wire.DefaultRoute }))
}

// reached returns nil unless the packet arrived in a pod.
func (m *model) reached(o wire.Outcome) *attachment {
	return last(slices.DeleteFunc(m.linksOf(o.Server), func(a *attachment) bool { return !a.Has(o.At.Addr()) }))
}

// added follows an ADD, which must end the flows of dead pods on its ports.
func (m *model) added(a *attachment) {
	m.turn++
	siblings := slices.DeleteFunc(m.linksOf(a.Container), func(other *attachment) bool { return other == a })
	age := sim.At(m.turn)
	if a.joined == 0 {
		a.joined = m.turn
		if len(siblings) > 0 {
			age = siblings[0].age
		}
	}
	for _, link := range m.linksOf(a.Container) {
		link.age = age
	}
	for _, f := range m.flows {
		f.contested = f.contested || slices.ContainsFunc(m.attachments, func(other *attachment) bool {
			return other != f.begunBy && other.stage != removed && other.Maps(f.reply.Probe) != nil
		})
		if f.begunBy != nil && f.begunBy.stage != running && a.asksFor(f.reply) != nil && (f.fromHostPort() || !m.looksAlive(f, a)) {
			f.begunBy = nil
		}
	}
}

// looksAlive reports whether a dead pod's flow comes from an address that a running pod had
// before this ADD. Conntrack does not say when a flow began, so it may be that pod's request.
func (m *model) looksAlive(f *flow, adding *attachment) bool {
	return slices.ContainsFunc(m.attachments, func(heir *attachment) bool {
		return heir.stage == running && clash(heir.Attachment, f.begunBy.Attachment) && heir.Link.Reach(f.reply.To.Addr()) != wire.NoAddress &&
			(heir != adding || heir.joined != m.turn)
	})
}

// removed follows whatever must take an attachment's rules and flows away.
func (m *model) removed(a *attachment) {
	a.stage = removed
	for _, f := range m.flows {
		if f.begunBy == a && f.fromHostPort() {
			f.begunBy = nil
		}
	}
}

// flowOf returns nil unless the packet replies to a flow that may still be there.
func (m *model) flowOf(p sim.Packet) *flow {
	for _, f := range m.flows {
		if f.reply == p && f.begunBy != nil {
			return f
		}
	}
	return nil
}

func (a *attachment) claim() sim.Claim {
	return sim.Claim{Attachment: a.Attachment, Age: a.age, Joined: a.joined}
}

// holders returns the attachments that may get a packet to a host port: the
// winner among those that run, and any lost one whose rules may be ahead of it.
func (m *model) holders(p sim.Packet) []*attachment {
	asking := m.those(func(a *attachment) bool { return a.stage != removed && a.asksFor(p) != nil })
	return slices.DeleteFunc(slices.Clone(asking), func(a *attachment) bool {
		return slices.ContainsFunc(asking, func(other *attachment) bool {
			return other.stage == running && other.claim().Outranks(a.claim(), p.To.Addr())
		})
	})
}

// aheadOf returns the attachments whose rules may take one of a running one's ports. Its container's other networks do not count.
func (m *model) aheadOf(a *attachment) []*attachment {
	packets := packetsTo(sim.TheNode, nodeV4, nodeSecondV4, nodeV6, nodeSecondV6, localhost)
	return m.those(func(other *attachment) bool {
		takes := func(p sim.Packet) bool {
			return a.Maps(p.Probe) != nil && other.Maps(p.Probe) != nil && !a.claim().Outranks(other.claim(), p.To.Addr())
		}
		return other.stage != removed && other.Container != a.Container && slices.ContainsFunc(packets, takes)
	})
}
