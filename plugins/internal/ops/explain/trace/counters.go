package trace

import (
	"context"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
)

// LegacyTable names one of iptables-legacy's tables.
type LegacyTable struct {
	Family netfilter.Family
	Name   string
}

// Snapshot is every legacy table at one moment.
type Snapshot map[LegacyTable]netfilter.LegacyCounters

// TakeSnapshot has no rules for a table that cannot be read, which then go unnamed.
func TakeSnapshot(ctx context.Context) Snapshot {
	s := Snapshot{}
	for _, family := range xtables.Families() {
		names, _ := netfilter.LegacyTables(family)
		for _, name := range names {
			s[LegacyTable{family, name}], _ = netfilter.ReadLegacyCounters(ctx, family, name)
		}
	}
	return s
}

// Matched returns the rules of a legacy chain that counted a packet during the connection.
// That need not be the traced one. The chain's policy comes last.
func (c *Connection) Matched(table LegacyTable, chain string) (matched []netfilter.Detail) {
	before, after := c.before[table].Chain(chain), c.after[table].Chain(chain)
	if len(before) != len(after) {
		return nil // the chain was changed meanwhile
	}
	for i, rule := range after {
		if rule.Packets > before[i].Packets {
			matched = append(matched, rule)
		}
	}
	return matched
}
