package nftables

import (
	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/services"
)

// servicesChain keeps host ports off Services' addresses. The jump to it heads hostip_hostports, which every packet
// meets first and which stock never refills.
const servicesChain = "ipvs_services"

// serviceFilter is the state of servicesChain.
type serviceFilter struct {
	addresses services.Addresses
	// jumps are the handles of the jumps to it.
	jumps                        []uint64
	exists, jumpsFirst, outdated bool
}

func (r *ruleset) readServiceFilter() (f serviceFilter, err error) {
	for i, rule := range r.rules[hostIPChain] {
		if rule.Comment() == "" && rule.Decode().Target == servicesChain {
			f.jumps = append(f.jumps, rule.Handle)
			f.jumpsFirst = f.jumpsFirst || i == 0
		}
	}
	if f.addresses, err = services.Observe(r.table.Family, services.Links); err != nil {
		return f, err
	}
	chain, err := r.table.Chain(r.ctx, servicesChain)
	var rules []netfilter.Rule
	if f.exists = chain != nil; f.exists {
		rules = chain.Rules
	}
	f.outdated = !f.addresses.AreMetBy(rules) || len(rules) > 0 && !f.jumpsFirst
	return f, err
}

// renew must come after the pods' rules, so that its jump ends up ahead of them.
func (f serviceFilter) renew(t *Transaction) {
	if !f.outdated {
		return
	}
	var rules []rule
	for _, wanted := range f.addresses.Rules() {
		match, verdict := destIn(wanted.Dest), accept
		if !wanted.Dest.IsValid() {
			match = destIsLocal // the base chains of stock 1.7 let in any address
		}
		if wanted.Target == netfilter.Return {
			verdict = returnToCaller
		}
		rules = append(rules, ruleOf(match, verdict))
	}
	t.writeChain(chain{name: servicesChain}, f.exists, rules...)
	if !f.jumpsFirst {
		t.insertRule(hostIPChain, 0, ruleOf(jump(servicesChain)))
	}
}
