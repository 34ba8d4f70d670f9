package soak

import (
	"encoding/json"
	"maps"
	"net/netip"
	"os"
	"slices"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/integration/testbed/sim"
)

// The listing says only which rules there are. Their order, and which store goes first, is for packets to show.

// listedRules counts each rule in the stores, or in all of them.
func (s *soak) listedRules(stores ...testbed.Store) map[rule]int {
	counts := map[rule]int{}
	for _, f := range s.kernel.Forwards {
		if stores == nil || slices.Contains(stores, f.Of.Store) {
			counts[rule{sim.ContainerOf(f.Of.Container), f.Of.Address, f.Port}]++
		}
	}
	return counts
}

// verifyRules wants every live attachment's rules, and no other without an excuse. A
// stale rule that is seen to be gone loses its excuse, so it may not come back.
func (s *soak) verifyRules() {
	s.kernel = s.lister.List()
	if len(s.kernel.Doubled) > 0 {
		s.Fatalf("shared jumps are doubled: %q", s.kernel.Doubled)
	}
	listed := s.listedRules()
	s.mustBeGone(func(r rule, _ *staleRule) bool { return listed[r] == 0 })

	unwanted := maps.Clone(listed)
	for _, a := range s.those((*attachment).runs) {
		for _, r := range a.rulesFor(a.versions...) {
			delete(unwanted, r)
		}
		if !a.isLive() {
			continue
		}
		missing := slices.DeleteFunc(a.rulesFor(a.Ports), func(r rule) bool { return listed[r] > 0 })
		if len(missing) > 0 && !a.flushed {
			s.Fatalf("%s is live, but the kernel lacks %s", a, missing)
		}
		a.flushed = len(missing) > 0
	}
	for r := range unwanted {
		if s.stale[r] == nil {
			s.Fatalf("%s should be gone, or is back", r)
		}
	}
}

// verifyRulesAreExact follows a repair. Each attachment has the rules of one
// version of its ports, once each, and nothing is left of any other.
func (s *soak) verifyRulesAreExact() {
	listed := s.listedRules()
	for _, a := range s.those((*attachment).runs) {
		// A call may be killed between the families, and only its record says what the other should have.
		if record, _ := os.ReadFile(a.file("records")); a.isLive() || json.Valid(record) {
			s.verifyOneVersion(a, listed, netip.Addr.IsValid)
		} else {
			s.verifyOneVersion(a, listed, netip.Addr.Is4)
			s.verifyOneVersion(a, listed, netip.Addr.Is6)
		}
	}
	for _, trace := range s.kernel.Traces {
		if !s.hasReason(trace) {
			s.Fatalf("a repair has left a chain or a rule of no pod: %+v", trace)
		}
	}
}

// verifyOneVersion looks at the attachment's rules that lead to the selected addresses.
func (s *soak) verifyOneVersion(a *attachment, listed map[rule]int, selects func(netip.Addr) bool) {
	own := maps.Clone(listed)
	maps.DeleteFunc(own, func(r rule, _ int) bool { return !a.owns(r) || !selects(r.to) })
	isExactly := func(ports []testbed.Port) bool {
		wanted := a.rulesFor(ports)
		for r := range own {
			if !slices.Contains(wanted, r) && s.stale[r] == nil {
				return false
			}
		}
		return !slices.ContainsFunc(wanted, func(r rule) bool { return selects(r.to) && own[r] != 1 })
	}
	if !slices.ContainsFunc(a.versions, isExactly) {
		s.Fatalf("after a repair %s has these rules, so many times each: %v", a, own)
	}
}

// hasReason reports whether a chain or rule may be a running attachment's, or belong with a stale rule.
// One that only sets the mark names no address.
func (s *soak) hasReason(trace testbed.ListedTrace) bool {
	rules := slices.Collect(maps.Keys(s.stale))
	for _, a := range s.those((*attachment).runs) {
		for _, address := range a.Link.Addresses() {
			rules = append(rules, rule{container: a.name, to: address.Addr()})
		}
	}
	return slices.ContainsFunc(rules, func(r rule) bool {
		return r.container == sim.ContainerOf(trace.Container) && (!trace.Address.IsValid() || trace.Address == r.to)
	})
}

// verifyNoTraceOf follows a DEL, which must also take what no packet can reach.
func (s *soak) verifyNoTraceOf(a *attachment) {
	for _, trace := range s.kernel.Traces {
		isItsOwn := a.owns(rule{container: sim.ContainerOf(trace.Container), to: trace.Address})
		if isItsOwn {
			s.Fatalf("the DEL of %s has left %+v", a, trace)
		}
	}
}
