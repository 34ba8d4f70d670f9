package repair

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/chained"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// restoreChained writes again the rules of bridge, ptp and firewall that running pods have lost.
func (r *Repair) restoreChained(ctx context.Context) error {
	missing, err := r.MissingChained(ctx)
	// A plugin that is not wrapped leaves no sign of its DEL but the rules that it removed.
	missing = slices.DeleteFunc(missing, func(rules inventory.ChainedRules) bool { return r.Spare[rules.ID] })
	if len(missing) == 0 {
		return err
	}
	report := func(all []inventory.ChainedRules, err error) {
		for _, rules := range all {
			r.conclude(Action{Kind: Restore, Owner: rules.Owner, What: rules.String(), Why: "they are missing"}, err)
		}
	}
	if r.DryRun {
		report(missing, nil)
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, r.Node.Settings.TeardownTimeout)
	defer cancel()
	unlock, err := r.Ports.State.Lock(ctx, state.ChainedLock)
	if err != nil {
		report(missing, err)
		return nil
	}
	defer unlock()

	for mode, group := range r.byMode(ctx, missing) {
		err := chained.Restore(ctx, r.Node, mode, inventory.RulesIn(group))
		// No lock keeps these plugins' DELs out, and one may have passed just before the write.
		time.Sleep(delGrace)
		running, deleted := r.StillRunning(group)
		report(running, err)
		for _, rules := range deleted {
			if err := chained.Remove(ctx, r.Node, rules.Rules); err != nil {
				r.conclude(Action{
					Kind: Remove, Owner: rules.Owner, What: rules.String(), Why: "it was deleted while they were restored",
				}, err)
			}
		}
	}
	return nil
}

// byMode groups rules by the iptables that their plugin's DEL will run: the wrapper's, or else the one on the PATH.
func (r *Repair) byMode(ctx context.Context, all []inventory.ChainedRules) map[xtables.Mode][]inventory.ChainedRules {
	plain := sync.OnceValue(func() xtables.Mode {
		binary, _ := r.PlainIptables(ctx)
		return binary.Mode
	})
	groups := map[xtables.Mode][]inventory.ChainedRules{}
	for _, rules := range all {
		mode := rules.Mode
		if !rules.Wrapped {
			mode = plain()
		}
		if mode == "" {
			mode = r.Node.Mode(ctx).Mode
		}
		groups[mode] = append(groups[mode], rules)
	}
	return groups
}
