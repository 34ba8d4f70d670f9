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
	// exists is true if the chain does.
	exists bool
	rules  []netfilter.Rule
	// first has the handle of the first rule with each match. `nft -f` without a flush doubles them.
	first map[netfilter.Match]uint64
}

// Guards implements hostport.Backend.
func (b Backend) Guards(ctx context.Context) (hostport.Guards, error) {
	table, err := b.table(xtables.IPv4).Pin()
	if err != nil {
		return nil, err
	}
	chain, err := table.Chain(ctx, guardChain.name)
	g := guards{table: table, exists: chain != nil, first: map[netfilter.Match]uint64{}}
	if chain != nil {
		for _, rule := range slices.Backward(chain.Rules) {
			if rule.Target == netfilter.Drop && slices.Contains(guardMatches(rule.In), rule.Match) {
				g.rules, g.first[rule.Match] = append(g.rules, rule), rule.Handle
			}
		}
	}
	return g, err
}

func (g guards) missing(link string) []netfilter.Match {
	return slices.DeleteFunc(guardMatches(link), func(match netfilter.Match) bool { return g.first[match] != 0 })
}

func (g guards) Has(link string) bool { return len(g.missing(link)) == 0 }

func (g guards) Add(links []string, exists func(string) bool) hostport.Transaction {
	t := NewTransaction(g.table)
	if !g.exists {
		t.addTable()
		t.addChain(guardChain)
	}
	for _, rule := range g.rules {
		if g.first[rule.Match] != rule.Handle || !exists(rule.In) {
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
