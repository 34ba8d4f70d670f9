package reconcile

// This file says what becomes of an attachment, who gets a port, and when a rule is stale. The
// steps that follow are worked out in steps.go and order.go. Stale rules that stay, because their
// removal is refused, get a fence, which drops their traffic: see fence.go.

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Fate is what becomes of an attachment's rules.
type Fate uint8

// The fates. An attachment that another process is working on has one too, but gets no step.
const (
	Keep Fate = iota
	Ensure
	Remove
)

// Decide works out what to do. It is pure.
func Decide(s Snapshot) *Plan {
	p := newPlan(s)
	for _, d := range p.Decisions {
		d.Fate, d.Liveness = p.fateOf(d.Attachment)
	}
	p.rankContainers()
	p.planSteps()
	return p
}

// fateOf takes the first case that fits.
func (p *Plan) fateOf(a *Attachment) (Fate, pod.Liveness) {
	dead := func(reason string) (Fate, pod.Liveness) { return Remove, pod.Liveness{Life: pod.Dead, Reason: reason} }
	switch successor := p.successorOf(a); {
	case a.Adding: // a DEL that came later waits for the lock, and then has its turn
		return Ensure, pod.Liveness{Life: pod.Alive, Reason: "it is being added"}
	case a.Pending != nil:
		return dead("its teardown is pending")
	case a.Deleting:
		return dead("it is being deleted")
	case a.Liveness.Life == pod.Dead:
		return Remove, a.Liveness
	case successor != nil:
		return dead("its address or interface now belongs to " + successor.String())
	case a.Absence == Vacant:
		return dead(fmt.Sprintf("no pod has its address %s", a.Pod.Addresses[0]))
	case a.Record == nil && p.isFenced(a):
		return dead("a fence marks its rules as stale")
	case a.isOrphan() && len(a.Refused) > 0 && a.DNATRules() == nil:
		return dead("its other rules were stale") // they went after these were refused, and the proof with them
	case a.Record != nil && a.Liveness.Life == pod.Alive:
		return Ensure, a.Liveness
	}
	return Keep, a.Liveness // it is neither proven dead nor known to run, so nothing is touched
}

// successorOf returns a later pod that has the attachment's interface, or its address on the same link.
func (p *Plan) successorOf(a *Attachment) *Pod {
	if a.Record != nil && a.Record.Netns.IsElsewhere() {
		return nil
	}
	alike := slices.Clone(p.podsByPeer[a.Pod.Peer])
	for _, address := range a.Pod.Addresses {
		alike = append(alike, p.podsByAddress[address]...)
	}
	for _, other := range alike {
		// Two veths share a link if they are on one bridge, or if the node routes to both.
		sharesLink := a.Pod.Peer != 0 && other.Peer != 0 && a.Pod.Bridge == other.Bridge
		if !a.isOf(other.ID) && other.Since > a.Pod.Since && (sharesLink || a.Liveness.Life != pod.Alive) {
			return other
		}
	}
	return nil
}

// isStale reports whether installed rules are to be removed. A running pod's are if they belong in
// another store or family, unless they are all that it has: the right ones were refused, or another call has yet to write them.
func (d *Decision) isStale(rules Installed) bool {
	switch {
	case d.Fate != Ensure:
		return d.Fate == Remove
	case d.desiredIn(rules.Family) == nil:
		return true
	case d.WriteErr != nil, d.Busy && len(d.installedIn(Table{d.Store, rules.Family})) == 0:
		return false
	}
	return rules.Store != d.Store
}

// rankContainers says how new each container is: as its last repeated ADD, or else as its first network.
func (p *Plan) rankContainers() {
	renewed, joined := map[string]state.Age{}, map[string]state.Age{}
	now := time.Duration(math.MaxInt64)
	for _, d := range p.with(Ensure) {
		container := d.ID.Container
		if d.Adding {
			now = d.Record.Uptime
		}
		if d.Record.Rank > renewed[container].Rank {
			renewed[container] = d.Record.Age
		}
		if first, isKnown := joined[container]; !isKnown || d.Record.Joined < first.Rank {
			joined[container] = state.Age{Rank: d.Record.Joined, LastLink: d.Record.LastLink}
		}
	}
	for _, d := range p.with(Ensure) {
		d.Age = cmp.Or(renewed[d.ID.Container], joined[d.ID.Container])
		d.isNew = d.Adding || d.Rank == now
	}
}

// compare is negative if a gets a port that b has too. The newer container goes first. Within a
// container, the later network wins if it has a default route, since replies leave by that. Otherwise the earlier does.
func compare(a, b *Decision, family xtables.Family) int {
	joined := cmp.Compare(a.Record.Joined, b.Record.Joined)
	if a.Pod.Peer != 0 && b.Pod.Peer != 0 {
		joined = cmp.Or(cmp.Compare(a.Pod.Peer, b.Pod.Peer), joined) // the kernel knows it even if a record was lost
	}
	later := b
	if joined > 0 {
		later = a
	}
	if later.Record.Request.HasDefaultRoute(family) {
		joined = -joined
	}
	return cmp.Or(cmp.Compare(b.Rank, a.Rank), cmp.Compare(a.ID.Container, b.ID.Container), joined)
}

// losesTo reports whether conflicting rules go ahead of a running pod's.
func (c *claim) losesTo(conflict *claim) bool {
	switch {
	case conflict.isStale():
		return false
	case conflict.Fate == Ensure:
		return compare(conflict.Decision, c.Decision, c.family) < 0
	// The others are of unknown age. They go behind a new pod, and behind any if their own was not seen.
	case conflict.Absence == NotSeen, c.isNew && !conflict.isOf(c.ID):
		return false
	case c.installed != nil && c.store() == conflict.store():
		return conflict.installed.Position < c.installed.Position // they keep their place
	case c.Adding:
		return !c.Record.Request.HasDefaultRoute(c.family) // they are its container's earlier network
	}
	return true // they may be a newer pod's
}

// conflictInAnotherStore returns rules that a running pod must beat, and that are not about to be removed. The
// kernel orders the stores as it likes, but a fence puts nftables first, so such a pod belongs there.
func (c *claim) conflictInAnotherStore() *claim {
	for _, conflict := range c.conflicts {
		if c.desired != nil && conflict.store() != c.store() && conflict.stays() && !c.losesTo(conflict) {
			return conflict
		}
	}
	return nil
}
