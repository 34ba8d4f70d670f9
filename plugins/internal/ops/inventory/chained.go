package inventory

import (
	"context"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/chained"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
)

// ChainedRules are the rules of bridge, ptp or firewall for a pod in the runtime's cache.
type ChainedRules struct {
	chained.Rules
	Owner  Owner
	cached netconf.CachedAttachment
}

// MissingChained returns those that running pods have lost. It reads the kernel anew.
func (inv *Inventory) MissingChained(ctx context.Context) ([]ChainedRules, error) {
	var all []ChainedRules
	for _, cached := range inv.source.cache().All {
		for _, rules := range chained.RulesOf(cached) {
			all = append(all, ChainedRules{rules, ownerNamed(rules.ID, cached.Pod), cached})
		}
	}
	isMissing, err := chained.Missing(ctx, inv.source.Node, RulesIn(all))
	var missing []ChainedRules
	for i, rules := range all {
		if isMissing[i] {
			missing = append(missing, rules)
		}
	}
	running, _ := inv.StillRunning(missing)
	return running, err
}

// RulesIn drops the owners.
func RulesIn(all []ChainedRules) (rules []chained.Rules) {
	for _, r := range all {
		rules = append(rules, r.Rules)
	}
	return rules
}

// StillRunning parts the rules of pods that run now from those of pods that are gone or being deleted.
func (inv *Inventory) StillRunning(all []ChainedRules) (running, others []ChainedRules) {
	if len(all) == 0 {
		return nil, nil
	}
	cache := inv.source.Ports.ReadCache()
	for _, rules := range all {
		if cache.Link(rules.cached) != nil && !netconf.CachedAt(inv.source.Node.Host, rules.cached.ID()).IsZero() {
			running = append(running, rules)
		} else {
			others = append(others, rules)
		}
	}
	return running, others
}
