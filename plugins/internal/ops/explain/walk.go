package explain

import (
	"iter"
	"net/netip"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/explain/trace"
)

// packet is what is known of one. A zero address, and no incoming link, stand for any.
type packet struct {
	family   xtables.Family
	protocol hostport.Protocol
	source   netip.Addr
	dest     netip.AddrPort
	// in are the links by which it may have come.
	in                 []string
	out                string
	states             netfilter.States
	fromLocal, toLocal bool
}

// answer says whether a packet meets a match. That of several matches is the least of theirs.
type answer uint8

const (
	no answer = iota
	maybe
	yes
)

func answerOf(met bool) answer {
	if met {
		return yes
	}
	return no
}

func (p packet) matches(r *rule) answer {
	known := (r.Only == 0 || r.Only == p.family) &&
		(r.States == 0 || r.States&p.states != 0) &&
		hasLocality(r.SourceType, p.fromLocal) && hasLocality(r.DestType, p.toLocal)
	met := min(answerOf(known), inPrefix(p.source, r.Source, r.Not.Source), onLink(p.in, r.In, r.Not.In))
	if r.More || r.MarkBits != 0 {
		met = min(met, maybe)
	}
	if !p.dest.IsValid() { // it is for a pod that is yet to come
		return min(met, max(maybe, answerOf(r.Match == netfilter.Match{} && r.Not == netfilter.Inverted{})))
	}
	port := p.dest.Port()
	toPort := (r.Protocol == 0 || r.Protocol == uint8(p.protocol)) &&
		(r.LastPort == 0 || r.FirstPort <= port && port <= r.LastPort) &&
		(r.Multiport[0] == 0 || slices.Contains(r.Multiport[:], port))
	return min(met, answerOf(toPort), inPrefix(p.dest.Addr(), r.Dest, r.Not.Dest), onLink([]string{p.out}, r.Out, r.Not.Out))
}

func hasLocality(want netfilter.Locality, local bool) bool {
	return want == 0 || (want == netfilter.Local) == local
}

func inPrefix(address netip.Addr, within, outside netip.Prefix) answer {
	if !address.IsValid() && (within.IsValid() || outside.IsValid()) {
		return maybe
	}
	return answerOf((!within.IsValid() || within.Contains(address)) && !outside.Contains(address))
}

func onLink(links []string, pattern, except string) answer {
	matching := 0
	for _, link := range links {
		if (pattern == "" || namesLink(pattern, link)) && (except == "" || !namesLink(except, link)) {
			matching++
		}
	}
	switch {
	case pattern+except == "", matching > 0 && matching == len(links):
		return yes
	case matching == 0 && links != nil:
		return no
	}
	return maybe
}

func namesLink(pattern, link string) bool {
	prefix, isPrefix := strings.CutSuffix(pattern, "+")
	return pattern == link || isPrefix && strings.HasPrefix(link, prefix)
}

// reach is what the jumps that lead to a rule, and its own matches, say of a packet.
type reach struct {
	// sure is true if the packet meets the rule, unless an earlier one has ended its way.
	sure bool
	// byPort is true if one of them names the port.
	byPort bool
	// few is true if one of them is only for certain clients, or for packets with a mark that nothing has set.
	few bool
}

// ruleSource returns those rules of a chain that the packet may meet, and may add others.
type ruleSource func(chain, packet) []rule

// all is a ruleSource.
func (s *ruleset) all(c chain, _ packet) []rule { return s.rules(c) }

// walker follows one packet through the chains of one table.
type walker struct {
	packet
	rules   ruleSource
	yield   func(rule, reach) bool
	visited map[visit]bool
	// marked is true once a rule may have marked the packet, as Calico does before it accepts.
	marked bool
}

type visit struct {
	chain string
	reach
	marked bool
}

// serviceMark is the one that kube-proxy sets and accepts, for Services alone.
const serviceMark = 0x4000

// walk yields the rules that a packet may meet from a base chain on, in order, and
// ends with the first that is sure to decide its fate. That may be a policy that drops.
func walk(source ruleSource, base chain, p packet) iter.Seq2[rule, reach] {
	return func(yield func(rule, reach) bool) {
		w := walker{packet: p, rules: source, yield: yield, visited: map[visit]bool{}}
		if w.enter(base, reach{sure: true}) {
			return
		}
		if rules := source(base, p); len(rules) > 0 && rules[len(rules)-1].Number == 0 {
			yield(rules[len(rules)-1], reach{sure: true})
		}
	}
}

// enter reports whether the walk has ended.
func (w *walker) enter(c chain, way reach) bool {
	this := visit{c.name, way, w.marked}
	if w.visited[this] {
		return false
	}
	w.visited[this] = true
	for _, r := range w.rules(c, w.packet) {
		met, unmarked := w.matches(&r), r.MarkBits != 0 && !w.marked
		forServices := unmarked && r.MarkBits == serviceMark && !w.source.IsValid()
		if met == no || r.Number == 0 || r.Target == "" || forServices {
			continue
		}
		here := reach{
			way.sure && met == yes,
			way.byPort || r.HasPorts(),
			way.few || r.fewClients || unmarked,
		}
		w.marked = w.marked || r.Target == netfilter.Mark
		if !w.yield(r, here) || r.decides() && here.sure || !r.decides() && w.enter(c.named(r.Target), here) {
			return true
		}
		if r.Target == netfilter.Return || r.Goto {
			if met == yes {
				return false
			}
			way.sure = false
		}
	}
	return false
}

// has reports whether the rule's target is one of these.
func (r rule) has(targets ...string) bool { return slices.Contains(targets, r.Target) }

// decides reports whether the rule ends a packet's way through its table.
func (r rule) decides() bool {
	return r.translates() || r.drops() || r.has(netfilter.Accept, netfilter.Queue, netfilter.Masquerade, netfilter.SNAT)
}

func (r rule) translates() bool { return r.has(netfilter.DNAT, netfilter.Redirect, "NETMAP") }

func (r rule) drops() bool { return r.has(netfilter.Drop, netfilter.Reject) }

// walkHook returns the rules that a packet may meet in all the chains of a hook.
func (s *ruleset) walkHook(hook trace.Hook, p packet) (met []rule) {
	for _, base := range s.hooked(p.family, hook) {
		for r := range walk(s.all, base.chain, p) {
			met = append(met, r)
		}
	}
	return met
}

// requestTo is the first packet from another machine, to an address of the namespace that gets it.
func (m *mapping) requestTo(dest netip.AddrPort, in ...string) packet {
	return packet{family: m.family, protocol: m.Protocol, dest: dest, in: in, states: netfilter.StateNew, toLocal: true}
}

// ownRequestTo is the node's own first packet to one of its addresses.
func (m *mapping) ownRequestTo(dest netip.AddrPort) packet {
	p := m.requestTo(dest, "")
	p.source, p.fromLocal, p.out = dest.Addr(), true, "lo"
	return p
}

// translated is a request on its way to the pod.
func (m *mapping) translated(p packet) packet {
	p.dest, p.toLocal, p.out = m.target, false, m.out
	p.states |= netfilter.StateDNAT
	return p
}
