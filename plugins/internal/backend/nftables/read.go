package nftables

import (
	"cmp"
	"context"
	"fmt"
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
	ctx   context.Context // that of the Read, whose rest MissingShared does on demand
	// rules are those of the chains that were read.
	rules map[string][]*netfilter.RawRule
	// enough, if set, says where the reading of a chain may stop.
	enough func(head []*netfilter.RawRule) bool

	allInstalled []hostport.InstalledRules
	// owned are by the installed rules' Ref.
	owned [][]chainRule
	// shared is nil until it is needed.
	shared *sharedState
}

type chainRule struct {
	chain string
	*netfilter.Rule
}

func (b Backend) newRuleset(ctx context.Context, table netfilter.NFT) *ruleset {
	return &ruleset{Backend: b, ctx: ctx, table: table, rules: map[string][]*netfilter.RawRule{}}
}

// Read implements hostport.Backend.
func (b Backend) Read(ctx context.Context, family xtables.Family, query hostport.Query) (hostport.Ruleset, error) {
	table, err := b.table(family, tableName).Pin()
	if err != nil {
		return nil, err
	}
	r := b.newRuleset(ctx, table)
	candidates, err := r.candidates(query)
	if err != nil {
		return nil, err
	}
	isInScope := func(rule chainRule) bool {
		protocol := hostport.Protocol(rule.Protocol)
		return rule.Target == netfilter.DNAT && (query.Ports.HasAny(protocol, rule.FirstPort, rule.LastPort) ||
			slices.Contains(query.Addresses, rule.To.Addr()))
	}
	for _, rules := range byOwner(candidates) {
		owner := hostport.Owner{Container: hostport.RuleID(rules[0].Comment)}
		if tags, ok := ownerTags(rules[0].Rule); ok {
			owner.Network = hostport.RuleID(fmt.Sprintf("#%08x", tags[0]))
			owner.Interface = hostport.RuleID(fmt.Sprintf("#%08x", tags[1]))
		}
		if !query.Selects(owner) && !slices.ContainsFunc(rules, isInScope) {
			continue
		}
		installed, err := r.readInstalled(rules)
		if err != nil {
			return nil, err
		}
		installed.Store, installed.Family, installed.Owner, installed.Ref = hostport.Nftables, family, owner, len(r.owned)
		r.allInstalled, r.owned = append(r.allInstalled, installed), append(r.owned, rules)
	}
	return r, nil
}

// load reads chains into r.rules.
func (r *ruleset) load(chains ...string) (err error) {
	for _, chain := range chains {
		if _, done := r.rules[chain]; !done && !r.table.WasAbsent() && err == nil {
			r.rules[chain], err = r.table.RawRules(r.ctx, chain, r.enough)
		}
	}
	return err
}

// candidates decodes the rules of the containers that the query may want. The
// kernel takes some 10 µs to list a rule, so it asks for no more than it must.
func (r *ruleset) candidates(query hostport.Query) (rules []chainRule, err error) {
	if query.UpToID {
		r.enough = func(head []*netfilter.RawRule) bool { return hasAllOf(head, query.ID) }
	}
	if err := r.load(hostIPChain, portsChain); err != nil {
		return nil, err
	}
	wanted := map[string]bool{}
	isSelected := func(comment string) bool { return query.Selects(hostport.Owner{Container: hostport.RuleID(comment)}) }
	for _, rule := range slices.Concat(r.rules[hostIPChain], r.rules[portsChain]) {
		if comment := rule.Comment(); isSelected(comment) || hasAnyPort(rule, query.Ports) || slices.ContainsFunc(query.Addresses, rule.MayName) {
			wanted[comment] = true
		}
	}
	// Masquerading rules by themselves take no port, so only a removal needs to find them.
	if len(wanted) == 0 && query.Addresses != nil {
		return nil, nil
	}
	if err := r.load(masqChain); err != nil {
		return nil, err
	}
	for _, chain := range []string{hostIPChain, portsChain, masqChain} {
		for _, rule := range r.rules[chain] {
			if comment := rule.Comment(); comment != "" && (wanted[comment] || chain == masqChain && isSelected(comment)) {
				rules = append(rules, chainRule{chain, new(rule.Decode())})
			}
		}
	}
	return rules, nil
}

func hasAnyPort(rule *netfilter.RawRule, ports *hostport.PortSet) bool {
	if ports == nil {
		return false
	}
	protocol, first, last := rule.Ports()
	return ports.HasAny(hostport.Protocol(protocol), first, last)
}

// hasAllOf reports whether the head of a chain has the attachment's rules, which
// stand together, and goes on beyond its container's.
func hasAllOf(head []*netfilter.RawRule, id hostport.ID) bool {
	comment := commentOf(id)
	return head[len(head)-1].Comment() != comment && slices.ContainsFunc(head, func(rule *netfilter.RawRule) bool {
		if rule.Comment() != comment {
			return false
		}
		tags, _ := ownerTags(new(rule.Decode()))
		return tags == [2]uint32{tag(id.Network), tag(id.Interface)}
	})
}

// byOwner sorts rules into attachments. Stock's do not name their network, so
// the pod's address keeps one network's from another's.
func byOwner(rules []chainRule) (groups [][]chainRule) {
	type key struct {
		container string
		tags      [2]uint32
		pod       netip.Addr
	}
	position := map[key]int{}
	for _, rule := range rules {
		k := key{container: rule.Comment}
		switch tags, ok := ownerTags(rule.Rule); {
		case ok:
			k.tags = tags
		case rule.chain == masqChain:
			k.pod = rule.Dest.Addr()
		default:
			k.pod = rule.To.Addr()
		}
		if _, seen := position[k]; !seen {
			position[k], groups = len(groups), append(groups, nil)
		}
		groups[position[k]] = append(groups[position[k]], rule)
	}
	return groups
}

func (r *ruleset) readInstalled(rules []chainRule) (installed hostport.InstalledRules, err error) {
	// Stock's rules go by the address alone. Ours need a rule that sets the label (0), or an earlier release's mark.
	var byAddress hostport.Sources
	masqueraded := map[uint32]hostport.Sources{}
	for _, rule := range rules {
		switch _, ours := ownerTags(rule.Rule); {
		case rule.Target != netfilter.Masquerade:
		case ours:
			masqueraded[rule.MarkBits] |= hostport.SourcesIn(rule.Source)
		default:
			byAddress |= hostport.SourcesIn(rule.Source)
		}
	}
	var marks []chainRule
	for _, rule := range rules {
		native := cmp.Or(rule.Native, &netfilter.Native{})
		installed.Unrecorded = installed.Unrecorded || len(native.Tags) > 2 && native.Tags[0] == unrecordedTag
		installed.Conditional = installed.Conditional || native.Conditional
		if rule.Target == netfilter.Mark || native.SetsLabel {
			marks = append(marks, rule)
		}
		if rule.Target != netfilter.DNAT || !hostport.Protocol(rule.Protocol).Valid() {
			continue
		}
		pairs := []netfilter.PortPair{{Key: rule.FirstPort, Value: rule.To.Port()}}
		if native.PortMap != "" {
			if pairs, err = r.table.Ports(r.ctx, native.PortMap); err != nil {
				return installed, err
			}
		}
		for _, pair := range pairs {
			// By the marks' ranges. Their sets are constant, and were written with the map.
			sources := byAddress
			for _, mark := range marks {
				if mark.FirstPort <= pair.Key && pair.Key <= mark.LastPort {
					sources |= hostport.SourcesIn(mark.Source) & masqueraded[mark.SetBits]
				}
			}
			installed.DNATRules = append(installed.DNATRules, hostport.DNATRule{
				Port:   hostport.Port{Protocol: hostport.Protocol(rule.Protocol), Number: pair.Key},
				HostIP: rule.Dest.Addr(), Target: netip.AddrPortFrom(rule.To.Addr(), pair.Value),
				Masquerades: sources,
			})
		}
		installed.Admitted = len(installed.DNATRules)
		marks = nil // they are the DNAT's own rule, or stand right before it
	}
	return installed, nil
}

// Installed implements hostport.Ruleset.
func (r *ruleset) Installed() []hostport.InstalledRules { return r.allInstalled }
