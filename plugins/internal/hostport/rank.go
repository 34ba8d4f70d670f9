package hostport

import (
	"context"
	"errors"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// rank gets a pod ahead of older ones by sending those to the back. Moving it
// to the front instead would put it ahead of newer pods too.
func (s *Survey) rank(ctx context.Context, h *Holding, plan Plan) error {
	m := h.manager
	backend := m.backend(h.Record.Store)
	rules, err := backend.Read(ctx, plan.Family, Query{All: true})
	if err != nil {
		return err
	}
	touched := slices.Clone(plan.Mappings)
	for _, older := range s.inTheWayOf(h, rules.Entries()) {
		if err := older.sendBack(ctx, plan.Family); err != nil && !errors.Is(err, state.ErrBusy) {
			return err
		}
		touched = append(touched, older.Record.Request.Mappings...)
	}

	// Flows that began without the rules, or under another order, would pass them by.
	ports := touched.ports()
	if rules, err = backend.Read(ctx, plan.Family, Query{Ports: ports}); err != nil {
		return err
	}
	plan.Forwards = slices.DeleteFunc(slices.Clone(forwardsOf(rules.Entries())), func(f Forward) bool { return !ports.Has(f.Port) })
	m.purgeFlows([]Plan{plan}, nil)
	return nil
}

// sendBack rewrites the holding's rules of a family, behind all others.
func (h *Holding) sendBack(ctx context.Context, family xtables.Family) error {
	unlock, err := h.claimToWrite()
	if err != nil {
		return err
	}
	defer unlock()
	for _, plan := range h.Record.Request.Plans() {
		if plan.Last = true; plan.Family == family {
			return h.manager.write(ctx, h.manager.backend(h.Record.Store), plan, &written{})
		}
	}
	return nil
}

// rivalsIn returns the entries that contest the holding's ports, from before and
// from behind its own. The entries are one ruleset's.
func (h *Holding) rivalsIn(entries []Entry) (ahead, behind []Entry) {
	own := slices.IndexFunc(entries, h.selects)
	if own < 0 {
		return nil, nil
	}
	ours := indexOf(entries[own].Forwards)
	for i, entry := range entries {
		switch {
		case !slices.ContainsFunc(entry.Forwards, ours.contests) || h.selects(entry):
		case i < own:
			ahead = append(ahead, entry)
		default:
			behind = append(behind, entry)
		}
	}
	return ahead, behind
}

// leads reports whether the holding has rules, and rivals only behind them.
func (h *Holding) leads(entries []Entry) bool {
	ahead, behind := h.rivalsIn(entries)
	return ahead == nil && behind != nil
}

// inTheWayOf returns the older pods that must go to the back, in that order, for
// h to get its ports and for each of them to keep its own.
//
// There are none if one would fall behind rules that cannot follow it: those of a
// dead pod, or of one with no record and so no age.
func (s *Survey) inTheWayOf(h *Holding, entries []Entry) (movers []*Holding) {
	due, _ := h.rivalsIn(entries)
	if due == nil {
		return nil
	}
	pinned := func(e Entry) bool {
		return !slices.ContainsFunc(s.Holdings, func(owner *Holding) bool { return owner.canRewrite(e) })
	}
	for _, older := range slices.Backward(s.Holdings[:slices.Index(s.Holdings, h)]) {
		if !slices.ContainsFunc(due, older.canRewrite) {
			continue
		}
		ahead, behind := older.rivalsIn(entries)
		if slices.ContainsFunc(behind, pinned) {
			return nil
		}
		movers, due = append(movers, older), slices.Concat(due, ahead, behind)
	}
	return movers
}

// canRewrite reports whether the entry is the holding's, and its record says what it should be.
func (h *Holding) canRewrite(entry Entry) bool {
	return h.Record != nil && h.Record.Outcome == Added && h.Record.Store == entry.Store && h.Verdict.Life != Dead && h.selects(entry)
}
