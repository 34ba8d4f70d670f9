package nftables

import (
	"context"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// guardChain comes before conntrack, because nat does not see untracked packets.
var guardChain = chain{"loopback_guard", "filter", "prerouting", unix.NF_INET_PRE_ROUTING, -300}

// guardMatches drop what route_localnet would let in: packets for the node's
// loopback services, and packets that claim to come from them.
func guardMatches(link string) []netfilter.Match {
	return []netfilter.Match{{In: link, Dest: hostport.Loopback}, {In: link, Source: hostport.Loopback}}
}

type guards struct {
	table netfilter.NFT
	// chain is nil if it does not exist.
	chain *netfilter.Chain
}

// Guards implements hostport.Backend.
func (b Backend) Guards(ctx context.Context) (hostport.Guards, error) {
	table := b.table(xtables.IPv4)
	chain, err := table.Chain(ctx, guardChain.name)
	return guards{table, chain}, err
}

func (g guards) rules() []netfilter.Rule {
	if g.chain == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(g.chain.Rules), func(rule netfilter.Rule) bool {
		return rule.Target != netfilter.Drop || !slices.Contains(guardMatches(rule.In), rule.Match)
	})
}

func (g guards) missing(link string) []netfilter.Match {
	return slices.DeleteFunc(guardMatches(link), func(match netfilter.Match) bool {
		return slices.ContainsFunc(g.rules(), func(rule netfilter.Rule) bool { return rule.Match == match })
	})
}

func (g guards) Has(link string) bool { return len(g.missing(link)) == 0 }

func (g guards) Add(links []string, exists func(string) bool) hostport.Transaction {
	t := NewTransaction(g.table)
	if g.chain == nil {
		t.addTable()
		t.addChain(guardChain)
	}
	for _, rule := range g.rules() {
		if !exists(rule.In) {
			t.DeleteRule(guardChain.name, rule.Handle)
		}
	}
	for _, link := range links {
		for _, match := range g.missing(link) {
			t.appendRule(guardChain.name, rule{clauses: []clause{inputInterface(link), sourceIn(match.Source), destIn(match.Dest), drop()}})
		}
	}
	return t
}
