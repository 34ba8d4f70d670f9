package iptables

import (
	"context"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/coreos/go-iptables/iptables"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
)

// needsListing reports whether a jump has a match that only iptables can put into words. A source is none.
func needsListing(jump netfilter.Rule) bool {
	jump.Source = netip.Prefix{}
	return !isPlain(jump)
}

// removeByText deletes the jumps, by their text because numbers shift under concurrent calls, and then every old chain.
// It leaves out the jumps to the conditional chains, which only iptables can put into words.
func (t *transaction) removeByText() (s script, conditional []ownedChain) {
	for _, owned := range t.old {
		if slices.ContainsFunc(owned.jumps, needsListing) {
			conditional = append(conditional, owned)
			continue
		}
		for _, jump := range owned.jumps {
			s.rule(jump, nil, "-D", t.from)
		}
	}
	for _, owned := range t.old {
		if owned.reused {
			continue
		}
		s.command("-F", owned.name)
		if !owned.referenced {
			s.command("-X", owned.name)
		}
	}
	return s, conditional
}

// listedDeletions deletes the jumps to the chains in the words that iptables lists them in.
func (t *transaction) listedDeletions(ctx context.Context, chains []ownedChain) (s script, err error) {
	if chains == nil {
		return s, nil
	}
	var lines []string
	err = t.Finder.WithIPTables(ctx, t.Mode, t.family, func(handle *iptables.IPTables) (err error) {
		lines, err = handle.List(t.table, t.from)
		return err
	})
	wanted := namesOf(chains)
	for _, words := range parseListing(strings.Join(lines, "\n")) {
		if words[0] == "-A" && wanted[words[len(words)-1]] {
			words[0] = "-D"
			s.command(words...)
		}
	}
	return s, err
}

// commitByNumber is for jumps that no text selects, such as those with "-m recent"
// in legacy mode. If the numbers have shifted, a jump to some old chain is left,
// so deleting that chain fails and takes the whole transaction with it. It
// returns the earlier failure where that proof cannot be had.
func (t *transaction) commitByNumber(ctx context.Context, result xtables.Result, failure error) (xtables.Result, error) {
	if slices.ContainsFunc(t.old, func(owned ownedChain) bool { return owned.referenced }) {
		return result, failure
	}
	for numbers := t.oldJumpNumbers(ctx); numbers != nil; {
		var s script
		for _, number := range slices.Backward(numbers) {
			s.command("-D", t.from, strconv.Itoa(number))
		}
		for _, owned := range t.old {
			s.command("-F", owned.name)
			s.command("-X", owned.name)
			if owned.reused {
				s.command("-N", owned.name)
			}
		}
		result, failure = t.restore(ctx, append(s.text, t.text...))
		if !cause.Is(failure, cause.Unknown) {
			break
		}
		tried := numbers
		if numbers = t.oldJumpNumbers(ctx); slices.Equal(numbers, tried) {
			break
		}
	}
	return result, failure
}

// oldJumpNumbers returns nil if the table cannot be read.
func (t *transaction) oldJumpNumbers(ctx context.Context) (numbers []int) {
	table, err := t.Table(ctx, t.family, t.table)
	if err != nil {
		return nil
	}
	if chain, _ := table.Chain(ctx, t.from); chain != nil {
		wanted := namesOf(t.old)
		for i, rule := range chain.Rules {
			if wanted[rule.Target] {
				numbers = append(numbers, i+1)
			}
		}
	}
	return numbers
}
