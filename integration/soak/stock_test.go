package soak

import (
	"fmt"
	"slices"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/integration/testbed/sim"
	"github.com/portmap-shim/portmap-shim/integration/testbed/wire"
)

// stockCalls has stock portmap add or delete a pod, alone or beside our own calls.
func (s *soak) stockCalls() {
	var calls []*call
	if s.broken != "" {
		s.flipBinaries()
	}
	if c := (sim.Urn[func() *call]{}).With(4, s.stockAdd).With(3, s.stockDel).Pick(s.dice)(); c != nil {
		calls = append(calls, c)
	}
	// Stock takes none of our locks, so it doubles a shared jump that another call is making.
	if beside := s.dice.IntN(3); len(calls) == 0 || s.hasSharedRules() {
		calls = s.moreCalls(calls, 1+beside)
	}
	s.run(calm, calls...)
}

func (s *soak) hasSharedRules() bool {
	in := func(ipv4 bool) bool {
		return slices.ContainsFunc(s.kernel.Forwards, func(f testbed.ListedForward) bool { return f.Of.Store == s.Store && f.Of.Address.Is4() == ipv4 })
	}
	return in(true) && in(false)
}

func (s *soak) stockAdd() *call {
	a := s.newPod()
	if a.byStock = true; a.ports == nil || !s.arrive(a) {
		return nil
	}
	if s.Store == testbed.Legacy {
		// Stock asks `ip6tables-legacy -C`, which in 1.8.9 ignores ports, and so writes only the first.
		a.link.IPv6 = wire.NoAddress
		s.host.Unplug(a.sim())
		s.host.Plug(a.sim())
	}
	s.adding(a)
	c := s.cni(a, sim.Request{Verb: testbed.Add, Stock: true})
	c.kind, c.detail = "stock ADD", fmt.Sprint(a, " ", a.describe())
	c.ended = func(reply testbed.Reply, under conditions) {
		if under.alone || reply.Exit == 0 {
			reply.OK()
			// It knows nothing of pending teardowns, so it may inherit any rule to its address.
			a.stage = live
		}
	}
	return c
}

// stockDel picks a pod that stock can remove: one with a single attachment. Of two
// interfaces on one network, whichever was written second keeps a chain with a name of our own.
func (s *soak) stockDel() *call {
	a := sim.OneOf(s.dice, s.those(func(a *attachment) bool { return a.isLive() && !a.twoLinks && len(s.ofContainer(a.id)) == 1 })...)
	if a == nil {
		return nil
	}
	c := s.cni(a, sim.Request{Verb: testbed.Del, Stock: true})
	c.kind, a.stage = "stock DEL", unsure
	c.ended = func(reply testbed.Reply, under conditions) {
		if !under.alone && reply.Exit != 0 {
			return
		}
		reply.OK()
		s.leave(a)
		// Stock leaves our record, and our rules in other stores, as a crash would. A repair beside it may undo it.
		a.stage, a.unannounced = crashed, true
		a.lingers = !under.alone || slices.ContainsFunc(s.kernel.Traces, func(t testbed.ListedTrace) bool { return t.Container == a.id && t.Store != s.Store })
	}
	return c
}
