package soak

import (
	"maps"
	"slices"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/integration/testbed/sim"
)

// stockCalls has stock portmap add or delete a pod, alone or beside our own calls.
func (s *soak) stockCalls() {
	var calls []*call
	if s.broken != "" {
		s.flipBinaries()
	}
	urn := sim.Urn[func() *call]{}.With(4, s.stockAdd).With(3, s.stockDel)
	if c := urn.Pick(s.dice)(); c != nil {
		calls = append(calls, c)
	}
	// Stock takes none of our locks, so it doubles a shared jump that another call is making.
	if beside := s.dice.IntN(3); len(calls) == 0 || s.hasSharedRules() {
		calls = s.moreCalls(calls, 1+beside)
	}
	s.run(calm, calls...)
}

func (s *soak) hasSharedRules() bool {
	rules := slices.Collect(maps.Keys(s.listedRules(s.Store)))
	return slices.ContainsFunc(rules, func(r rule) bool { return r.to.Is4() }) &&
		slices.ContainsFunc(rules, func(r rule) bool { return r.to.Is6() })
}

func (s *soak) stockAdd() *call {
	a := s.newPod()
	a.byStock = true
	if a.Ports == nil || !s.arrive(a, s.anyHost(a)) {
		return nil
	}
	s.adding(a)
	a.unranked = true // stock appends
	c := s.cni(a, sim.Request{Verb: testbed.Add, Stock: true})
	c.kind, c.detail = stockAddKind, a.describe()
	c.ended = func(reply testbed.Reply, under conditions) {
		if under.alone || reply.Exit == 0 {
			reply.OK()
			a.stage, a.versions = live, [][]testbed.Port{a.Ports}
		}
	}
	return c
}

// stockDel picks a pod that stock can remove: one with a single attachment. Of two
// interfaces on one network, whichever was written second keeps a chain with a name of our own.
func (s *soak) stockDel() *call {
	a := s.anyOf(func(a *attachment) bool { return a.isLive() && !a.twoLinks && len(s.ofContainer(a.name)) == 1 })
	if a == nil {
		return nil
	}
	c := s.cni(a, sim.Request{Verb: testbed.Del, Stock: true})
	c.kind = stockDelKind
	recorded := a.recorded
	a.deleting()
	c.ended = func(reply testbed.Reply, under conditions) {
		if !under.alone && reply.Exit != 0 {
			return
		}
		reply.OK()
		// Stock leaves our record, and our rules in other stores, as a crash would. A call beside it may undo it.
		s.end(a, recorded)
		s.leave(a)
	}
	if elsewhere := s.Store != testbed.Nftables; !elsewhere || len(s.listedRules(testbed.Nftables)) == 0 {
		c.after = func() { s.verifyNoTraceOf(a) }
	}
	return c
}
