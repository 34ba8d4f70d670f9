package inventory

import (
	"context"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/chained"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
	"github.com/portmap-shim/portmap-shim/plugins/internal/reconcile"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// ChainedRules are the rules of bridge, ptp or firewall for one pod.
type ChainedRules struct {
	chained.Rules
	Owner Owner
	// runs looks anew whether the pod runs, with no DEL begun.
	runs func(*reconcile.Cache) bool
}

// allChained goes by what the wrapper saw. The runtime's cache adds the pods that the wrapper did not see,
// though it cannot tell of a bridge that another plugin ran, as flannel does.
func (s *Source) allChained() (all []ChainedRules) {
	seen := map[state.Key]bool{}
	for _, file := range s.Wrapper().Living() {
		if file.Value.Rules == nil {
			continue
		}
		seen[file.Key] = true
		runs := func(*reconcile.Cache) bool {
			return s.Wrapper().Added(file.Key, file.Delegate) && file.Value.Netns.Liveness(s.Node.Host).Life == pod.Alive
		}
		all = append(all, ChainedRules{file.Value.Rules.Of(file.Key), ownerNamed(file.Key, file.Value.Pod), runs})
	}
	for _, cached := range s.Ports.ReadCache().All {
		runs := func(cache *reconcile.Cache) bool { return cache.Link(cached) != nil }
		for _, rules := range chained.RulesOf(cached) {
			key := rules.ID
			if key.Delegate = rules.Plugin; !seen[key] {
				all = append(all, ChainedRules{rules, ownerNamed(rules.ID, cached.Pod), runs})
			}
		}
	}
	return all
}

// MissingChained returns those that running pods have lost. It reads the kernel anew.
func (s *Source) MissingChained(ctx context.Context) ([]ChainedRules, error) {
	all := s.allChained()
	isMissing, err := chained.Missing(ctx, s.Node, RulesIn(all))
	var missing []ChainedRules
	for i, rules := range all {
		if isMissing[i] {
			missing = append(missing, rules)
		}
	}
	running, _ := s.StillRunning(missing)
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
func (s *Source) StillRunning(all []ChainedRules) (running, others []ChainedRules) {
	if len(all) == 0 {
		return nil, nil
	}
	cache := s.Ports.ReadCache()
	for _, rules := range all {
		if rules.runs(cache) {
			running = append(running, rules)
		} else {
			others = append(others, rules)
		}
	}
	return running, others
}
