package nftables

import (
	"context"
	"net/netip"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// ruleset is one family's table.
type ruleset struct {
	Backend
	table netfilter.NFT
	// rules are by chain. An empty chain is not among them.
	rules map[string][]*netfilter.Rule

	entries []hostport.Entry
	// owned are by the entries' Ref.
	owned [][]chainRule
}

type chainRule struct {
	chain string
	*netfilter.Rule
}

// Read implements hostport.Backend.
func (b Backend) Read(ctx context.Context, family xtables.Family, query hostport.Query) (hostport.Ruleset, error) {
	r := &ruleset{Backend: b, table: b.table(family)}
	var err error
	if r.rules, err = r.table.Rules(ctx); err != nil {
		return nil, err
	}
	for _, rules := range r.byOwner() {
		owner := ownerIn(rules[0].Rule)
		if !query.Selects(owner) && !slices.ContainsFunc(rules, func(rule chainRule) bool {
			return rule.Target == netfilter.DNAT && query.Ports.HasAny(hostport.Protocol(rule.Protocol), rule.FirstPort, rule.LastPort)
		}) {
			continue
		}
		entry, err := r.readEntry(ctx, rules)
		if err != nil {
			return nil, err
		}
		entry.Store, entry.Family, entry.Owner, entry.Ref = hostport.Nftables, family, owner, len(r.owned)
		r.entries, r.owned = append(r.entries, entry), append(r.owned, rules)
	}
	return r, nil
}

// byOwner sorts the rules that have a comment into attachments. Stock's do not
// name their network, so the pod's address keeps one network's from another's.
func (r *ruleset) byOwner() (groups [][]chainRule) {
	type key struct {
		hostport.Owner
		pod netip.Addr
	}
	position := map[key]int{}
	for _, chain := range []string{hostIPChain, portsChain, masqChain} {
		for _, rule := range r.rules[chain] {
			k := key{Owner: ownerIn(rule)}
			switch {
			case k.Container == "":
				continue
			case k.Network != "":
			case chain == masqChain:
				k.pod = rule.Dest.Addr()
			default:
				k.pod = rule.To.Addr()
			}
			if _, seen := position[k]; !seen {
				position[k], groups = len(groups), append(groups, nil)
			}
			groups[position[k]] = append(groups[position[k]], chainRule{chain, rule})
		}
	}
	return groups
}

func (r *ruleset) readEntry(ctx context.Context, rules []chainRule) (entry hostport.Entry, err error) {
	// The sources that are masqueraded, by the mark that they need. Stock's rules need none.
	masqueraded := map[uint32]hostport.Sources{}
	for _, rule := range rules {
		if rule.Target == netfilter.Masquerade {
			masqueraded[rule.MarkBits] |= hostport.SourcesIn(rule.Source)
		}
	}
	var marks []chainRule
	for _, rule := range rules {
		entry.Conditional = entry.Conditional || rule.Native != nil && rule.Native.Conditional
		if rule.Target == netfilter.Mark {
			marks = append(marks, rule)
		}
		if rule.Target != netfilter.DNAT || !hostport.Protocol(rule.Protocol).Valid() {
			continue
		}
		pairs := []netfilter.PortPair{{Key: rule.FirstPort, Value: rule.To.Port()}}
		if rule.Native != nil && rule.Native.PortMap != "" {
			if pairs, err = r.table.Ports(ctx, rule.Native.PortMap); err != nil {
				return entry, err
			}
		}
		for _, pair := range pairs {
			entry.Forwards = append(entry.Forwards, hostport.Forward{
				Port:   hostport.Port{Protocol: hostport.Protocol(rule.Protocol), Number: pair.Key},
				HostIP: rule.Dest.Addr(), Target: netip.AddrPortFrom(rule.To.Addr(), pair.Value),
				Masquerades: masqueraded[0] | markedSources(marks, masqueraded, pair.Key),
			})
		}
		marks = nil // they stand right before the DNAT that they are for
	}
	return entry, nil
}

// markedSources goes by the marks' ranges. Their sets are constant, and were
// written with the map.
func markedSources(marks []chainRule, masqueraded map[uint32]hostport.Sources, port uint16) (sources hostport.Sources) {
	for _, mark := range marks {
		if mark.FirstPort <= port && port <= mark.LastPort {
			sources |= hostport.SourcesIn(mark.Source) & masqueraded[mark.SetBits]
		}
	}
	return sources
}

// Entries implements hostport.Ruleset.
func (r *ruleset) Entries() []hostport.Entry { return r.entries }

// MissingShared implements hostport.Ruleset.
func (r *ruleset) MissingShared(plan hostport.Plan) (names []string, err error) {
	missing, err := r.missing(plan)
	for _, shared := range missing {
		if shared.absent {
			names = append(names, "chain "+shared.name)
		}
		for _, target := range shared.jumps {
			names = append(names, "jump to "+target+" in "+shared.name)
		}
	}
	return names, err
}

// missingChain is a shared chain that is absent or lacks jumps, with just those jumps.
type missingChain struct {
	sharedChain
	absent bool
}

func (r *ruleset) missing(plan hostport.Plan) (missing []missingChain, err error) {
	if len(plan.Forwards) == 0 {
		return nil, nil
	}
	direct := r.isDirect()
	for _, shared := range sharedChains {
		if shared.name == masqChain && !plan.Options.SNAT || shared.name != masqChain && direct {
			continue
		}
		g := missingChain{sharedChain: shared}
		g.jumps = slices.DeleteFunc(slices.Clone(shared.jumps), func(target string) bool { return r.jumps(shared.name, target) })
		if len(r.rules[shared.name]) == 0 && !r.jumps(allChain, shared.name) {
			exists, err := r.table.Has(shared.name)
			if err != nil {
				return nil, err
			}
			g.absent = !exists
		}
		if g.absent || len(g.jumps) > 0 {
			missing = append(missing, g)
		}
	}
	return missing, nil
}

// isDirect reports whether the base chains jump straight to hostports, as those of
// stock 1.7 do. They let in traffic to any address, local or not.
func (r *ruleset) isDirect() bool {
	return r.jumps("prerouting", portsChain) && r.jumps("output", portsChain)
}

func (r *ruleset) jumps(from, to string) bool {
	return slices.ContainsFunc(r.rules[from], func(rule *netfilter.Rule) bool { return rule.Target == to })
}
