package nftables

import (
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// sharedState is how the chains that all pods need stand in a ruleset.
type sharedState struct {
	// direct is true if the base chains jump straight to hostports, as those of
	// stock 1.7 do. They let in traffic to any address, local or not.
	direct bool
	// incomplete are the chains that are absent or lack jumps, with just those jumps.
	incomplete []sharedChain
	services   serviceFilter
}

// MissingShared implements hostport.Ruleset.
func (r *ruleset) MissingShared(desired hostport.DesiredRules) (names []string, err error) {
	if len(desired.DNATRules) == 0 {
		return nil, nil
	}
	shared, err := r.sharedState()
	if err != nil {
		return nil, err
	}
	for _, c := range shared.needed(desired.Options.SNAT) {
		if c.absent {
			names = append(names, "chain "+c.name)
		}
		for _, target := range c.jumps {
			names = append(names, "jump to "+target+" in "+c.name)
		}
	}
	if shared.services.outdated {
		names = append(names, "current addresses in chain "+servicesChain)
	}
	return names, nil
}

func (r *ruleset) sharedState() (*sharedState, error) {
	if r.shared != nil {
		return r.shared, nil
	}
	if err := r.load("prerouting", "output", allChain); err != nil {
		return nil, err
	}
	s := &sharedState{direct: r.jumps("prerouting", portsChain) && r.jumps("output", portsChain)}
	for _, c := range sharedChains {
		if c.name != masqChain && s.direct {
			continue
		}
		c.jumps = slices.DeleteFunc(slices.Clone(c.jumps), func(target string) bool { return r.jumps(c.name, target) })
		if len(r.rules[c.name]) == 0 && !r.jumps(allChain, c.name) {
			exists, err := r.table.Has(c.name)
			if err != nil {
				return nil, err
			}
			c.absent = !exists
		}
		if c.absent || len(c.jumps) > 0 {
			s.incomplete = append(s.incomplete, c)
		}
	}
	var err error
	if s.services, err = r.readServiceFilter(); err != nil {
		return nil, err
	}
	r.shared = s
	return s, nil
}

func (r *ruleset) jumps(from, to string) bool {
	return slices.ContainsFunc(r.rules[from], func(rule *netfilter.RawRule) bool { return rule.Decode().Target == to })
}

func (s *sharedState) needed(snat bool) []sharedChain {
	return slices.DeleteFunc(slices.Clone(s.incomplete), func(c sharedChain) bool { return c.name == masqChain && !snat })
}

// addChains declares only what is absent: declaring a chain again costs a wait
// for the kernel. Stock refills these chains on its every ADD, so they hold
// nothing that is not in stock's too.
func (s *sharedState) addChains(t *Transaction, snat bool) {
	for i, c := range s.needed(snat) {
		if i == 0 {
			t.addTable()
		}
		if c.absent {
			t.addChain(c.chain)
		}
		for _, target := range c.jumps {
			var scope clause
			if c.kind != "" {
				scope = destIsLocal
			}
			t.appendRule(c.name, ruleOf(scope, jump(target)))
		}
	}
}
