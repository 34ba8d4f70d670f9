package iptables

import (
	"context"
	"slices"
	"strings"

	"github.com/coreos/go-iptables/iptables"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/nftables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// Guards are in the raw table, because nat does not see untracked packets.
const (
	guardTable   = "raw"
	guardChain   = "PREROUTING"
	guardComment = "portmap-shim loopback guard"
)

// guardRules drop what route_localnet would let in: packets for the node's
// loopback services, and packets that claim to come from them.
func guardRules(link string) []netfilter.Rule {
	return []netfilter.Rule{
		{Match: netfilter.Match{In: link, Source: hostport.Loopback}, Comment: guardComment, Target: netfilter.Drop},
		{Match: netfilter.Match{In: link, Dest: hostport.Loopback}, Comment: guardComment, Target: netfilter.Drop},
	}
}

type guards struct {
	Backend
	table netfilter.Table
	rules []netfilter.Rule
	// first has the index of the first rule with each match. `nft -f` without a flush doubles them.
	first map[netfilter.Match]int
}

// Guards implements hostport.Backend.
func (b Backend) Guards(ctx context.Context) (hostport.Guards, error) {
	table, err := b.Table(ctx, xtables.IPv4, guardTable)
	if err != nil {
		return nil, err
	}
	g := guards{Backend: b, table: table, first: map[netfilter.Match]int{}}
	chain, err := table.Chain(ctx, guardChain)
	if chain == nil {
		return g, err
	}
	all := map[netfilter.Match]bool{}
	for _, rule := range chain.Rules {
		all[rule.Match] = all[rule.Match] || rule.Target == netfilter.Drop
	}
	for _, rule := range chain.Rules {
		pair := guardRules(rule.In)
		if rule.Target != netfilter.Drop || rule.Match != pair[0].Match && rule.Match != pair[1].Match {
			continue
		}
		// `nft list` leaves the comment out, so a ruleset that it saved has only the pair's shape to go by.
		saved := b.Mode == xtables.NFT && rule.Comment == "" && all[pair[0].Match] && all[pair[1].Match] &&
			rule.In != "" && !strings.HasSuffix(rule.In, "+")
		if rule.Comment == guardComment || saved {
			if _, seen := g.first[rule.Match]; !seen {
				g.first[rule.Match] = len(g.rules)
			}
			g.rules = append(g.rules, rule)
		}
	}
	return g, err
}

func (g guards) missing(link string) []netfilter.Rule {
	return slices.DeleteFunc(guardRules(link), func(rule netfilter.Rule) bool {
		_, found := g.first[rule.Match]
		return found
	})
}

func (g guards) Has(link string) bool { return len(g.missing(link)) == 0 }

func (g guards) Add(links []string, exists func(string) bool) hostport.Transaction {
	t := &transaction{Backend: g.Backend, family: xtables.IPv4, table: guardTable}
	direct, hasHandles := g.table.(netfilter.NFT)
	removal := nftables.NewTransaction(direct)
	for i, rule := range g.rules {
		switch {
		case g.first[rule.Match] == i && exists(rule.In):
		case hasHandles:
			removal.DeleteRule(guardChain, rule.Handle)
		default:
			t.rule(rule, nil, "-D", guardChain)
		}
	}
	onlyInserts := t.text == nil
	for _, link := range links {
		for _, rule := range g.missing(link) {
			t.rule(rule, nil, "-I", guardChain)
		}
	}
	if onlyInserts && len(links) == 1 && t.err == nil {
		return nftables.AddThenRemove(guardInsertion{t}, removal)
	}
	return nftables.AddThenRemove(t, removal)
}

// guardInsertion adds one interface's rules through go-iptables, which runs a
// process for each. Anything larger goes through iptables-restore.
type guardInsertion struct{ *transaction }

func (g guardInsertion) Commit(ctx context.Context) error {
	left := parseListing(string(g.text))
	return g.explain(ctx, xtables.Result{}, g.Finder.WithIPTables(ctx, g.Mode, g.family, func(handle *iptables.IPTables) error {
		for ; len(left) > 0; left = left[1:] {
			if err := handle.Insert(guardTable, guardChain, 1, left[0][2:]...); err != nil {
				return err
			}
		}
		return nil
	}))
}
