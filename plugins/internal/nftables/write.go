package nftables

import (
	"slices"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// Put implements hostport.Ruleset.
func (r *ruleset) Put(plan hostport.Plan, old []hostport.Entry) (hostport.Transaction, error) {
	t := r.removal(old)
	if err := r.putShared(t, plan); err != nil {
		return nil, err
	}
	var scope term
	if r.isDirect() {
		scope = destIsLocal()
	}
	ports, masquerading := podRules(plan, scope)
	if plan.Last {
		for _, rule := range ports {
			t.appendRule(portsChain, rule)
		}
	} else {
		// Rules go first so that one left by a dead pod cannot shadow them. Older
		// releases of stock left some in the chain that comes before hostports.
		chain := portsChain
		if len(r.rules[hostIPChain]) > 0 {
			chain = hostIPChain
		}
		for _, rule := range slices.Backward(ports) {
			t.insertRule(chain, rule)
		}
	}
	for _, rule := range masquerading {
		t.appendRule(masqChain, rule)
	}
	if conditions, key := plan.Conditions(); len(conditions) > 0 && ports != nil {
		return textTransaction{t, r.Program, conditions, key}, nil
	}
	return t, nil
}

// putShared declares only what is absent: declaring a chain again costs a wait
// for the kernel. Stock refills these chains on its every ADD, so they hold
// nothing that is not in stock's too.
func (r *ruleset) putShared(t *Transaction, plan hostport.Plan) error {
	gaps, err := r.missing(plan)
	if len(gaps) > 0 {
		t.addTable()
	}
	for _, gap := range gaps {
		if gap.absent {
			t.addChain(gap.chain)
		}
		for _, target := range gap.jumps {
			terms := []term{jump(target)}
			if gap.kind != "" {
				terms = []term{destIsLocal(), jump(target)}
			}
			t.appendRule(gap.name, rule{terms: terms})
		}
	}
	return err
}

// Remove implements hostport.Ruleset.
func (r *ruleset) Remove(entries []hostport.Entry) hostport.Transaction { return r.removal(entries) }

func (r *ruleset) removal(entries []hostport.Entry) *Transaction {
	t := NewTransaction(r.table)
	for _, entry := range entries {
		for _, rule := range r.owned[entry.Ref] {
			t.DeleteRule(rule.chain, rule.Handle)
		}
	}
	return t
}
