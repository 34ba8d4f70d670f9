package hostport

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/x/retry"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Restoration is rules of running pods that must be written again in one store.
type Restoration struct {
	Store Store
	// Attachments all have a record.
	Attachments []Observed
	// Groups are the plans to write. Plans that share a port are in one group, the winner first.
	Groups [][]Plan
	// Yielding are the owners of other rules that must not stay ahead of these.
	// Anybody else may be a newer pod, even one that is being added right now.
	Yielding map[Owner]bool
}

// Restore writes one transaction for each family, and then serves 127.0.0.1.
// It returns an outcome for each attachment.
func (m *Manager) Restore(ctx context.Context, r Restoration) []error {
	b := m.lockUnchanged(r.Attachments)
	defer b.unlock()
	locked := map[ID]bool{}
	var plans []Plan
	for i, o := range r.Attachments {
		if m.Deleting(o.ID) {
			b.errs[i] = state.ErrBusy
		}
		if locked[o.ID] = b.errs[i] == nil; locked[o.ID] {
			plans = append(plans, o.Record.Request.Plans()...)
		}
	}

	backend := m.backend(r.Store)
	var err error
	for _, family := range xtables.Families() {
		var groups [][]Plan
		for _, group := range r.Groups {
			group = slices.DeleteFunc(slices.Clone(group), func(plan Plan) bool { return plan.Family != family || !locked[plan.ID] })
			if len(group) > 0 {
				groups = append(groups, group)
			}
		}
		if groups != nil {
			err = errors.Join(err, m.rewrite(ctx, backend, groups, r.Yielding))
		}
	}
	if err == nil {
		err = m.ServeOnLocalhost(LocalhostLinks(plans))
	}
	for i, o := range r.Attachments {
		if b.errs[i] = cmp.Or(b.errs[i], err); b.errs[i] == nil && (o.Record.Store != r.Store || o.Record.FromCache) {
			// The rules of a pod from the cache are ours from now on.
			record := *o.Record
			record.Store = r.Store
			_ = m.records().Put(o.ID, record) // it logs
		}
	}
	return b.errs
}

// rewrite replaces the rules of groups that are all in one family.
func (m *Manager) rewrite(ctx context.Context, backend Backend, groups [][]Plan, yielding map[Owner]bool) (err error) {
	plans := slices.Concat(groups...)
	nodeLock := nodeLock{dir: m.State}
	defer nodeLock.release()
	var failures failures
	var places *placement
	for range retry.Attempts(ctx) {
		var rules Ruleset
		if rules, err = readForWriting(ctx, &nodeLock, backend, Query{All: true}, plans...); err != nil {
			return err
		}
		// A later read may show the order that a lost race left.
		if places == nil {
			places = newPlacement(groups, yielding, rules.Entries())
		}
		var transaction Transaction
		if transaction, err = rules.Prepare(places.change(rules.Entries())); err != nil {
			return err
		}
		if err = m.commit(ctx, backend, transaction); err == nil {
			nodeLock.release()
			err = m.settle(ctx, backend, plans, places)
		}
		if !failures.worthRetrying(transaction, err) {
			break
		}
	}
	return err
}

// settle reads restored rules back, and removes the flows that began without them or under another order.
func (m *Manager) settle(ctx context.Context, backend Backend, plans []Plan, places *placement) error {
	rules, err := backend.Read(ctx, plans[0].Family, Query{All: true})
	if err != nil {
		return err
	}
	entries := rules.Entries()
	own := map[ID][]Entry{}
	for i, id := range ownersAmong(plans, entries) {
		own[id] = append(own[id], entries[i])
	}
	for _, plan := range plans {
		if err := plan.verify(backend, rules, own[plan.ID]); err != nil {
			return err
		}
	}
	// A pod that was added between the read and the commit may have been passed.
	if !places.holdsIn(entries) {
		return cause.Wrap(cause.LockTimeout, netfilter.ErrChanged)
	}
	m.purgeFlows([]Plan{{Family: plans[0].Family, Forwards: effectiveForwards(entries, plans)}}, nil)
	return nil
}

func forwardsIn(plans []Plan) (forwards []Forward) {
	for _, plan := range plans {
		forwards = append(forwards, plan.Forwards...)
	}
	return forwards
}

// effectiveForwards returns the entries' forwards for the plans' ports, in the order in which they match.
func effectiveForwards(entries []Entry, plans []Plan) []Forward {
	var ports PortSet
	for _, f := range forwardsIn(plans) {
		ports.Add(f.Port)
	}
	return slices.DeleteFunc(slices.Clone(ForwardsOf(entries)), func(f Forward) bool { return !ports.Has(f.Port) })
}
