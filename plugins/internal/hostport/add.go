package hostport

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// undoLimit is the time that a failed ADD gets, beyond its own, to take back what it wrote.
const undoLimit = 500 * time.Millisecond

// written is what writing an attachment to a store met there.
type written struct {
	store Store
	// replaced were the attachment's own entries; rivals may have its ports.
	replaced, rivals []Entry
	// changed is true once a transaction was committed.
	changed bool
	// guarded is the interface that has a loopback guard for the attachment.
	guarded string
	// stranded is why the rules of a failed write could not be taken back.
	stranded error
}

// Add makes the kernel forward the attachment's ports, in place of any that it
// had, and ahead of any other pod's. It returns the store that it used.
func (m *Manager) Add(ctx context.Context, a Attachment, pod NetnsIdentity) (Store, error) {
	if len(a.Mappings) == 0 || len(a.Addresses) == 0 {
		m.addNothing(ctx, a)
		return "", nil
	}
	plans := a.Plans()
	w, err := m.addLocked(ctx, a, plans, pod)
	if err != nil {
		return "", err
	}
	m.teardowns().CatchUp(ctx, func(_ ID, t Teardown) state.Urgency {
		if t.concerns(a) {
			return state.Urgent
		}
		return state.Routine
	})
	m.settleRivals(ctx, plans, w)
	m.purgeFlows(plans, w.replaced)
	return w.store, nil
}

// addNothing is the ADD of most pods. It must not be slowed by others' trouble,
// but neither may an old rule send traffic to its address.
func (m *Manager) addNothing(ctx context.Context, a Attachment) {
	if m.record(a.ID) != nil {
		m.teardowns().Mark(a.ID, Teardown{Request: a})
	}
	m.teardowns().CatchUp(xtables.WithoutWaiting(ctx), func(id ID, t Teardown) state.Urgency {
		if id.Overlaps(a.ID) || t.concerns(a) {
			return state.Urgent
		}
		return state.Skip
	})
}

func (m *Manager) addLocked(ctx context.Context, a Attachment, plans []Plan, pod NetnsIdentity) (written, error) {
	marks := m.teardowns().Overlapping(a.ID)
	unlock, err := m.State.Lock(ctx, a.ID.Lock())
	if err != nil {
		return written{}, err
	}
	defer unlock()
	store, err := m.Choose(ctx, a, nil)
	if err != nil {
		return written{}, err
	}

	// The record comes first, so that a killed ADD's rules have an owner to judge.
	earlier, record := m.record(a.ID), Record{Request: a, Sandbox: pod, Time: time.Now().UTC(), Uptime: uptime(), Outcome: Adding}
	m.records().Put(a.ID, record)
	w, err := m.writeSomewhere(ctx, store, a, plans)
	if err != nil {
		// Only now: the teardown would also take the rules that another store accepted.
		if w.stranded != nil {
			m.teardowns().Mark(a.ID, Teardown{Request: a})
			logging.Failure(m.Log, w.stranded).Warn("the rules of a failed ADD could not be removed; a later call will")
		}
		if earlier != nil && !w.changed {
			m.records().Put(a.ID, *earlier)
		} else {
			m.records().Delete(a.ID)
		}
		return w, err
	}
	m.teardowns().Cancel(marks)
	record.Outcome, record.Store, record.Guarded = Added, w.store, w.guarded
	m.records().Put(a.ID, record)
	m.lookElsewhere(ctx, a, &w)
	return w, nil
}

// writeSomewhere writes to the store or, if that cannot, to the next choice.
func (m *Manager) writeSomewhere(ctx context.Context, store Store, a Attachment, plans []Plan) (written, error) {
	w, err := m.writeWhole(ctx, m.backend(store), a, plans)
	if err == nil || ctx.Err() != nil {
		return w, err
	}
	if store, err = m.Choose(ctx, a, &Failure{store, err}); err != nil {
		return w, err
	}
	second, err := m.writeWhole(ctx, m.backend(store), a, plans)
	second.changed, second.stranded = second.changed || w.changed, cmp.Or(w.stranded, second.stranded)
	return second, err
}

// writeWhole writes every plan, or leaves nothing new.
func (m *Manager) writeWhole(ctx context.Context, backend Backend, a Attachment, plans []Plan) (written, error) {
	w := written{store: backend.Store()}
	var err error
	for _, plan := range plans {
		if err = m.write(ctx, backend, plan, &w); err != nil {
			break
		}
	}
	if err == nil {
		w.guarded, err = m.openLocalhost(ctx, backend, plans)
	}
	// A command that was killed at the deadline may have committed all the same.
	if err != nil && (w.changed || len(w.replaced) == 0) {
		w.stranded = m.undo(ctx, backend, a)
	}
	return w, err
}

// write holds the node lock only if shared chains have to be made.
func (m *Manager) write(ctx context.Context, backend Backend, plan Plan, w *written) error {
	var own, others []Entry
	var unlock func()
	release := func() {
		if unlock != nil {
			unlock()
			unlock = nil
		}
	}
	defer release()
	query := Query{ID: plan.ID, Ports: plan.Mappings.ports()}
	err := m.change(ctx, backend, plan.Family, query, func(rules Ruleset) (Transaction, error) {
		own, others = split(rules.Entries(), plan.Attachment)
		switch lacks, err := rules.MissingShared(plan); {
		case err != nil:
			return nil, err
		case len(lacks) == 0:
			release()
		case unlock == nil:
			if unlock, err = m.State.Lock(ctx, state.NodeLock); err != nil {
				return nil, err
			}
			return nil, errReadAgain // whoever held it may have made them
		}
		return rules.Apply(Change{own, []Insertion{{Plan: plan, Last: plan.Last}}})
	})
	w.replaced, w.rivals, w.changed = append(w.replaced, own...), append(w.rivals, others...), w.changed || err == nil
	return err
}

func (m *Manager) undo(ctx context.Context, backend Backend, a Attachment) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), undoLimit)
	defer cancel()
	_, err := m.removeFrom(ctx, []Backend{backend}, Query{ID: a.ID}, func(e Entry) bool { return e.belongsTo(a) })
	return err
}

// lookElsewhere goes through the stores and families that were not written to.
// It removes the attachment's earlier rules there, and notes its rivals.
func (m *Manager) lookElsewhere(ctx context.Context, a Attachment, w *written) {
	query := Query{ID: a.ID, Ports: a.Mappings.ports()}
	for _, backend := range m.Backends {
		for _, family := range xtables.Families() {
			if backend.Store() == w.store && slices.Contains(a.Families(), family) {
				continue
			}
			var others []Entry
			old, err := m.removeIn(ctx, backend, family, query, func(e Entry) bool {
				own := e.belongsTo(a)
				if !own && !slices.ContainsFunc(others, func(seen Entry) bool { return seen.Owner == e.Owner }) {
					others = append(others, e)
				}
				return own
			})
			w.replaced, w.rivals = append(w.replaced, old...), append(w.rivals, others...)
			if err != nil && old != nil {
				logging.Failure(m.Log.WithField("store", backend.Store()), err).Warn("this pod's earlier rules could not be removed; repair or DEL will")
			}
		}
	}
}

// settleRivals deals with other pods' rules for the same ports. In the same
// store ours are ahead of them. Between stores the kernel's order is not ours to
// set, so a dead owner's rules must go.
func (m *Manager) settleRivals(ctx context.Context, plans []Plan, w written) {
	for _, plan := range plans {
		var ours index
		for _, rival := range w.rivals {
			if rival.Family != plan.Family {
				continue
			}
			if ours == nil {
				ours = indexOf(plan.Forwards)
			}
			contested := ours.contested(rival.Forwards)
			if len(contested) == 0 {
				continue
			}
			log := m.Log.WithFields(logrus.Fields{"ports": Brief(contested), "otherContainer": rival.Owner.Container, "otherStore": rival.Store})
			if rival.Store == w.store {
				log.Warn("another container has these ports too; this one is newer, and gets the traffic")
			} else if err := m.evict(ctx, rival); err != nil {
				logging.Failure(log, err).Warn("another container has these ports in another store, and may get the traffic")
			} else {
				log.Info("a dead container had these ports in another store; its rules are gone")
			}
		}
	}
}
