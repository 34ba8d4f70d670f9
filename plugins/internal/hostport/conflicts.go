package hostport

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// evictionLimit is the most that an ADD spends on removing one dead pod's rules.
const evictionLimit = 2 * time.Second

// cleanOtherStores goes through the stores and families that an ADD did not write
// to. It removes the attachment's earlier rules there, and notes conflicts.
func (m *Manager) cleanOtherStores(ctx context.Context, store Store, a Attachment, cancelled []*PendingTeardown, w *written) {
	query := Query{ID: a.ID, Ports: a.Mappings.ports()}
	for _, backend := range m.Backends {
		for _, family := range xtables.Families() {
			if backend.Store() == store && slices.Contains(a.Families(), family) {
				continue
			}
			own, others, err := m.removeIn(ctx, backend, family, query, a.owns)
			w.replaced, w.conflicts = append(w.replaced, own...), append(w.conflicts, others...)
			if err != nil && own == nil {
				// The store cannot be read, so it may still have what the cancelled DELs were to remove.
				for _, file := range cancelled {
					stale := slices.DeleteFunc(staleForwardsIn(file.Value.Teardown.Stale), func(f Forward) bool { return xtables.FamilyOf(f.Target.Addr()) != family })
					if len(stale) > 0 {
						own = append(own, Entry{Store: backend.Store(), Family: family, Owner: Owner{Container: RuleID(a.ID.Container)}, Forwards: stale})
					}
				}
			}
			if err != nil && own != nil {
				w.strays = append(w.strays, own...)
				logging.Failure(m.Log.WithField("store", backend.Store()), err).Warn("this pod's earlier rules could not be removed; repair or DEL will remove them")
			}
		}
	}
}

// resolveConflicts deals with other pods' rules for the same ports. In the same
// store ours are ahead of them. Between stores the kernel sets the order, so a
// dead pod's rules must go. It returns those that could not. A dead sibling's
// must go in any store, since ours may stand behind a live one that is behind them.
func (m *Manager) resolveConflicts(ctx context.Context, store Store, plans []Plan, link *PodLink, conflicts []Entry) (stuck []Entry) {
	if len(conflicts) == 0 {
		return nil
	}
	for _, plan := range plans {
		ours := IndexOf(plan.Forwards)
		for _, other := range conflicts {
			shared := ours.Overlapping(other.Forwards)
			isSibling := other.Owner.Container.Names(plan.ID.Container)
			if other.Family != plan.Family || len(shared) == 0 || isSibling && m.livesIn(other, store) {
				continue
			}
			log := m.Log.WithFields(logrus.Fields{"ports": Brief(shared), "otherContainer": other.Owner.Container, "otherStore": other.Store})
			if other.Store == store && !isSibling {
				log.Warn("another container has these ports too; this one is newer, and gets the traffic")
			} else if isSibling && !m.isDead(other) {
				log.Warn("this container has these ports on another network too, in another store; the kernel decides which gets the traffic")
			} else if dead, err := m.evict(ctx, other, link); err != nil && dead {
				logging.Failure(log, err).Warnf("a dead attachment has these ports in %s, and its rules could not be removed", other.Store)
				if other.Store != store {
					stuck = append(stuck, other)
				}
			} else if err != nil {
				logging.Failure(log, err).Warn("another container has these ports in another store, and may get the traffic")
			} else {
				log.Infof("a dead attachment had these ports in %s; its rules are gone", other.Store)
			}
		}
	}
	return stuck
}

// livesIn reports whether the entry's attachment is not known to be dead, and has its rules in the store or has moved there.
func (m *Manager) livesIn(entry Entry, store Store) bool {
	record := m.recordOwning(entry)
	return (entry.Store == store || record != nil && record.Store == store) && !m.isDead(entry)
}

// isDead reports whether the entry has a record, and the interface in that is gone.
func (m *Manager) isDead(entry Entry) bool {
	record := m.recordOwning(entry)
	return record != nil && record.Netns.Liveness(m.Host).Life == Dead
}

// evict removes an entry's rules if its pod is dead. The link is that of the pod that is being added.
func (m *Manager) evict(ctx context.Context, entry Entry, link *PodLink) (dead bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, evictionLimit)
	defer cancel()
	address, liveness := entry.Forwards[0].Target.Addr(), Liveness{Reason: "there is no record of it"}
	record := m.recordOwning(entry)
	if record != nil {
		if liveness = record.Netns.Liveness(m.Host); liveness.Life == Dead {
			m.enqueueMissedDel(ctx, record.Request.ID, record)
		}
	}
	for _, dir := range m.everyDataDir() {
		for _, pending := range dir.Teardowns().At(address, netip.Addr{}) {
			if pending.Usable() && entry.Owner.MayBe(pending.Key) {
				return true, dir.finishNow(ctx, pending)
			}
		}
	}
	if record == nil && link != nil && (slices.Contains(link.Addresses, address) || (&PodAddresses{}).Lacks(address)) {
		id := ID{Network: string(entry.Owner.Network), Container: string(entry.Owner.Container), Interface: string(entry.Owner.Interface)}
		err := m.Remove(ctx, []Observed{{ID: id, RuleOwner: entry.Owner}})[0]
		if err != nil && !errors.Is(err, state.ErrBusy) && entry.Owner.MayBe(id) {
			m.Teardowns().Enqueue(id, Teardown{Targets: []netip.Addr{address}, Stale: staleRulesOf(entry.Forwards)})
		}
		return true, err
	}
	// A teardown that this very call finished has left neither rules nor files.
	rules, err := m.backend(entry.Store).Read(ctx, entry.Family, Query{Owner: entry.Owner})
	if err != nil || !slices.ContainsFunc(rules.Entries(), Observed{RuleOwner: entry.Owner}.Owns) {
		return false, err
	}
	return false, cause.New(cause.StaleState, fmt.Sprintf("%s is not known to be dead: %s", entry.Owner, liveness.Reason)).
		WithRemedy(fmt.Sprintf("if it is, run `portmap-shim repair --remove %s`", entry.Owner.Container))
}
