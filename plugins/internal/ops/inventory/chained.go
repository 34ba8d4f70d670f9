package inventory

import (
	"bytes"
	"context"
	"os"
	"path/filepath"
	"slices"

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
	for _, cached := range inv.source.cache() {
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
	var deleting map[string]bool
	_ = inv.source.Node.Host.Do(func() error { // a host that cannot be entered has no cache either
		deleting = runningDels()
		return nil
	})
	for _, rules := range all {
		if _, runs := inv.RunningPod(rules.cached); runs && !deleting[rules.ID.Container] {
			running = append(running, rules)
		} else {
			others = append(others, rules)
		}
	}
	return running, others
}

// runningDels returns the containers for which some plugin's DEL is running. A plugin
// that is not wrapped leaves no other sign, and may come before ours in the chain.
func runningDels() map[string]bool {
	containers := map[string]bool{}
	files, _ := filepath.Glob("/proc/[0-9]*/environ")
	for _, file := range files {
		text, _ := os.ReadFile(file)
		variables := bytes.Split(text, []byte{0})
		if !slices.ContainsFunc(variables, func(v []byte) bool { return string(v) == "CNI_COMMAND=DEL" }) {
			continue
		}
		for _, variable := range variables {
			if id, ok := bytes.CutPrefix(variable, []byte("CNI_CONTAINERID=")); ok {
				containers[string(id)] = true
			}
		}
	}
	return containers
}
