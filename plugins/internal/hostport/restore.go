package hostport

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/portmap-shim/portmap-shim/plugins/internal/sandbox"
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

// IsZero reports whether nothing is wrong.
func (d Damage) IsZero() bool { return d.Fault == "" && !d.Outranked }

func (d Damage) String() string { return cmp.Or(d.Fault, "an older pod's rules are ahead of its own") }

// examine reads the kernel through m. The survey gives the other pods' ages.
func (s *Survey) examine(ctx context.Context, m *Manager, h *Holding) (damage Damage, err error) {
	if h.Verdict.Life != sandbox.Alive || h.Record.Outcome != Added || m.backend(h.Record.Store) == nil || m.State.Busy(h.ID.Lock()) {
		return Damage{}, nil
	}
	for _, plan := range h.Record.Request.Plans() {
		fault, err := m.faultIn(ctx, plan)
		if err != nil {
			return Damage{}, err
		}
		rules, err := m.backend(h.Record.Store).Read(ctx, plan.Family, Query{ID: h.ID, Ports: plan.Mappings.ports()})
		if err != nil {
			return Damage{}, err
		}
		older, outranked := s.olderRivals(h, plan, rules.Entries())
		// Rules that were gone go back behind everything, where they can take no
		// port from a newer pod, even one that is being added right now.
		plan.Last = !older
		if fault != "" || outranked {
			damage.rewrite = append(damage.rewrite, plan)
		}
		if link := localhostLink(plan); fault == "" && link != "" {
			guards, err := m.backend(h.Record.Store).Guards(ctx)
			if err != nil {
				return Damage{}, err
			}
			if !guards.Has(link) {
				fault = "no loopback guard on " + link
			}
		}
		if fault != "" && damage.Fault == "" {
			damage.Fault = fmt.Sprintf("its %s rules are not as wanted: %s", plan.Family, fault)
		}
		damage.Outranked = damage.Outranked || outranked
	}
	return damage, nil
}

// olderRivals reports whether a pod with an older record has one of the plan's
// ports, and whether such a pod is ahead. A rival with no record may be newer,
// and then nothing may be moved past it.
func (s *Survey) olderRivals(h *Holding, plan Plan, entries []Entry) (older, ahead bool) {
	ours, passed := indexOf(plan.Forwards), false
	for _, entry := range entries {
		if h.selects(entry) {
			passed = true
			continue
		}
		if !slices.ContainsFunc(entry.Forwards, ours.contests) {
			continue
		}
		i := slices.IndexFunc(s.Holdings, func(other *Holding) bool { return other.Record != nil && other.selects(entry) })
		if i < 0 {
			return false, false
		}
		if s.Holdings[i].Record.Time.Before(h.Record.Time) {
			older, ahead = true, ahead || !passed
		}
	}
	return older, ahead && passed
}

// Restore mends what Examine found. It returns state.ErrBusy if the attachment
// has changed since, or is changing.
func (s *Survey) Restore(ctx context.Context, h *Holding) error {
	m := h.manager
	unlock, err := h.claim()
	if err != nil {
		return err
	}
	defer unlock()
	// A DEL marks itself before it waits for the lock, and drops the record before it lets go.
	if len(m.teardowns().Overlapping(h.ID)) > 0 {
		return state.ErrBusy
	}
	damage, err := s.examine(ctx, m, h)
	if err != nil || damage.IsZero() {
		return cmp.Or(err, state.ErrBusy)
	}
	if err := m.mend(ctx, h, m.backend(h.Record.Store), damage.rewrite); err != nil {
		return m.move(ctx, h, err)
	}
	return nil
}

func (m *Manager) mend(ctx context.Context, h *Holding, backend Backend, rewrite []Plan) error {
	var w written
	for _, plan := range rewrite {
		if err := m.write(ctx, backend, plan, &w); err != nil {
			return err
		}
		// Flows that began without the rules would pass them by. A rival's are right as they are.
		plan.Forwards = slices.Clone(plan.Forwards)
		if plan.Last {
			plan.Forwards = slices.DeleteFunc(plan.Forwards, indexOf(forwardsOf(w.rivals)).contests)
		}
		m.purgeFlows([]Plan{plan}, nil)
	}
	for _, plan := range h.Record.Request.Plans() {
		if err := m.openLocalhost(ctx, backend, plan); err != nil {
			return err
		}
	}
	return nil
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

// Strays are a live pod's entries that its last ADD could not remove: those in
// another store than its record names, while that one has rules too.
func (h *Holding) Strays() []Entry {
	inPlace := func(e Entry) bool { return e.Store == h.Record.Store }
	if h.Verdict.Life != sandbox.Alive || !slices.ContainsFunc(h.Entries, inPlace) {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(h.Entries), inPlace)
}

// RemoveStrays removes what Strays returns.
func (h *Holding) RemoveStrays(ctx context.Context) error {
	m := h.manager
	unlock, err := h.claim()
	if err != nil {
		return err
	}
	defer unlock()
	removed, err := m.removeFrom(ctx, m.Backends, Query{ID: h.ID}, func(e Entry) bool { return e.Store != h.Record.Store && h.selects(e) })
	m.purgeFlows(h.Record.Request.Plans(), removed)
	return err
}
