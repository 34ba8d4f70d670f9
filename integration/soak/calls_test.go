package soak

import (
	"fmt"
	"os"
	"slices"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
	"github.com/portmap-shim/portmap-shim/integration/testbed/sim"
	"github.com/portmap-shim/portmap-shim/integration/testbed/wire"
)

// call is one run of the product, and what its end means for the model.
type call struct {
	kind, detail string
	// subject is nil for GC and repair.
	subject *attachment
	start   func(keys ...string) *sim.Call
	// ended is not called for a call that was to be killed.
	ended func(testbed.Reply, conditions)
}

// moreCalls makes up a count of calls that a runtime could make at once: one at most for each attachment.
func (s *soak) moreCalls(calls []*call, count int) []*call {
	idle := func(wanted func(*attachment) bool) *attachment {
		return sim.OneOf(s.dice, s.those(func(a *attachment) bool {
			return wanted(a) && !slices.ContainsFunc(calls, func(c *call) bool { return c.subject == a })
		})...)
	}
	running := func(a *attachment) bool { return !a.hasEnded() }
	for len(calls) < count {
		if c := (sim.Urn[func() *call]{}).
			With(28, func() *call { return s.addFirst(s.newPod()) }).
			With(10, func() *call { return s.addSibling(idle((*attachment).isLive)) }).
			With(9, func() *call { return s.addAgain(idle(running)) }).
			With(6, func() *call { return s.revive(idle((*attachment).hasEnded)) }).
			With(26, func() *call { return s.del(idle(running)) }).
			With(3, func() *call { return s.del(idle((*attachment).hasEnded)) }).
			With(3, func() *call {
				return s.check(idle(func(a *attachment) bool { return a.isLive() && !a.flushed && !a.byStock && a.takesADD() }))
			}).
			With(6, func() *call {
				return s.gc(sim.OneOf(s.dice, primary, primary, secondNetwork).network, !s.dice.OneIn(3))
			}).
			With(10, s.repair).
			Pick(s.dice)(); c != nil {
			calls = append(calls, c)
		}
	}
	return calls
}

func (s *soak) cni(a *attachment, request sim.Request) *call {
	request.Attachment = a.sim()
	return &call{kind: string(request.Verb), detail: a.String(), subject: a, start: func(keys ...string) *sim.Call {
		return s.host.Start(request, keys...)
	}}
}

func (s *soak) addFirst(a *attachment) *call {
	if !s.arrive(a) {
		return nil
	}
	return s.add(a, deleted)
}

// addSibling joins a container to another network, mostly with the same ports.
// It spares stock's containers, whose rules name no interface.
func (s *soak) addSibling(of *attachment) *call {
	role := sim.OneOf(s.dice, secondLink, secondNetwork)
	if of == nil || !of.takesADD() || slices.ContainsFunc(s.ofContainer(of.id), func(a *attachment) bool { return a.role == role || a.byStock || s.saved[a].byStock }) {
		return nil
	}
	of.twoLinks = of.twoLinks || role == secondLink
	a := &attachment{role: role, container: of.container, ports: of.ports}
	if s.dice.OneIn(3) {
		a.ports = s.anyPorts()
	}
	return s.addFirst(a)
}

func (s *soak) addAgain(a *attachment) *call {
	if a == nil || !a.takesADD() {
		return nil
	}
	if s.dice.OneIn(2) && a.ports != nil {
		a.ports = s.anyPorts()
	}
	return s.add(a, unsure)
}

// revive starts an attachment again under its old ID, perhaps at a new address and in other families.
func (s *soak) revive(a *attachment) *call {
	if a == nil || a.byStock || !a.takesADD() || !s.arrive(a) {
		return nil
	}
	// The node cannot tell an attachment that it still has from one that is added again.
	a.muddled = a.muddled || a.lingers || a.unannounced
	if a.ports != nil {
		a.ports = s.anyPorts()
	}
	return s.add(a, unsure)
}

func (a *attachment) describe() string {
	return fmt.Sprintf("at %v, default route %v,%s", a.link.Addresses(), a.link.IPv4 == wire.DefaultRoute, brief(a.ports))
}

func (s *soak) add(a *attachment, onFailure stage) *call {
	// An ADD that fails, or is killed, may lose the attachment's place among its container's.
	a.muddled = a.muddled || a.stage == unsure && a.joined != s.turn
	s.adding(a)
	c := s.cni(a, sim.Request{Verb: testbed.Add})
	c.detail += " " + a.describe()
	c.ended = func(reply testbed.Reply, under conditions) {
		if reply.Exit != 0 && under.hurried {
			a.stage, a.lingers, a.endedAt = onFailure, true, s.turn
			return
		}
		reply.OK()
		a.stage, a.recorded, a.flushed, a.unranked, a.strays = live, a.ports != nil, false, false, !under.canRemove()
		a.byStock, a.revenant, a.unannounced = a.byStock && a.strays, a.revenant && a.strays, a.unannounced && a.strays
		if under.ideal() {
			a.unhindered = true
			s.verifyTakeOver(a)
		}
	}
	return c
}

func (s *soak) del(a *attachment) *call {
	if a == nil {
		return nil
	}
	bare := s.dice.OneIn(3)
	c := s.cni(a, sim.Request{Verb: testbed.Del, Bare: bare})
	if bare {
		c.detail += ", bare"
	}
	// An interface that outlasts the DEL tempts repair to bring the rules back.
	leaves, hadEnded := s.dice.OneIn(2), a.hasEnded()
	if !hadEnded {
		a.stage = unsure
	}
	c.ended = func(reply testbed.Reply, under conditions) {
		reply.OK()
		if _, err := os.Stat(a.file("pending")); err != nil && under.hurried && reply.Took > delWatchdog {
			return // a starved DEL ends on time, even before it has left its mark
		}
		a.stage, a.lingers = deleted, !under.canRemove() && (a.lingers || !hadEnded)
		a.endedAt, a.revenant, a.unannounced = s.turn-1, false, false
		if leaves {
			s.leave(a)
		}
	}
	return c
}

func (s *soak) check(a *attachment) *call {
	if a == nil {
		return nil
	}
	c := s.cni(a, sim.Request{Verb: testbed.Check})
	c.ended = func(reply testbed.Reply, under conditions) {
		if !under.hurried {
			reply.OK()
		}
	}
	return c
}

// gc makes its list when it starts, so that the list has the ADDs that run beside it.
func (s *soak) gc(network string, withList bool) *call {
	start := func(keys ...string) *sim.Call {
		if !withList {
			return s.host.StartGCWithoutList(networkNamed(network).With(keys...))
		}
		var valid []sim.Attachment
		for _, a := range s.those(func(a *attachment) bool { return a.network == network && !a.hasEnded() }) {
			valid = append(valid, a.sim())
		}
		return s.host.StartGC(networkNamed(network).With(keys...), valid)
	}
	return &call{kind: "GC", detail: fmt.Sprintf("%s, list %v", network, withList), start: start, ended: func(reply testbed.Reply, under conditions) {
		if under.canRemove() {
			reply.OK()
		}
		for _, a := range s.those(func(a *attachment) bool { return under.ideal() && a.network == network }) {
			// Stock's rules in nftables do not name their network.
			attributable := !a.byStock || s.Store != testbed.Nftables
			a.lingers = a.lingers && !a.provablyGone() && (!withList || !attributable)
		}
	}}
}

func (s *soak) repair() *call {
	start := func(...string) *sim.Call {
		return s.host.StartCommand("repair", "--conf-dir", confDir(s.broken))
	}
	return &call{kind: repairKind, start: start, ended: func(reply testbed.Reply, under conditions) {
		if !under.broken && !under.hurried {
			reply.OK()
		}
		for _, f := range s.kernel.Forwards {
			if owner, resident := s.owner(f.Of), s.resident(f.Of.Address); owner.revenant && resident != nil && (!resident.isLive() || !resident.recorded) {
				owner.disguised = true
			}
		}
		if !under.ideal() {
			return
		}
		// Repair moves no rule past one whose age it cannot know.
		ageless := s.halfRepaired && slices.ContainsFunc(s.kernel.Forwards, func(f testbed.ListedForward) bool {
			return !s.owner(f.Of).recorded
		})
		for _, a := range s.attachments {
			a.lingers = a.lingers && !a.provablyGone()
			if a.recorded {
				a.flushed, a.strays, a.unranked = false, false, a.unranked && ageless
				a.revenant, a.repaired = a.revenant && !a.isLive(), true
			}
		}
	}}
}

const repairKind = "repair"

// sweep mends the node and lets the runtime and the operator do their part, after
// which the kernel has no excuse left.
func (s *soak) sweep() {
	s.count("sweep", "")
	if s.broken != "" {
		s.flipBinaries()
	}
	do := func(c *call) {
		s.run(calm, c)
		s.verify()
	}
	for _, a := range s.those(func(a *attachment) bool { return a.stage == unsure || a.isLive() && !a.takesADD() && !a.recorded }) {
		do(s.del(a))
	}
	do(s.repair())
	// What is left has no record, so the node cannot know what is right for it.
	for _, a := range s.attachments {
		// A killed ADD's record names no interface, so it proves nothing while the container runs.
		_, err := os.Stat(a.file("records"))
		killedAddLeftRecord := a.stage == crashed && !a.recorded && s.host.Netns(a.id) != nil && err == nil
		if a.hasEnded() && a.lingers || killedAddLeftRecord {
			do(s.gc(a.network, true))
		}
		if a.hasEnded() && a.lingers {
			s.count("repair --remove", "%s", a)
			s.Command("repair", "--remove", a.sim().ContainerID()).OK()
			s.turn, a.lingers = s.turn+1, false
		}
		if a.isLive() && (a.flushed || a.strays) {
			do(s.add(a, unsure))
		}
	}
	for _, a := range s.those((*attachment).hasEnded) {
		s.leave(a)
	}
	s.attachments = s.those(func(a *attachment) bool { return a.isLive() || s.saved[a].container != nil })
	s.verifyStores(testbed.Stores...)
	s.verifyFiles()
	for _, a := range s.those((*attachment).isLive) {
		s.verifyTraffic(a)
	}
}
