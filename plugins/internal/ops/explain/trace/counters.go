package trace

import (
	"context"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
)

type tableID struct {
	family netfilter.Family
	name   string
}

// snapshot is every legacy table at one moment.
type snapshot map[tableID]netfilter.LegacyCounters

// takeSnapshot leaves out a table that cannot be read, whose rules then go unnamed.
func takeSnapshot(ctx context.Context) snapshot {
	s := snapshot{}
	for _, family := range []netfilter.Family{netfilter.IPv4, netfilter.IPv6} {
		names, _ := netfilter.LegacyTables(family)
		for _, name := range names {
			if counters, err := netfilter.ReadLegacyCounters(ctx, family, name); err == nil {
				s[tableID{family, name}] = counters
			}
		}
	}
	return s
}

// Counters are iptables-legacy's, just before and just after a connection.
type Counters struct{ before, after snapshot }

// Matched returns the rules of a legacy chain that counted a packet in between,
// which need not be the traced one. The chain's policy comes last.
func (c Counters) Matched(family netfilter.Family, table, chain string) (matched []netfilter.Detail) {
	before, after := c.before[tableID{family, table}].Chain(chain), c.after[tableID{family, table}].Chain(chain)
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
