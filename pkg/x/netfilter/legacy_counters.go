package netfilter

import (
	"context"
	"encoding/binary"
)

// LegacyCounters is a snapshot of a legacy table. The zero value has no chains.
type LegacyCounters struct{ table legacyTable }

// ReadLegacyCounters is Legacy for a caller that wants the counters.
func ReadLegacyCounters(ctx context.Context, family Family, name string) (LegacyCounters, error) {
	table, err := Legacy(ctx, family, name)
	legacy, _ := table.(legacyTable)
	return LegacyCounters{legacy}, err
}

// Chain returns a chain's rules and then its policy, which is RETURN in a user's chain.
func (c LegacyCounters) Chain(name string) (rules []Detail) {
	within, ok := c.table.chains[name]
	for offset := within.start; ok && offset <= within.policy; {
		e := c.table.entry(offset)
		if len(e.info) == 0 {
			break
		}
		const counters = 16 // struct xt_counters ends the entry's fixed part
		rule := e.detail(c.table.starts)
		rule.Packets = binary.NativeEndian.Uint64(e.at(e.matches-counters, 8))
		if offset < within.policy {
			rule.Number = len(rules) + 1
		}
		rules = append(rules, rule)
		offset += len(e.info)
	}
	return rules
}
