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
}

// effect tells the rules that did something. It is given the rule's own event, or for legacy the checkpoint behind the table.
type effect func(rule, trace.Event) bool

// met returns the rules that a packet matched and that had an effect, in order. nf_tables reports
// its own. In a legacy table they are those that counted a packet at the time and could match
// this one. Other traffic moves counters too, so there may be too many.
func (o observation) met(p *trace.Packet, did effect) (found []meeting) {
	counted := func(c chain, _ packet) []rule { return c.with(o.Counters.Matched(c.legacyTable(), c.name)) }
	for i, passed := range p.Checkpoints {
		at := o.packetAt(p, passed)
		keep := func(r rule, e trace.Event) {
			if did(r, e) {
				found = append(found, meeting{r, at, passed.Hook, p == &o.Reply})
			}
		}
		for _, e := range p.Events {
			if e.Checkpoint == passed.Checkpoint && (e.Handle != 0 || e.Action == trace.Drop) {
				keep(o.ruleOf(e), e)
			}
		}
		if passed.Stage == trace.Before {
			for r := range walk(counted, chain{hostport.Legacy, at.family, passed.Checkpoint.Table, builtInChain(passed.Hook)}, at) {
				keep(r, p.Checkpoints[min(i+1, len(p.Checkpoints)-1)])
			}
		}
	}
	return found
}

func (o observation) lastMet(p *trace.Packet, did effect) (last meeting, found bool) {
	for _, last = range o.met(p, did) {
		found = true
	}
	return last, found
}

func (o observation) packetAt(p *trace.Packet, e trace.Event) packet {
	source, here := e.Source.Addr(), e.Checkpoint
	isRequest := p == &o.Request
	at := packet{o.family, o.Protocol, source, e.Dest, []string{o.name(e.In)}, o.name(e.Out), 0, isLocal(source),
		isLocal(e.Dest.Addr())}
	if isRequest {
		at.states = netfilter.StateNew
	}
	if !isRequest || p.KnownFlow && o.Protocol != hostport.TCP {
		at.states |= netfilter.StateEstablished
	}
	beforeConntrack := here.Hook == trace.Ingress || here.Hook == trace.Prerouting && here.Stage == trace.First || here.Table == "raw"
	if !beforeConntrack && (!isRequest || e.Dest != o.asked) {
		at.states |= netfilter.StateDNAT
	}
	return at
}

func setsMark(r rule, at trace.Event) bool {
	return at.Remarked && (r.store != hostport.Legacy || r.has(netfilter.Mark, netfilter.TProxy, "CONNMARK"))
}

// oneOf is for several legacy rules, any of which may be the cause.
func (o observation) oneOf(step Step, candidates []meeting) Step {
	for _, candidate := range candidates {
		step = o.quote(step, candidate.rule)
	}
	return step.adding(". Other traffic moved legacy's counters too, so the evidence is not conclusive: it was one of these rules").
		advise("see which of them matches the client, %s, or trace again when the node is quieter", o.client)
}
