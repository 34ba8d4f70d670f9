package explain

import (
	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/explain/trace"
)

// counterSearch finds the legacy rule that did something to a traced packet. A
// candidate has the right target, counted a packet at the time, could match this
// one, and is reached by jumps of which the same is true. Other traffic moves
// counters too, so there may be several.
type counterSearch struct {
	counters trace.Counters
	packet   packet
	does     func(rule) bool

	candidates []rule
	visited    map[string]bool
}

// legacyCandidates searches a legacy table from the chain of the hook that an event was at.
func (c *Checker) legacyCandidates(conn *trace.Connection, at trace.Event, states netfilter.States, table string, does func(rule) bool) []rule {
	search := counterSearch{counters: conn.Counters, packet: c.packetAt(at, states), does: does, visited: map[string]bool{}}
	search.walk(Chain{hostport.Legacy, trace.FamilyOf(at.Dest.Addr()), table, builtInChain(at.Checkpoint.Hook)}, true)
	return search.candidates
}

// walk reports whether the packet cannot have got any further. With sure, the packet
// has entered the chain unless an earlier candidate took it.
func (s *counterSearch) walk(chain Chain, sure bool) (ended bool) {
	if s.visited[chain.Name] {
		return false
	}
	s.visited[chain.Name] = true
	for _, counted := range s.counters.Matched(chain.Family, chain.Table, chain.Name) {
		r := rule{chain, counted.Rule, counted.Number}
		matches := s.packet.surelyMatches(r.Match)
		switch {
		case !s.packet.mayMatch(r.Match):
		case s.does(r):
			if s.candidates = append(s.candidates, r); sure && matches {
				return true
			}
		case r.Target == netfilter.Return && matches:
			return false
		case r.Target == netfilter.Return:
			sure = false
		case s.walk(Chain{chain.Store, chain.Family, chain.Table, r.Target}, sure && matches):
			return true
		case r.More:
			sure = false // it may be a goto
		}
	}
	return false
}

func (c *Checker) packetAt(e trace.Event, states netfilter.States) packet {
	return packet{hostport.Protocol(e.Protocol), e.Source.Addr(), e.Dest, []string{c.name(e.In)}, c.name(e.Out), states}
}
