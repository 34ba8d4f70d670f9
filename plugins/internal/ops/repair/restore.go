package repair

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/node"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// awaitDels looks again after a moment if a pod may be in the middle of a DEL by stock
// portmap, which takes no lock of ours. The next plugins of the chain remove its interface.
func (p *pass) awaitDels(ctx context.Context) {
	if !p.DryRun && slices.ContainsFunc(p.inv.Attachments, func(a *inventory.AttachmentState) bool { return a.Damage.MayBeDeleting }) {
		time.Sleep(300 * time.Millisecond)
		p.inv = p.source.Snapshot(ctx)
	}
}

// restore writes again the rules that running pods have lost, with one transaction for each store and family.
func (p *pass) restore(ctx context.Context) {
	damaged := slices.DeleteFunc(slices.Clone(p.inv.Attachments), func(a *inventory.AttachmentState) bool { return !a.Damage.NeedsRestore() })
	type place struct {
		dir   *inventory.DataDir
		store hostport.Store
	}
	errs := map[*inventory.AttachmentState]error{}
	byPlace := func(a *inventory.AttachmentState) place { return place{a.Dir, a.Record.Store} }
	if groups := groupBy(damaged, byPlace); !p.DryRun {
		for _, group := range groups {
			p.restoreGroup(ctx, group, errs)
		}
		if len(groups) > 0 {
			// The rules went behind all that were not written with them. Those may be of an
			// older pod in another data folder, or of a network that a pod joined meanwhile.
			p.inv = p.source.Snapshot(ctx)
			outranked := slices.DeleteFunc(slices.Clone(p.inv.Attachments), func(a *inventory.AttachmentState) bool { return !a.Damage.Outranked })
			for _, group := range groupBy(outranked, byPlace) {
				p.restoreGroup(ctx, group, errs)
			}
		}
	}
	for _, a := range damaged {
		p.conclude(Action{Kind: Restore, Owner: a.Owner, What: rulesFor(a.Record.Request.Forwards()), Why: a.Damage.String()}, errs[a])
	}
}

// restoreGroup takes attachments of one data folder and one store. If their
// transaction fails, each network is tried by itself, since the cause may be its
// conditions or its mark chain. Pods that have no rules left may then move to the
// store that an ADD would fall back to.
func (p pass) restoreGroup(ctx context.Context, group []*inventory.AttachmentState, errs map[*inventory.AttachmentState]error) {
	store := group[0].Record.Store
	failure := p.restoreIn(ctx, store, group, errs)
	if failure == nil {
		return
	}
	networks := groupBy(group, func(a *inventory.AttachmentState) string { return a.ID.Network })
	for _, network := range networks {
		if len(networks) > 1 {
			failure = p.restoreIn(ctx, store, network, errs)
		}
		network = slices.DeleteFunc(network, func(a *inventory.AttachmentState) bool { return len(a.Forwards()) > 0 })
		if failure == nil || store == hostport.Nftables || len(network) == 0 {
			continue
		}
		facts := network[0].Dir.Node.Probe(ctx, network[0].Record.Request)
		facts.Iptables = failure
		if choice, err := node.Choose(facts); err == nil {
			choice.Log(p.source.Node.Log, facts)
			_ = p.restoreIn(ctx, choice.Store, network, errs) // errs has it
		}
	}
}

// restoreIn notes each attachment's outcome in errs, and returns the failure that they share.
func (p pass) restoreIn(ctx context.Context, store hostport.Store, damaged []*inventory.AttachmentState, errs map[*inventory.AttachmentState]error) (failure error) {
	ctx, cancel := p.limit(ctx)
	defer cancel()
	// A restoration has the damaged attachments first.
	for i, err := range damaged[0].Dir.Ports.Restore(ctx, p.inv.Restoration(store, damaged))[:len(damaged)] {
		if errs[damaged[i]] = err; err != nil && !errors.Is(err, state.ErrBusy) {
			failure = err
		}
	}
	return failure
}
