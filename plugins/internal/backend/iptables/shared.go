package iptables

import (
	"context"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/services"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// sharedChain reads a chain's rules once. An absent one has none, and is nil in r.shared.
func (r *ruleset) sharedChain(name string) []netfilter.Rule {
	if _, read := r.shared[name]; !read && r.err == nil {
		r.shared[name], r.err = r.table.Chain(r.ctx, name)
	}
	if chain := r.shared[name]; chain != nil {
		return chain.Rules
	}
	return nil
}

// MissingShared implements hostport.Ruleset.
func (r *ruleset) MissingShared(desired hostport.DesiredRules) (names []string, err error) {
	for _, rule := range sharedRules(desired) {
		if !r.has(rule) {
			names = append(names, rule.Target+" rule in "+rule.chain)
		}
	}
	if marksItself(desired.Options) && !r.masqueradeOf(desired.Mark()).present {
		names = append(names, netfilter.Masquerade+" rule in "+masqChain)
	}
	if r.serviceFilter().outdated {
		names = append(names, "current addresses in chain "+servicesChain)
	}
	return names, r.err
}

// has remembers, because a built-in chain may have thousands of rules and each pod asks.
func (r *ruleset) has(wanted sharedRule) bool {
	if _, asked := r.present[wanted]; !asked {
		r.present[wanted] = slices.ContainsFunc(r.sharedChain(wanted.chain), wanted.isMetBy)
	}
	return r.present[wanted]
}

func (r *ruleset) addShared(t *transaction, insertions []hostport.Insertion) error {
	chains := []string{dnatChain}
	var rules []sharedRule
	var marks []uint32
	for _, insertion := range insertions {
		if err := r.checkMarkChain(insertion.Options); err != nil {
			return err
		}
		for _, rule := range sharedRules(insertion.DesiredRules) {
			if !r.has(rule) && !slices.Contains(rules, rule) {
				rules = append(rules, rule)
			}
		}
		if marksItself(insertion.Options) && !slices.Contains(marks, insertion.Mark()) {
			chains = []string{dnatChain, setMarkChain, masqChain}
			marks = append(marks, insertion.Mark())
		}
	}
	for _, name := range chains {
		// -N fails if another process has won the race. A declaration would flush its work.
		if r.sharedChain(name); r.shared[name] == nil {
			t.command("-N", name)
		}
	}
	for _, rule := range rules {
		t.rule(rule.Rule, nil, rule.command, rule.chain)
	}
	r.addMasquerades(t, marks)
	return r.err
}

// masquerade is what CNI-HOSTPORT-MASQ does with one mark.
type masquerade struct {
	// end is the index of the first rule that takes every packet with the mark, or else the chain's length.
	end int
	// wide is true if that rule masquerades, as stock's does. present is true if it or one before it does.
	wide, present bool
}

func (r *ruleset) masqueradeOf(mark uint32) (m masquerade) {
	for _, rule := range r.sharedChain(masqChain) {
		masquerades := rule.Target == netfilter.Masquerade
		m.present = m.present || masquerades && rule.MarkBits == mark
		if rule.Match == (netfilter.Match{MarkBits: mark}) && (masquerades || rule.Target == netfilter.Return) {
			m.wide = masquerades
			break
		}
		m.end++
	}
	return m
}

// addMasquerades puts our rules for each mark ahead of a wide one. That stays, since stock would only add it again.
func (r *ruleset) addMasquerades(t *transaction, marks []uint32) {
	behind := map[int][]conditionalRule{}
	for _, mark := range marks {
		if m := r.masqueradeOf(mark); m.wide || !m.present {
			behind[m.end] = append(behind[m.end], masqueradeRules(mark)...)
		}
	}
	r.insert(t, masqChain, len(r.sharedChain(masqChain)), behind)
}

// NarrowMasquerades returns the change that keeps the rules of stock, or of an earlier release, from masquerading
// other programs' marks; nil if none is needed. An ADD makes it too. Such rules fail no pod, so they are not missing.
func (b Backend) NarrowMasquerades(ctx context.Context, family xtables.Family) (hostport.Transaction, error) {
	table, err := b.Table(ctx, family, natTable)
	if err != nil {
		return nil, err
	}
	r := b.newRuleset(ctx, table, family)
	var marks []uint32
	for _, rule := range r.sharedChain(masqChain) {
		if rule.MarkBits != 0 && r.masqueradeOf(rule.MarkBits).wide && !slices.Contains(marks, rule.MarkBits) {
			marks = append(marks, rule.MarkBits)
		}
	}
	if marks == nil {
		return nil, r.err
	}
	t := &transaction{Backend: b, family: family, table: natTable, snat: true}
	r.addMasquerades(t, marks)
	return t, nil
}

// serviceFilter is the state of the chain that keeps host ports off Services' addresses.
type serviceFilter struct {
	addresses                    services.Addresses
	exists, jumpsFirst, outdated bool
}

func (r *ruleset) serviceFilter() *serviceFilter {
	if r.services != nil {
		return r.services
	}
	f, links := &serviceFilter{}, services.Links
	// kube-proxy's own ACCEPT comes before our rules, and lets host ports follow the node's addresses at once.
	if shielded, _ := r.table.Has("KUBE-SERVICES"); shielded {
		links = slices.DeleteFunc(slices.Clone(links), func(link string) bool { return link == services.KubeProxyLink })
	}
	rules := r.sharedChain(servicesChain)
	if r.err == nil {
		f.addresses, r.err = services.Observe(r.family, links)
	}
	for _, rule := range r.sharedChain(dnatChain) {
		if f.jumpsFirst = rule.Target == servicesChain; f.jumpsFirst || isJump(rule) {
			break
		}
	}
	f.exists = r.shared[servicesChain] != nil
	f.outdated = !f.addresses.AreMetBy(rules) || len(rules) > 0 && !f.jumpsFirst
	r.services = f
	return f
}

// renew must come after the pods' jumps, whose numbers its own would shift.
func (f *serviceFilter) renew(t *transaction) {
	if !f.outdated {
		return
	}
	t.emptyChain(servicesChain, f.exists)
	for _, rule := range f.addresses.Rules() {
		t.rule(rule, nil, "-A", servicesChain)
	}
	if !f.jumpsFirst {
		t.command("-I", dnatChain, "-j", servicesChain)
	}
}
