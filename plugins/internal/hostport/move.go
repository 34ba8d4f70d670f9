package hostport

import (
	"context"
	"maps"
	"slices"

	"github.com/sirupsen/logrus"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
)

// moveSiblings brings the container's other attachments that have the plans' ports into the
// store, since nothing orders rules in different stores. It reports whether it moved any.
func (m *Manager) moveSiblings(ctx context.Context, store Store, plans []Plan, conflicts []Entry) (moved bool) {
	siblings := m.siblingsToMove(store, plans, conflicts)
	for _, sibling := range siblings {
		log := m.Log.WithFields(logrus.Fields{"otherNetwork": sibling.Request.ID.Network, "otherStore": sibling.Store})
		written, err := m.copyTo(ctx, store, sibling, siblings)
		if err != nil {
			logging.Failure(log, err).Warnf("the rules of this container's other network could not be moved to %s", store)
		} else {
			log.Infof("the rules of this container's other network have moved to %s", store)
		}
		if len(written) > 0 {
			m.removeOriginals(ctx, store, *sibling, written)
			moved = true
		}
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

// copyTo writes a running pod's rules in another store, and returns the families that it has written.
// Each is written apart, because siblings may have another order in each.
func (m *Manager) copyTo(ctx context.Context, store Store, record *Record, siblings []*Record) (written []xtables.Family, err error) {
	for _, plan := range record.Request.Plans() {
		rules, err := m.backend(store).Read(ctx, plan.Family, Query{Ports: plan.Mappings.ports()})
		if err != nil {
			return written, err
		}
		err = m.Restore(ctx, Restoration{
			Store: store, Attachments: []Observed{{ID: plan.ID, Record: record}}, Groups: [][]Plan{{plan}},
			Yielding: m.yieldingTo(record, siblings, plan.Family, rules.Entries()),
		})[0]
		if err != nil {
			return written, err
		}
		written = append(written, plan.Family)
	}
	return written, nil
}

// removeOriginals removes the families that were copied to a store from the record's own.
func (m *Manager) removeOriginals(ctx context.Context, copiedTo Store, record Record, families []xtables.Family) {
	ctx, cancel := context.WithTimeout(ctx, evictionLimit)
	defer cancel()
	log := m.Log.WithField("store", record.Store)
	var strays []Entry
	for _, family := range families {
		strays = append(strays, Entry{Store: record.Store, Family: family})
	}
	record.Store = copiedTo
	if err := m.RemoveStrays(ctx, Observed{ID: record.Request.ID, Record: &record}, strays); err != nil {
		logging.Failure(log, err).Warn("this pod's earlier rules could not be removed; repair or DEL will remove them")
	}
}

// yieldingTo returns the owners of the entries that the record's rules must be ahead of.
func (m *Manager) yieldingTo(record *Record, siblings []*Record, family xtables.Family, entries []Entry) map[Owner]bool {
	yielding, recorded := map[Owner]bool{}, map[Owner]*Record{}
	for _, entry := range entries {
		if other := m.recordOwning(entry); other != nil && !m.isLeftover(entry, other) {
			recorded[entry.Owner] = other
		} else {
			yielding[entry.Owner] = true
		}
	}
	all := slices.AppendSeq(slices.Clone(siblings), maps.Values(recorded))
	for owner, other := range recorded {
		if record.isSiblingOf(other) {
			yielding[owner] = CompareSiblings(record, other, family) < 0
		} else {
			yielding[owner] = other.RankAmong(all, family) < record.RankAmong(all, family)
		}
	}
	return yielding
}

// isLeftover reports whether the entry's pod has left the store, or is gone.
func (m *Manager) isLeftover(entry Entry, record *Record) bool {
	return record.Outcome == Added && record.Store != entry.Store || m.Deleting(record.Request.ID) || record.Netns.Liveness(m.Host).Life == Dead
}
