package nftables

import (
	"slices"

	"github.com/mdlayher/netlink"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// Apply implements hostport.Ruleset.
func (r *ruleset) Apply(change hostport.Change) (hostport.Transaction, error) {
	t := NewTransaction(r.table)
	for _, entry := range change.Remove {
		for _, rule := range r.owned[entry.Ref] {
			t.DeleteRule(rule.chain, rule.Handle)
		}
	}
	if err := r.addShared(t, change.Insert); err != nil {
		return nil, err
	}
	var scope clause
	if r.isDirect() {
		scope = destIsLocal()
	}
	// Older releases of stock left rules in the chain that comes before hostports.
	first := portsChain
	if len(r.rules[hostIPChain]) > 0 {
		first = hostIPChain
	}
	var result hostport.Transaction = t
	var inReverse []func()
	for _, insertion := range change.Insert {
		ports, masquerading := podRules(insertion.Plan, scope)
		for _, rule := range masquerading {
			t.appendRule(masqChain, rule)
		}
		for _, rule := range ports {
			switch anchor := r.lastRuleOf(insertion.Behind); {
			case insertion.Last:
				t.appendRule(portsChain, rule)
			case anchor != nil:
				inReverse = append(inReverse, func() { t.addRule("add rule", netlink.Append, anchor.chain, anchor.Handle, rule) })
			default:
				inReverse = append(inReverse, func() { t.insertRule(first, rule) })
			}
		}
		if conditions, key := insertion.Conditions(); len(conditions) > 0 && ports != nil {
			result = textTransaction{t, r.Program, conditions, key}
		}
	}
	for _, insert := range slices.Backward(inReverse) {
		insert()
	}
	return result, nil
}

// lastRuleOf returns nil if there is no entry, or it has only masquerading rules.
func (r *ruleset) lastRuleOf(entry *hostport.Entry) *chainRule {
	if entry != nil {
		for _, rule := range slices.Backward(r.owned[entry.Ref]) {
			if rule.chain != masqChain {
				return &rule
			}
		}
	}
	return nil
}

// addShared declares only what is absent: declaring a chain again costs a wait
// for the kernel. Stock refills these chains on its every ADD, so they hold
// nothing that is not in stock's too.
func (r *ruleset) addShared(t *Transaction, insertions []hostport.Insertion) error {
	var widest hostport.Plan
	for _, insertion := range insertions {
		if len(insertion.Forwards) > 0 && !widest.Options.SNAT {
			widest = insertion.Plan
		}
	}
	missing, err := r.missing(widest)
	if len(missing) > 0 {
		t.addTable()
	}
	for _, shared := range missing {
		if shared.absent {
			t.addChain(shared.chain)
		}
		for _, target := range shared.jumps {
			clauses := []clause{jump(target)}
			if shared.kind != "" {
				clauses = []clause{destIsLocal(), jump(target)}
			}
			t.appendRule(shared.name, rule{clauses: clauses})
		}
	}
	return err
}
