package soak

import (
	"fmt"
	"os"
	"slices"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/integration/testbed/sim"
	"github.com/portmap-shim/portmap-shim/integration/testbed/wire"
)

// callKind is a CNI verb, or one of these.
type callKind string

const (
	repairKind   callKind = "repair"
	stockAddKind callKind = "stock ADD"
	stockDelKind callKind = "stock DEL"
)

// call is one run of the product, and what its end means for the model.
type call struct {
	kind   callKind
	detail string
	// subject is nil for GC and repair.
	subject *attachment
	start   func(keys ...string) *sim.Call
	// ended is not called for a call that was to be killed.
	ended func(testbed.Reply, conditions)
	// before and after, if not nil, check more of a call that nothing hinders.
	before, after func()
}

// moreCalls makes up a count of calls that a runtime could make at once: one at most for each attachment.
func (s *soak) moreCalls(calls []*call, count int) []*call {
	// ofIdle makes a call for an attachment that has none yet, if there is one.
	ofIdle := func(wanted func(*attachment) bool, makeCall func(*attachment) *call) func() *call {
		return func() *call {
			a := s.anyOf(func(a *attachment) bool {
				return wanted(a) && !slices.ContainsFunc(calls, func(c *call) bool { return c.subject == a })
			})
			if a == nil {
				return nil
			}
			return makeCall(a)
		}
	}
	urn := sim.Urn[func() *call]{}.
		With(28, func() *call { return s.addFirst(s.newPod()) }).
		With(10, ofIdle((*attachment).isLive, s.addSibling)).
		With(9, ofIdle((*attachment).runs, s.addAgain)).
		With(6, ofIdle((*attachment).hasEnded, s.revive)).
		With(26, ofIdle((*attachment).runs, s.del)).
		With(3, ofIdle((*attachment).hasEnded, s.del)).
		With(3, ofIdle((*attachment).isLive, s.check)).
		With(6, func() *call { return s.gc(sim.OneOf(s.dice, primary, primary, secondNetwork).network) }).
		With(10, s.repair)
	for len(calls) < count {
		if c := urn.Pick(s.dice)(); c != nil {
			calls = append(calls, c)
		}
	}
	return calls
}

func (s *soak) cni(a *attachment, request sim.Request) *call {
	request.Attachment = a.Attachment
	start := func(keys ...string) *sim.Call { return s.host.Start(request, keys...) }
	return &call{kind: callKind(request.Verb), detail: a.String(), subject: a, start: start}
}

func (s *soak) addFirst(a *attachment) *call {
	if !a.takesADD() || !s.arrive(a, s.anyHost(a)) {
		return nil
	}
	return s.add(a)
}

// addSibling joins a container to another network, mostly with the same ports.
// It spares stock's containers, whose rules name no interface.
func (s *soak) addSibling(of *attachment) *call {
	role := sim.OneOf(s.dice, secondLink, secondNetwork)
	hasRole := slices.ContainsFunc(s.ofContainer(of.name), func(a *attachment) bool { return a.role == role })
	if hasRole || of.byStock {
		return nil
	}
	of.twoLinks = of.twoLinks || role == secondLink
	a := newAttachment(role, of.container, of.Ports)
	if s.dice.OneIn(3) {
		a.Ports = s.anyPorts()
	}
	return s.addFirst(a)
}

func (s *soak) addAgain(a *attachment) *call {
	if !a.takesADD() {
		return nil
	}
	if s.dice.OneIn(2) && a.Ports != nil {
		a.Ports = s.anyPorts()
	}
	return s.add(a)
}

// revive starts an attachment again under its old ID, perhaps at a new address and in other families.
func (s *soak) revive(a *attachment) *call {
	if a.byStock {
		return nil
	}
	if a.Ports != nil {
		a.Ports = s.anyPorts()
	}
	return s.addFirst(a)
}

func (a *attachment) describe() string {
	isDefault := a.Link.IPv4 == wire.DefaultRoute
	return fmt.Sprintf("%s at %v, default route %v,%s", a, a.Link.Addresses(), isDefault, brief(a.Ports))
}

func (s *soak) add(a *attachment) *call {
	isFirst, ageBefore := a.joined == s.turn, a.age.Latest
	s.adding(a)
	c := s.cni(a, sim.Request{Verb: testbed.Add})
	// The age depends on the calls that run beside this one, which are known only at the start.
	var age sim.Age
	start := c.start
	c.start = func(keys ...string) *sim.Call {
		age = s.ageAfterAdd(a)
		a.age.Latest = max(a.age.Latest, age.Latest)
		return start(keys...)
	}
	c.detail = a.describe()
	c.before = func() { s.beginFlows(a) }
	c.after = func() { s.verifyFlowsTurned(a) }
	c.ended = func(reply testbed.Reply, under conditions) {
		switch failed := reply.Exit != 0 && under.hurried; {
		case failed && isFirst:
			s.end(a, true)
			return
		case failed:
			a.versions, a.recorded = append(a.versions, nil), false
			return
		}
		reply.OK()
		s.retire(a, staleRule{since: s.turn - 1, age: ageBefore, onFile: true}, a.Ports)
		a.stage, a.added, a.recorded, a.flushed, a.unranked = live, s.turn, a.Ports != nil, false, false
		a.age.Earliest = max(a.age.Earliest, age.Earliest)
		s.mustBeGone(func(r rule, stale *staleRule) bool {
			isInScope := a.Has(r.to) || slices.ContainsFunc(a.rulesFor(a.Ports), r.contests)
			return a.owns(r) && under.canRemove() || isInScope && stale.onFile && under.ideal()
		})
		for r, stale := range s.stale {
			if a.owns(r) && !a.Has(r.to) && stale.onFile { // its files now have only the new addresses
				stale.onFile, stale.fenced = false, stale.fenced || !under.hurried
			}
		}
	}
	return c
}

func (r rule) contests(other rule) bool {
	a, b := r.port, other.port
	sharesAddress := a.HostIP == "" || b.HostIP == "" || a.HostIP == b.HostIP
	return r.to.Is4() == other.to.Is4() && a.Host == b.Host && a.Protocol == b.Protocol && sharesAddress
}

func (s *soak) del(a *attachment) *call {
	bare := s.dice.OneIn(3)
	c := s.cni(a, sim.Request{Verb: testbed.Del, Bare: bare})
	if bare {
		c.detail += ", bare"
	}
	// An interface that outlasts the DEL tempts repair to bring the rules back.
	leaves := s.dice.OneIn(2)
	a.deleting()
	c.ended = func(reply testbed.Reply, under conditions) {
		reply.OK()
		if _, err := os.Stat(a.file("pending")); err != nil && under.hurried && reply.Took > delWatchdog {
			return // a starved DEL ends on time, even before it has left its mark
		}
		s.end(a, true)
		for r, stale := range s.stale {
			stale.fenced = stale.fenced || a.owns(r) && !under.hurried
		}
		s.mustBeGone(func(r rule, _ *staleRule) bool { return a.owns(r) && under.canRemove() })
		if leaves {
			s.leave(a)
		}
	}
	c.after = func() { s.verifyNoTraceOf(a) }
	return c
}

// deleting notes that a DEL starts.
func (a *attachment) deleting() {
	if a.runs() {
		a.stage, a.versions, a.recorded = unsure, append(a.versions, nil), false
	}
}

func (s *soak) check(a *attachment) *call {
	if !a.takesADD() {
		return nil
	}
	c := s.cni(a, sim.Request{Verb: testbed.Check})
	holdsItsPorts := s.holdsItsPorts(a)
	c.ended = func(reply testbed.Reply, under conditions) {
		if holdsItsPorts && under.alone && !under.hurried {
			reply.OK()
		}
	}
	return c
}

// gc makes its list when it starts, so that the list has the ADDs that run beside it.
func (s *soak) gc(network string) *call {
	withList := !s.dice.OneIn(3)
	c := &call{kind: callKind(testbed.GC), detail: fmt.Sprintf("%s, list %v", network, withList)}
	c.start = func(keys ...string) *sim.Call {
		if !withList {
			return s.host.StartGCWithoutList(networkNamed(network).With(keys...))
		}
		var valid []sim.Attachment
		for _, a := range s.those(func(a *attachment) bool { return a.network == network && a.runs() }) {
			valid = append(valid, a.Attachment)
		}
		return s.host.StartGC(networkNamed(network).With(keys...), valid)
	}
	c.ended = func(reply testbed.Reply, under conditions) {
		if under.canRemove() {
			reply.OK()
		}
		if !under.ideal() {
			return
		}
		for _, a := range s.those(func(a *attachment) bool { return a.network == network && a.hasEnded() }) {
			// Stock's rules in nftables do not name their network.
			isUnlisted := withList && (!a.byStock || s.Store != testbed.Nftables)
			s.mustBeGone(func(r rule, stale *staleRule) bool { return a.owns(r) && (stale.onFile || isUnlisted) })
		}
	}
	return c
}
