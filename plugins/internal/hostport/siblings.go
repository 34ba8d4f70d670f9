package hostport

import (
	"cmp"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
)

// Runtimes send a container's ports again for each network that it joins. Replies
// leave by the default route, so the ports stay with the earlier attachment unless
// the later one brings that route. The other's rules stand behind, ready to take over.

// HasDefaultRoute reports whether the attachment's result has the family's default route.
func (a Attachment) HasDefaultRoute(family xtables.Family) bool {
	return slices.ContainsFunc(a.DefaultRoutes, func(route netip.Prefix) bool { return xtables.FamilyOf(route.Addr()) == family })
}

// place puts a plan ahead of all other rules, or else behind the container's other
// attachments that must keep their ports. The record is that of the plan's ADD.
func (m *Manager) place(plan Plan, record *Record, entries []Entry) Insertion {
	ports := sync.OnceValue(func() Index { return IndexOf(plan.Forwards) })
	own := slices.IndexFunc(entries, func(e Entry) bool { return plan.owns(e) && len(e.Forwards) > 0 })
	keepsPorts := func(i int) bool {
		if sibling := m.recordOwning(entries[i]); sibling != nil && sibling.Joined != 0 {
			return CompareSiblings(sibling, record, plan.Family) < 0
		}
		// Without the sibling's record, a repeated ADD keeps its place.
		return i < own || own < 0 && !plan.HasDefaultRoute(plan.Family)
	}
	insertion := Insertion{Plan: plan}
	for i, entry := range entries {
		switch {
		case plan.owns(entry) || len(ports().Overlapping(entry.Forwards)) == 0:
		case entry.Owner.Container.Names(plan.ID.Container) && keepsPorts(i):
			// With nothing to pass, the end is as good a place, and other calls cannot move it.
			insertion.Behind, insertion.Last = &entries[i], true
		default:
			insertion.Last = false
		}
	}
	return insertion
}

// standsNextTo reports whether a plan's rules are behind the sibling's, with no other pod's for its ports in between.
func standsNextTo(entries []Entry, plan Plan, sibling Owner) bool {
	from, to := slices.IndexFunc(entries, Observed{RuleOwner: sibling}.Owns), slices.IndexFunc(entries, plan.owns)
	if from < 0 || from > to {
		return from < 0
	}
	ports := IndexOf(plan.Forwards)
	return !slices.ContainsFunc(entries[from:to], func(e Entry) bool {
		return !e.Owner.Container.Names(plan.ID.Container) && len(ports.Overlapping(e.Forwards)) > 0
	})
}

// CompareSiblings is negative if a, and not b, gets a port that two attachments of one container have.
func CompareSiblings(a, b *Record, family xtables.Family) int {
	laterFirst := cmp.Compare(cmp.Or(b.Joined, b.Uptime), cmp.Or(a.Joined, a.Uptime))
	later := b
	if laterFirst < 0 {
		later = a
	}
	if later.Request.HasDefaultRoute(family) {
		return laterFirst
	}
	return -laterFirst
}

// RankAmong is how new an attachment counts as. It is no newer than a sibling that it stands behind.
func (r *Record) RankAmong(records []*Record, family xtables.Family) time.Duration {
	rank := r.rank()
	for _, other := range records {
		if r.isSiblingOf(other) && CompareSiblings(other, r, family) < 0 && len(IndexOf(other.Request.forwardsFor(family)).Overlapping(r.Request.forwardsFor(family))) > 0 {
			rank = min(rank, other.rank())
		}
	}
	return rank
}

func (r *Record) isSiblingOf(other *Record) bool {
	return r.Request.ID.Container == other.Request.ID.Container && r.Request.ID != other.Request.ID
}
