package hostport

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Damage is what is wrong with a live pod's rules.
type Damage struct {
	// Fault is empty if nothing is.
	Fault string
	// Outranked is true if an older pod's rules are ahead of them.
	Outranked bool

	rewrite []Plan
}

// Examine compares a live pod's record with the kernel as the survey saw it.
func (s *Survey) Examine(ctx context.Context, h *Holding) (Damage, error) {
	damage, err := s.examine(ctx, s.still, h)
	if damage.IsZero() {
		return damage, err
	}
	// Its ADD or its DEL may have come in the middle of the survey.
	if damage, err = s.examine(ctx, h.manager, h); !h.isCurrent() {
		return Damage{}, nil
	}
	return damage, err
}

// NeedsRules reports whether rules are gone, other than a guard.
func (d Damage) NeedsRules() bool { return len(d.rewrite) > 0 }

// IsZero reports whether nothing is wrong.
func (d Damage) IsZero() bool { return d.Fault == "" && !d.Outranked }

func (d Damage) String() string { return cmp.Or(d.Fault, "an older pod's rules are ahead of its own") }

// examine reads the kernel through m. The survey gives the other pods' ages.
func (s *Survey) examine(ctx context.Context, m *Manager, h *Holding) (damage Damage, err error) {
	if h.Verdict.Life != Alive || h.Record.Outcome != Added || m.backend(h.Record.Store) == nil || m.State.Busy(h.ID.Lock()) {
		return Damage{}, nil
	}
	for _, plan := range h.Record.Request.Plans() {
		_, fault, err := m.faultIn(ctx, plan)
		if err != nil {
			return Damage{}, err
		}
		rules, err := m.backend(h.Record.Store).Read(ctx, plan.Family, Query{All: true})
		if err != nil {
			return Damage{}, err
		}
		if fault != "" {
			// Rules that were gone go back behind everything, where they can take no
			// port from a newer pod, even one that is being added right now.
			plan.Last = !h.leads(rules.Entries())
			damage.rewrite = append(damage.rewrite, plan)
		} else if fault, err = m.guardFault(ctx, h.Record, plan); err != nil {
			return Damage{}, err
		}
		if fault != "" && damage.Fault == "" {
			damage.Fault = fmt.Sprintf("its %s rules are not as wanted: %s", plan.Family, fault)
		}
		damage.Outranked = damage.Outranked || len(s.inTheWayOf(h, rules.Entries())) > 0
	}
	return damage, nil
}

// Restore mends what Examine found. It returns state.ErrBusy if the attachment
// has changed since, or is changing.
func (s *Survey) Restore(ctx context.Context, h *Holding) error {
	if err := s.rewrite(ctx, h); err != nil {
		return err
	}
	for _, plan := range h.Record.Request.Plans() {
		if err := s.rank(ctx, h, plan); err != nil {
			return err
		}
	}
	return nil
}

func (s *Survey) rewrite(ctx context.Context, h *Holding) error {
	m := h.manager
	unlock, err := h.claimToWrite()
	if err != nil {
		return err
	}
	defer unlock()
	damage, err := s.examine(ctx, m, h)
	if err != nil || damage.IsZero() {
		return cmp.Or(err, state.ErrBusy)
	}
	if err := m.mend(ctx, h, m.backend(h.Record.Store), damage.rewrite); err != nil {
		return m.move(ctx, h, err)
	}
	return nil
}

// claimToWrite is claim for work that would bring a deleted pod's rules back.
func (h *Holding) claimToWrite() (unlock func(), err error) {
	if unlock, err = h.claim(); err != nil {
		return nil, err
	}
	// A DEL marks itself before it waits for the lock, and drops the record before it lets go.
	if len(h.manager.teardowns().Overlapping(h.ID)) > 0 {
		unlock()
		return nil, state.ErrBusy
	}
	return unlock, nil
}

func (m *Manager) mend(ctx context.Context, h *Holding, backend Backend, rewrite []Plan) error {
	for _, plan := range rewrite {
		if err := m.write(ctx, backend, plan, &written{}); err != nil {
			return err
		}
	}
	_, err := m.openLocalhost(ctx, backend, h.Record.Request.Plans())
	return err
}

// move puts a pod's rules where an ADD would, after their own store has failed.
func (m *Manager) move(ctx context.Context, h *Holding, failure error) error {
	if len(h.Forwards()) > 0 {
		return failure
	}
	store, err := m.Choose(ctx, h.Record.Request, &Failure{h.Record.Store, failure})
	if err != nil {
		return err
	}
	plans := h.Record.Request.Plans()
	for i := range plans {
		plans[i].Last = true
	}
	if err := m.mend(ctx, h, m.backend(store), plans); err != nil {
		return err
	}
	h.Record.Store = store
	m.records().Put(h.ID, *h.Record)
	return nil
}

// Strays are a live pod's entries that its last ADD could not remove: those of a
// family in which it has no address, and those in another store than its record
// names, once that one has the family's rules or needs none.
func (h *Holding) Strays() []Entry {
	if h.Verdict.Life != Alive || h.Record.Outcome != Added {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(h.Entries), func(e Entry) bool { return !h.isStray(e) })
}

func (h *Holding) isStray(entry Entry) bool {
	inPlace := func(e Entry) bool { return e.Store == h.Record.Store && e.Family == entry.Family }
	hasPorts := slices.ContainsFunc(h.Record.Request.Mappings, func(m Mapping) bool { return m.In(entry.Family) })
	return !slices.Contains(h.Record.Request.Families(), entry.Family) || !inPlace(entry) && (!hasPorts || slices.ContainsFunc(h.Entries, inPlace))
}

// RemoveStrays removes what Strays returns.
func (h *Holding) RemoveStrays(ctx context.Context) error {
	m := h.manager
	unlock, err := h.claim()
	if err != nil {
		return err
	}
	defer unlock()
	removed, err := m.removeFrom(ctx, m.Backends, Query{ID: h.ID}, func(e Entry) bool { return h.selects(e) && h.isStray(e) })
	m.purgeFlows(h.Record.Request.Plans(), removed)
	return err
}
