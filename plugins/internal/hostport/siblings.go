package hostport

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"sync"

	"github.com/sirupsen/logrus"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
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

// moveSiblings brings the container's other attachments that have the plans' ports into the
// store, since nothing orders rules in different stores. It reports whether it moved any.
func (m *Manager) moveSiblings(ctx context.Context, store Store, plans []Plan, conflicts []Entry) (moved bool) {
	for _, entry := range conflicts {
		if entry.Store == store || !entry.Owner.Container.Names(plans[0].ID.Container) || len(IndexOf(forwardsIn(plans)).Overlapping(entry.Forwards)) == 0 {
			continue
		}
		sibling := m.recordOwning(entry)
		if sibling == nil || entry.Unrecorded || sibling.Store != entry.Store || sibling.Request.Options.Engine != "" || sibling.Netns.Liveness(m.Host).Life != Alive {
			continue
		}
		log := m.Log.WithFields(logrus.Fields{"otherNetwork": sibling.Request.ID.Network, "otherStore": entry.Store})
		if err := m.move(ctx, sibling, store); err != nil {
			logging.Failure(log, err).Warnf("the rules of this container's other network could not be moved to %s", store)
			continue
		}
		log.Infof("the rules of this container's other network have moved to %s", store)
		moved = true
	}
	return moved
}

// move writes a running pod's rules in another store, ahead of older pods' only, and then removes them from their own.
func (m *Manager) move(ctx context.Context, record *Record, store Store) error {
	o := Observed{ID: record.Request.ID, Record: record}
	r := Restoration{Store: store, Attachments: []Observed{o}, Yielding: map[Owner]bool{}}
	var strays []Entry
	for _, plan := range record.Request.Plans() {
		rules, err := m.backend(store).Read(ctx, plan.Family, Query{Ports: plan.Mappings.ports()})
		if err != nil {
			return err
		}
		for _, entry := range rules.Entries() {
			other := m.recordOwning(entry)
			r.Yielding[entry.Owner] = other == nil || other.rank() < record.rank() || other.Netns.IsEarlierBoot()
		}
		r.Groups, strays = append(r.Groups, []Plan{plan}), append(strays, Entry{Store: record.Store, Family: plan.Family})
	}
	if err := m.Restore(ctx, r)[0]; err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, evictionLimit)
	defer cancel()
	moved := *record
	moved.Store = store
	if err := m.RemoveStrays(ctx, Observed{ID: o.ID, Record: &moved}, strays); err != nil {
		logging.Failure(m.Log.WithField("store", record.Store), err).Warn("this pod's earlier rules could not be removed; repair or DEL will remove them")
	}
	return nil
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
