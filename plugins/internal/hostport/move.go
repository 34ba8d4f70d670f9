package hostport

import (
	"context"
	"maps"
	"slices"

	"github.com/sirupsen/logrus"

	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
)

// moveSiblings brings the container's other attachments that have the plans' ports into the
// store, since nothing orders rules in different stores. It reports whether it moved any.
func (m *Manager) moveSiblings(ctx context.Context, store Store, plans []Plan, conflicts []Entry) (moved bool) {
	siblings := m.siblingsToMove(store, plans, conflicts)
	for _, sibling := range siblings {
		log := m.Log.WithFields(logrus.Fields{"otherNetwork": sibling.Request.ID.Network, "otherStore": sibling.Store})
		if err := m.move(ctx, sibling, siblings, store); err != nil {
			logging.Failure(log, err).Warnf("the rules of this container's other network could not be moved to %s", store)
			continue
		}
		log.Infof("the rules of this container's other network have moved to %s", store)
		moved = true
	}
	return moved
}

func (m *Manager) siblingsToMove(store Store, plans []Plan, conflicts []Entry) (siblings []*Record) {
	for _, entry := range conflicts {
		if entry.Store == store || !entry.Owner.Container.Names(plans[0].ID.Container) || len(IndexOf(forwardsIn(plans)).Overlapping(entry.Forwards)) == 0 {
			continue
		}
		sibling := m.recordOwning(entry)
		if sibling == nil || entry.Unrecorded || sibling.Store != entry.Store || sibling.Request.Options.Engine != "" {
			continue
		}
		// Each family has an entry of its own.
		if !slices.ContainsFunc(siblings, func(r *Record) bool { return r.Request.ID == sibling.Request.ID }) && sibling.Netns.Liveness(m.Host).Life == Alive {
			siblings = append(siblings, sibling)
		}
	}
	return siblings
}

// move writes a running pod's rules in another store, and then removes them from their own.
func (m *Manager) move(ctx context.Context, record *Record, siblings []*Record, store Store) error {
	o := Observed{ID: record.Request.ID, Record: record}
	var strays []Entry
	// Siblings may have another order in each family.
	for _, plan := range record.Request.Plans() {
		rules, err := m.backend(store).Read(ctx, plan.Family, Query{Ports: plan.Mappings.ports()})
		if err != nil {
			return err
		}
		r := Restoration{Store: store, Attachments: []Observed{o}, Groups: [][]Plan{{plan}}, Yielding: m.yieldingTo(record, siblings, plan, rules.Entries())}
		if err := m.Restore(ctx, r)[0]; err != nil {
			return err
		}
		moved := *record
		moved.Store = store
		o.Record, strays = &moved, append(strays, Entry{Store: record.Store, Family: plan.Family})
	}
	ctx, cancel := context.WithTimeout(ctx, evictionLimit)
	defer cancel()
	if err := m.RemoveStrays(ctx, o, strays); err != nil {
		logging.Failure(m.Log.WithField("store", record.Store), err).Warn("this pod's earlier rules could not be removed; repair or DEL will remove them")
	}
	return nil
}

// yieldingTo returns the owners of the entries that the record's plan must be ahead of.
func (m *Manager) yieldingTo(record *Record, siblings []*Record, plan Plan, entries []Entry) map[Owner]bool {
	yielding, recorded := map[Owner]bool{}, map[Owner]*Record{}
	for _, entry := range entries {
		if other := m.recordOwning(entry); other != nil && !other.Netns.IsEarlierBoot() {
			recorded[entry.Owner] = other
		} else {
			yielding[entry.Owner] = true
		}
	}
	all := slices.AppendSeq(slices.Clone(siblings), maps.Values(recorded))
	for owner, other := range recorded {
		if record.isSiblingOf(other) {
			yielding[owner] = CompareSiblings(record, other, plan.Family) < 0
		} else {
			yielding[owner] = other.RankAmong(all, plan.Family) < record.RankAmong(all, plan.Family)
		}
	}
	return yielding
}
