package iptables

import (
	"context"
	"slices"

	"github.com/coreos/go-iptables/iptables"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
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
	rules []netfilter.Rule
}

// Guards implements hostport.Backend.
func (b Backend) Guards(ctx context.Context) (hostport.Guards, error) {
	table, err := b.Table(ctx, xtables.IPv4, guardTable)
	if err != nil {
		return nil, err
	}
	chain, err := table.Chain(ctx, guardChain)
	g := guards{Backend: b}
	if chain != nil {
		for _, rule := range chain.Rules {
			if rule.Handle = 0; slices.Contains(guardRules(rule.In), rule) {
				g.rules = append(g.rules, rule)
			}
		}
	}
	return g, err
}

func (g guards) missing(link string) []netfilter.Rule {
	return slices.DeleteFunc(guardRules(link), func(rule netfilter.Rule) bool { return slices.Contains(g.rules, rule) })
}

func (g guards) Has(link string) bool { return len(g.missing(link)) == 0 }

func (g guards) Add(links []string, exists func(string) bool) hostport.Transaction {
	t := &transaction{Backend: g.Backend, family: xtables.IPv4, table: guardTable}
	for _, rule := range g.rules {
		if !exists(rule.In) {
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
		return guardInsertion{t}
	}
	return t
}

// guardInsertion adds one interface's rules through go-iptables, which runs a
// process for each. Anything larger goes through iptables-restore.
type guardInsertion struct{ *transaction }

func (g guardInsertion) Commit(ctx context.Context) error {
	left := parseListing(string(g.text))
	return g.Finder.WithIPTables(ctx, g.Mode, g.family, func(handle *iptables.IPTables) error {
		for ; len(left) > 0; left = left[1:] {
			if err := handle.Insert(guardTable, guardChain, 1, left[0][2:]...); err != nil {
				return err
			}
		}
		return nil
	})
}
