package explain

import (
	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/explain/trace"
)

// meeting is a rule that a packet of the connection met, and where.
type meeting struct {
	rule
	at    packet
	hook  trace.Hook
	reply bool
	// event is the rule's own, or for legacy the checkpoint behind the table.
	event trace.Event
}

// met returns the rules that a packet matched and that had an effect, in order. nf_tables reports
// its own. In a legacy table they are those that counted a packet at the time and could match
// this one. Other traffic moves counters too, so there may be too many.
func (o observation) met(p *trace.Packet, hadEffect func(meeting) bool) (found []meeting) {
	counted := func(c chain, _ packet) []rule { return c.with(o.Matched(c.legacyTable(), c.name)) }
	for i, passed := range p.Checkpoints {
		at := o.packetAt(p, passed)
		keep := func(r rule, e trace.Event) {
			if here := (meeting{r, at, passed.Hook, p == &o.Reply, e}); hadEffect(here) {
				found = append(found, here)
			}
		}
		for _, e := range p.Events {
			if e.Checkpoint == passed.Checkpoint && (e.Handle != 0 || e.Action == trace.Drop) {
				keep(o.ruleOf(e), e)
			}
		}
		if passed.Stage == trace.Before {
			builtIn := chain{hostport.Legacy, o.family, passed.Checkpoint.Table, builtInChain(passed.Hook)}
			for r := range walk(counted, builtIn, at) {
				keep(r, p.Checkpoints[min(i+1, len(p.Checkpoints)-1)])
			}
		}
	}
	return found
}

func (o observation) lastMet(p *trace.Packet, hadEffect func(meeting) bool) (last meeting, found bool) {
	for _, last = range o.met(p, hadEffect) {
		found = true
	}
	return last, found
}

func (o observation) packetAt(p *trace.Packet, e trace.Event) packet {
	source, isLater := e.Source.Addr(), p != &o.Request
	states := netfilter.StateNew
	if isLater {
		states = netfilter.StateEstablished
	} else if p.KnownFlow && o.Protocol != hostport.TCP {
		states |= netfilter.StateEstablished
	}
	beforeConntrack := e.Hook == trace.Ingress ||
		e.Hook == trace.Prerouting && e.Stage == trace.First ||
		e.Checkpoint.Table == "raw"
	if !beforeConntrack && (isLater || e.Dest != o.asked) {
		states |= netfilter.StateDNAT
	}
	return packet{
		o.family, o.Protocol, source, e.Dest, []string{o.name(e.In)}, o.name(e.Out),
		states, isLocal(source), isLocal(e.Dest.Addr()),
	}
}

// setsMark leaves out the nat table, whose marks are those that ask for masquerading.
func (r meeting) setsMark() bool {
	mayMark := r.store != hostport.Legacy || r.has(netfilter.Mark, netfilter.TProxy, "CONNMARK")
	return mayMark && r.event.Remarked && r.table != "nat"
}

// oneOf is for several legacy rules, any of which may be the cause.
func (o observation) oneOf(step Step, candidates []meeting) Step {
	for _, candidate := range candidates {
		step = o.quote(step, candidate.rule)
	}
	return step.adding(". Other traffic moved legacy's counters too, so the evidence is not conclusive: it was one of these rules").
		advise("see which of them matches the client, %s, or trace again when the node is quieter", o.client)
}
