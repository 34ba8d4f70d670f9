package repair

import (
	"context"
	"net/netip"
	"slices"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
)

// repairFences raises the fences that a firewall reload took, and lifts those that have no stale rule behind them.
func (p pass) repairFences(ctx context.Context) {
	owners := map[netip.Addr]inventory.Owner{}
	var addresses []netip.Addr
	for _, a := range p.inv.Attachments {
		stale := a.Damage.Strays
		if a.Pending != nil {
			stale = a.Entries
		}
		for _, f := range hostport.ForwardsOf(stale) {
			if _, seen := owners[f.Target.Addr()]; !seen {
				owners[f.Target.Addr()], addresses = a.Owner, append(addresses, f.Target.Addr())
			}
		}
	}
	update := p.source.Dirs[0].Ports.RepairFences
	if p.DryRun {
		update = p.source.Dirs[0].Ports.OutdatedFences
	}
	ctx, cancel := p.limit(ctx)
	defer cancel()
	for _, fence := range update(ctx, addresses) {
		action := Action{Kind: Restore, Owner: owners[fence.Address], What: "the fence for " + fence.Address.String(), Why: "stale rules lead to that address"}
		if fence.Lifted {
			action.Kind, action.Why = Remove, "no teardown is pending for that address"
		}
		p.conclude(action, fence.Err)
	}
}

// finish tries the pending teardowns of host ports again.
func (p pass) finish(ctx context.Context) {
	var pending []*inventory.AttachmentState
	for _, a := range p.inv.Attachments {
		switch {
		case a.Pending == nil:
		case a.Pending.Value.Node.IsElsewhere() && slices.Contains(p.forceRemove, a.Owner.Container):
			p.do(ctx, Action{Kind: Discard, Owner: a.Owner, What: "the teardown", Why: "--remove names it"}, func(context.Context) error {
				a.Dir.Ports.Teardowns().Discard(a.Pending)
				return nil
			})
		default:
			pending = append(pending, a)
		}
	}
	var errs map[*inventory.AttachmentState]error
	if !p.DryRun {
		ctx, cancel := p.limit(ctx)
		defer cancel()
		errs = finishTogether(ctx, pending)
	}
	for _, a := range pending {
		p.conclude(Action{Kind: Finish, Owner: a.Owner, What: "the teardown", Why: inventory.PendingFor(a.Pending.Value.Since)}, errs[a])
	}
}

func finishTogether(ctx context.Context, pending []*inventory.AttachmentState) map[*inventory.AttachmentState]error {
	errs := map[*inventory.AttachmentState]error{}
	for _, group := range groupBy(pending, func(a *inventory.AttachmentState) *inventory.DataDir { return a.Dir }) {
		var files []*hostport.PendingTeardown
		for _, a := range group {
			files = append(files, a.Pending)
		}
		for i, err := range group[0].Dir.Ports.FinishAll(ctx, files) {
			errs[group[i]] = err
		}
	}
	return errs
}
