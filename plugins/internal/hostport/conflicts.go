package hostport

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
)

// evictionLimit is the most that an ADD spends on removing one dead pod's rules.
const evictionLimit = 2 * time.Second

// cleanOtherStores goes through the stores and families that an ADD did not write
// to. It removes the attachment's earlier rules there, and notes conflicts.
func (m *Manager) cleanOtherStores(ctx context.Context, store Store, a Attachment, w *written) {
	query := Query{ID: a.ID, Ports: a.Mappings.ports()}
	for _, backend := range m.Backends {
		for _, family := range xtables.Families() {
			if backend.Store() == store && slices.Contains(a.Families(), family) {
				continue
			}
			own, others, err := m.removeIn(ctx, backend, family, query, a.owns)
			w.replaced, w.conflicts = append(w.replaced, own...), append(w.conflicts, others...)
			if err != nil && own != nil {
				logging.Failure(m.Log.WithField("store", backend.Store()), err).Warn("this pod's earlier rules could not be removed; repair or DEL will remove them")
			}
		}
	}
}

// resolveConflicts deals with other pods' rules for the same ports. In the same
// store ours are ahead of them. Between stores the kernel sets the order, so a
// dead pod's rules must go.
func (m *Manager) resolveConflicts(ctx context.Context, store Store, plans []Plan, netns NetnsIdentity, conflicts []Entry) {
	if len(conflicts) == 0 {
		return
	}
	for _, plan := range plans {
		ours := IndexOf(plan.Forwards)
		for _, other := range conflicts {
			shared := ours.Overlapping(other.Forwards)
			if other.Family != plan.Family || len(shared) == 0 || other.Owner.Container.Names(plan.ID.Container) {
				continue
			}
			log := m.Log.WithFields(logrus.Fields{"ports": Brief(shared), "otherContainer": other.Owner.Container, "otherStore": other.Store})
			if other.Store == store {
				log.Warn("another container has these ports too; this one is newer, and gets the traffic")
			} else if err := m.evict(ctx, other, netns.Link); err != nil {
				logging.Failure(log, err).Warn("another container has these ports in another store, and may get the traffic")
			} else {
				log.Info("a dead container had these ports in another store; its rules are gone")
			}
		}
	}
}

// evict removes an entry's rules if its pod is dead. The link is that of the pod that is being added.
func (m *Manager) evict(ctx context.Context, entry Entry, link *PodLink) error {
	ctx, cancel := context.WithTimeout(ctx, evictionLimit)
	defer cancel()
	for _, pending := range m.Teardowns().List(entry.Owner.mayBeIn) {
		if pending.Usable() && entry.Owner.MayBe(pending.Key) {
			return m.Teardowns().Finish(ctx, pending)
		}
	}
	liveness := Liveness{Reason: "there is no record of it"}
	if record := m.recordOwning(entry); record != nil {
		if liveness = record.Netns.Liveness(m.Host); liveness.Life == Dead {
			return m.Remove(ctx, []Observed{{ID: record.Request.ID, Record: record}})[0]
		}
	} else if address := entry.Forwards[0].Target.Addr(); link != nil && (slices.Contains(link.Addresses, address) || (&PodAddresses{}).Lacks(address)) {
		id := ID{Container: string(entry.Owner.Container)}
		return m.Remove(ctx, []Observed{{ID: id, RuleOwner: entry.Owner}})[0]
	}
	// A teardown that this very call finished has left neither rules nor files.
	rules, err := m.backend(entry.Store).Read(ctx, entry.Family, Query{Owner: entry.Owner})
	if err != nil || !slices.ContainsFunc(rules.Entries(), Observed{RuleOwner: entry.Owner}.Owns) {
		return err
	}
	return cause.New(cause.StaleState, fmt.Sprintf("%s is not known to be dead: %s", entry.Owner, liveness.Reason)).
		WithRemedy(fmt.Sprintf("if it is, run `portmap-shim repair --remove %s`", entry.Owner.Container))
}
