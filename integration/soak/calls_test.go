package soak

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// call is one run of the product, and what its end means for the model.
type call struct {
	kind, detail string
	// subject is nil for GC and repair.
	subject *attachment
	start   func(more ...testbed.Option) *testbed.Process
	// ended is not called for a call that was to be killed.
	ended func(testbed.Reply, conditions)
}

// anyCalls returns calls that a runtime could make at once: one at most for each attachment.
func (s *soak) anyCalls(count int) (calls []*call) {
	idle := func(wanted func(*attachment) bool) *attachment {
		return oneOf(s, s.those(func(a *attachment) bool {
			return wanted(a) && !slices.ContainsFunc(calls, func(c *call) bool { return c.subject == a })
		}))
	}
	running := func(a *attachment) bool { return !a.hasEnded() }
	for len(calls) < count {
		if c := pick(s, []choice[func() *call]{
			{28, func() *call { return s.addFirst(&attachment{role: primary}) }},
			{6, func() *call { return s.addSibling(idle((*attachment).isLive)) }},
			{9, func() *call { return s.addAgain(idle(running)) }},
			{6, func() *call { return s.revive(idle((*attachment).hasEnded)) }},
			{26, func() *call { return s.del(idle(running)) }},
			{3, func() *call { return s.del(idle((*attachment).hasEnded)) }},
			{3, func() *call {
				return s.check(idle(func(a *attachment) bool { return a.isLive() && !a.flushed && !a.byStock }))
			}},
			{6, func() *call { return s.gc(oneOf(s, []role{primary, primary, secondNetwork}).network, !s.oneIn(3)) }},
			{10, s.repair},
		})(); c != nil {
			calls = append(calls, c)
		}
	}
	return calls
}

func (s *soak) cni(verb testbed.Verb, a *attachment, options []testbed.Option) *call {
	return &call{kind: string(verb), detail: a.String(), subject: a, start: func(more ...testbed.Option) *testbed.Process {
		return s.Start(verb, &a.pod, slices.Concat(options, more)...)
	}}
}

func (s *soak) addFirst(a *attachment) *call {
	if !s.arrive(a) {
		return nil
	}
	return s.add(a, deleted)
}

// addSibling spares stock's containers, whose rules name no interface.
func (s *soak) addSibling(of *attachment) *call {
	role := oneOf(s, []role{secondLink, secondNetwork})
	if of == nil || slices.ContainsFunc(s.ofContainer(of.pod.ID), func(a *attachment) bool { return a.role == role || a.byStock }) {
		return nil
	}
	return s.addFirst(&attachment{role: role, pod: testbed.Pod{ID: of.pod.ID}})
}

func (s *soak) addAgain(a *attachment) *call {
	if a == nil {
		return nil
	}
	if s.oneIn(2) {
		a.ports, a.dual = s.anyPorts(), a.dual != (!a.byStock && s.oneIn(3))
	}
	return s.add(a, unsure)
}

// revive starts a container again under its old ID, at a new address.
func (s *soak) revive(a *attachment) *call {
	if a == nil || a.byStock || !s.arrive(a) {
		return nil
	}
	return s.add(a, unsure)
}

func (s *soak) add(a *attachment, onFailure stage) *call {
	a.stage, a.turn, a.recorded = unsure, s.turn, false
	c := s.cni(testbed.Add, a, a.request())
	c.detail += fmt.Sprintf(" at %s, dual stack %v,%s", a.pod.IPv4, a.dual, brief(a.ports))
	c.ended = func(reply testbed.Reply, under conditions) {
		if reply.Exit != 0 && under.hurried {
			a.stage, a.lingers = onFailure, true
			return
		}
		reply.OK()
		a.stage, a.recorded, a.flushed, a.unranked, a.strays = live, true, false, false, !under.canRemove()
		a.byStock = a.byStock && a.strays
		if under.ideal() {
			s.verifyTakeOver(a)
		}
	}
	return c
}

func (s *soak) del(a *attachment) *call {
	if a == nil {
		return nil
	}
	c := s.cni(testbed.Del, a, a.request())
	if s.oneIn(3) {
		c = s.cni(testbed.Del, a, append(a.name(), testbed.Config(`"prevResult": null`), testbed.Env("CNI_NETNS", "")))
		c.detail += ", bare"
	}
	// A namespace that outlasts the DEL tempts repair to bring the rules back.
	leaves, hadEnded := s.oneIn(2), a.hasEnded()
	if !hadEnded {
		a.stage = unsure
	}
	c.ended = func(reply testbed.Reply, under conditions) {
		reply.OK()
		if _, err := os.Stat(a.file("pending")); err != nil && under.hurried && reply.Took > delWatchdog {
			return // a starved DEL ends on time, even before it has left its mark
		}
		a.stage, a.lingers = deleted, !under.canRemove() && (a.lingers || !hadEnded)
		if leaves {
			a.leave()
		}
	}
	return c
}

func (s *soak) check(a *attachment) *call {
	if a == nil {
		return nil
	}
	c := s.cni(testbed.Check, a, a.request())
	c.ended = func(reply testbed.Reply, under conditions) {
		if !under.hurried {
			reply.OK()
		}
	}
	return c
}

// gc makes its list when it starts, so that the list has the ADDs that run beside it.
func (s *soak) gc(network string, withList bool) *call {
	start := func(more ...testbed.Option) *testbed.Process {
		more = append(more, testbed.Config(fmt.Sprintf(`"name": %q`, network)))
		var valid []string
		for _, a := range s.those(func(a *attachment) bool { return a.network == network && !a.hasEnded() }) {
			valid = append(valid, fmt.Sprintf(`{"containerID": %q, "ifname": %q}`, a.pod.ID, a.link))
		}
		if withList {
			more = append(more, testbed.Config(`"cni.dev/valid-attachments": [`+strings.Join(valid, ", ")+`]`))
		}
		return s.Start(testbed.GC, nil, more...)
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

// provablyGone reports whether the node itself can tell that the attachment has ended.
func (a *attachment) provablyGone() bool {
	return a.stage == deleted || a.stage == crashed && a.recorded
}

func (s *soak) repair() *call {
	start := func(...testbed.Option) *testbed.Process { return s.Spawn([]string{testbed.Shim, "repair"}) }
	return &call{kind: repairKind, start: start, ended: func(reply testbed.Reply, under conditions) {
		if !under.broken && !under.hurried {
			reply.OK()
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
			}
		}
	}}
}

const repairKind = "repair"

func (s *soak) stockAdds() {
	a := &attachment{role: primary, byStock: true}
	if s.broken != "" || !s.arrive(a) {
		s.run(calm, s.anyCalls(1)...)
		return
	}
	// Stock asks `ip6tables-legacy -C`, which in 1.8.9 ignores ports, and so writes only the first.
	a.dual = a.dual && s.Store != testbed.Legacy
	s.count("stock ADD", "%s at %s, dual stack %v,%s", a, a.pod.IPv4, a.dual, brief(a.ports))
	s.Add(&a.pod, append(a.request(), testbed.Stock)...)
	a.stage, a.turn = live, s.turn
	s.turn++
}

// stockDeletes picks a pod that stock can remove: one attachment, in the node's own store.
func (s *soak) stockDeletes() {
	a := oneOf(s, s.those(func(a *attachment) bool { return a.isLive() && a.role == primary && len(s.ofContainer(a.pod.ID)) == 1 }))
	if s.broken != "" || a == nil {
		s.run(calm, s.anyCalls(1)...)
		return
	}
	s.count("stock DEL", "%s", a)
	s.Del(&a.pod, append(a.request(), testbed.Stock)...)
	a.leave()
	// Stock leaves our record, and our rules in other stores, as a crash would.
	a.stage, a.lingers = crashed, slices.ContainsFunc(s.kernel.Traces, func(t testbed.ListedTrace) bool { return t.Container == a.pod.ID && t.Store != s.Store })
}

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
	for _, a := range s.those(func(a *attachment) bool { return a.stage == unsure }) {
		do(s.del(a))
	}
	do(s.repair())
	// What is left has no record, so the node cannot know what is right for it.
	for _, a := range s.attachments {
		if a.hasEnded() && a.lingers {
			do(s.gc(a.network, true))
		}
		if a.hasEnded() && a.lingers {
			s.count("repair --remove", "%s", a)
			s.Command("repair", "--remove", a.pod.ID).OK()
			a.lingers = false
		}
		if a.isLive() && (a.flushed || a.strays) {
			do(s.add(a, unsure))
		}
	}
	for _, a := range s.those((*attachment).hasEnded) {
		a.leave()
	}
	s.attachments = s.those((*attachment).isLive)
	s.verifyStores(testbed.Stores...)
	s.verifyFiles()
	for _, a := range s.attachments {
		s.verifyTraffic(a)
	}
}
