package nftables

import (
	"slices"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// Prepare implements hostport.Ruleset.
func (r *ruleset) Prepare(change hostport.Change) (hostport.Transaction, error) {
	t, removal := NewTransaction(r.table), NewTransaction(r.table)
	text := textTransaction{Transaction: t, program: r.Program}
	for _, insertion := range change.Insert {
		if conditions, key := insertion.Conditions(); len(conditions) > 0 && len(insertion.DNATRules) > 0 {
			text.conditions, text.key = conditions, key
		}
	}
	// The nft program would not tie our handles to a generation, so it gets none to delete.
	if text.conditions == nil {
		removal = t
	}
	for _, installed := range change.Remove {
		for _, rule := range r.owned[installed.Ref] {
			removal.DeleteRule(rule.chain, rule.Handle)
		}
	}
	if err := r.addPods(t, change.Insert); err != nil {
		return nil, err
	}
	if text.conditions == nil {
		return t, nil
	}
	return TwoSteps{text, removal}, nil
}

func (r *ruleset) addPods(t *Transaction, insertions []hostport.Insertion) error {
	insertions = slices.DeleteFunc(slices.Clone(insertions), func(i hostport.Insertion) bool { return len(i.DNATRules) == 0 })
	if len(insertions) == 0 {
		return nil
	}
	shared, err := r.sharedState()
	if err != nil {
		return err
	}
	shared.addChains(t, slices.ContainsFunc(insertions, func(i hostport.Insertion) bool { return i.Options.SNAT }))
	var scope clause
	if shared.direct {
		scope = destIsLocal
	}
	// Older releases of stock left rules in the chain that comes before hostports.
	first := portsChain
	var head uint64
	if len(r.rules[hostIPChain]) > len(shared.services.jumps) {
		first = hostIPChain
		if shared.services.jumpsFirst {
			head = shared.services.jumps[0]
		}
	}
	var inserts []func()
	for _, insertion := range insertions {
		ports, masquerading := podRules(insertion.DesiredRules, scope)
		for _, rule := range masquerading {
			// At the head, where the read-back finds them without listing every other pod's.
			inserts = append(inserts, func() { t.insertRule(masqChain, 0, rule) })
		}
		chain, behind := first, head
		if anchor := r.lastRuleOf(insertion.Behind); anchor != nil {
			chain, behind = anchor.chain, anchor.Handle
		}
		for _, rule := range ports {
			if insertion.Last {
				t.appendRule(portsChain, rule)
			} else {
				inserts = append(inserts, func() { t.insertRule(chain, behind, rule) })
			}
		}
	}
	// In reverse, since each goes ahead of those that were inserted at its place before.
	for _, insert := range slices.Backward(inserts) {
		insert()
	}
	shared.services.renew(t)
	return nil
}

// lastRuleOf returns nil if there are no rules, or only masquerading ones.
func (r *ruleset) lastRuleOf(installed *hostport.InstalledRules) *chainRule {
	if installed != nil {
		for _, rule := range slices.Backward(r.owned[installed.Ref]) {
			if rule.chain != masqChain {
				return &rule
			}
		}
	}
	return nil
}
