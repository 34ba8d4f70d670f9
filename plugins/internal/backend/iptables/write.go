package iptables

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"strconv"

	"github.com/containernetworking/plugins/pkg/utils"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/x/retry"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/nftables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// Prepare implements hostport.Ruleset.
func (r *ruleset) Prepare(change hostport.Change) (hostport.Transaction, error) {
	t := &transaction{Backend: r.Backend, family: r.family, table: "nat", from: dnatChain}
	taken := map[string]bool{}
	for _, owned := range r.chains {
		taken[owned.name] = true
	}
	var old []ownedChain
	for _, entry := range change.Remove {
		old, taken[r.chains[entry.Ref].name] = append(old, r.chains[entry.Ref]), false
	}
	if len(change.Insert) == 0 {
		return r.removal(r.table, r.family, dnatChain, old), nil
	}
	if err := r.addShared(t, change.Insert); err != nil {
		return nil, err
	}

	names := make([]string, len(change.Insert))
	for i, insertion := range change.Insert {
		// Stock's name for the chain, unless another interface of the container has that.
		choices := chainNames(insertion.ID)
		if names[i] = choices[0]; taken[names[i]] {
			names[i] = choices[1]
		}
		taken[names[i]] = true
	}
	if err := r.addPodChains(t, change.Insert, names); err != nil {
		return nil, err
	}
	for i := range old {
		old[i].reused = taken[old[i].name]
	}

	// In nft mode the old jumps go by handle, since iptables 1.8.2 and a ruleset
	// that went through `nft list` spell them otherwise than we do.
	if direct, ok := r.table.(netfilter.NFT); ok {
		r.addJumps(t, change.Insert, names, nil)
		return nftables.AddThenRemove(t, removalByHandle(direct, dnatChain, old)), nil
	}
	t.old = old
	r.addJumps(t, change.Insert, names, old)
	return t, nil
}

// addPodChains creates each chain or flushes it. A declaration would do either,
// but iptables-nft 1.8.4 misreads one under --noflush.
func (r *ruleset) addPodChains(t *transaction, insertions []hostport.Insertion, names []string) error {
	// iptables-nft files each name in a sorted list that it searches from the start.
	for _, name := range slices.Backward(slices.Sorted(slices.Values(names))) {
		switch exists, err := r.table.Has(name); {
		case err != nil:
			return err
		case exists:
			t.command("-F", name)
		default:
			t.command("-N", name)
		}
	}
	for i, insertion := range insertions {
		podRules(insertion.Plan, func(rule netfilter.Rule) { t.rule(rule, nil, "-A", names[i]) })
		t.snat = t.snat || marksItself(insertion.Options)
	}
	return nil
}

// addJumps numbers the rules of CNI-HOSTPORT-DNAT as they are without the jumps to the removed chains.
func (r *ruleset) addJumps(t *transaction, insertions []hostport.Insertion, chains []string, removed []ownedChain) {
	isRemoved := namesOf(removed)
	kept := slices.DeleteFunc(slices.Clone(r.dnatRules()), func(rule netfilter.Rule) bool { return isRemoved[rule.Target] })
	// Pods' jumps stay behind whatever an operator put at the head of the chain.
	head := slices.IndexFunc(r.dnatRules(), isJump)
	if head < 0 {
		head = len(kept)
	}
	end := map[string]int{}
	for i, rule := range kept {
		end[rule.Target] = i + 1
	}

	type jump struct {
		netfilter.Rule
		conditions []string
	}
	// behind has the jumps by the number of kept rules that come before them.
	const last = -1
	behind := map[int][]jump{}
	for i, insertion := range insertions {
		position := head
		if insertion.Last {
			position = last
		} else if insertion.Behind != nil {
			position = max(head, end[r.chains[insertion.Behind.Ref].name])
		}
		conditions, key := insertion.Conditions()
		if len(conditions) > 0 {
			t.conditions, t.conditionsKey = conditions, key
		}
		for _, rule := range jumpRules(insertion.Plan, chains[i]) {
			behind[position] = append(behind[position], jump{rule, conditions})
		}
	}
	// From the end, so that no insertion changes the numbers that later ones use.
	for _, position := range slices.Backward(slices.Sorted(maps.Keys(behind))) {
		jumps := behind[position]
		for i, j := range jumps {
			switch position {
			case last:
				t.rule(j.Rule, j.conditions, "-A", dnatChain)
			case 0: // with no number, iptables-nft need not read the chain
				j = jumps[len(jumps)-1-i]
				t.rule(j.Rule, j.conditions, "-I", dnatChain)
			default:
				number := position + 1 + i
				if i > 0 && position < len(kept) && r.numbersIgnoreInsertions() {
					number = position + 1
				}
				t.rule(j.Rule, j.conditions, "-I", dnatChain, strconv.Itoa(number))
			}
		}
	}
}

// numbersIgnoreInsertions reports whether iptables-restore numbers a chain's
// rules without those that it has inserted, as it does in nft mode before 1.8.3.
func (r *ruleset) numbersIgnoreInsertions() bool {
	if r.Mode != xtables.NFT {
		return false
	}
	binary, err := r.Finder.Find(r.ctx, r.Mode, r.family) // the commit will report a failure
	return err == nil && binary.Version.Major == 1 && binary.Version.Minor == 8 && binary.Version.Patch < 3
}

func (r *ruleset) addShared(t *transaction, insertions []hostport.Insertion) error {
	// -N fails if another process has won the race. A declaration would flush its work.
	if r.dnat == nil {
		t.command("-N", dnatChain)
	}
	var added []sharedRule
	for _, insertion := range insertions {
		missing, err := r.missing(insertion.Plan)
		if err = cmp.Or(err, r.checkMarkChain(r.table, r.family, insertion.Options)); err != nil {
			return err
		}
		for _, rule := range missing {
			if slices.Contains(added, rule) {
				continue
			}
			isNew := r.shared[rule.chain] == nil && !slices.ContainsFunc(added, func(other sharedRule) bool { return other.chain == rule.chain })
			if isNew && (rule.chain == setMarkChain || rule.chain == masqChain) {
				t.command("-N", rule.chain)
			}
			if added = append(added, rule); rule.first {
				t.rule(rule.Rule, nil, "-I", rule.chain)
			} else {
				t.rule(rule.Rule, nil, "-A", rule.chain)
			}
		}
	}
	return nil
}

// removal goes over netlink in nft mode, where it works with no binary at all.
func (b Backend) removal(table netfilter.Table, family xtables.Family, from string, chains []ownedChain) hostport.Transaction {
	if direct, ok := table.(netfilter.NFT); ok {
		return removalByHandle(direct, from, chains)
	}
	return &transaction{Backend: b, family: family, table: "nat", from: from, old: chains}
}

func removalByHandle(table netfilter.NFT, from string, chains []ownedChain) *nftables.Transaction {
	t := nftables.NewTransaction(table)
	for _, owned := range chains {
		for _, jump := range owned.jumps {
			t.DeleteRule(from, jump.Handle)
		}
		if owned.reused {
			continue
		}
		t.FlushChain(owned.name)
		if !owned.referenced {
			t.DeleteChain(owned.name)
		}
	}
	return t
}

// RemoveMasquerade removes the chain that bridge and ptp make for "ipMasq".
func (b Backend) RemoveMasquerade(ctx context.Context, family xtables.Family, id hostport.ID) (err error) {
	for range retry.Attempts(ctx) {
		if err = b.removeMasquerade(ctx, family, id); !errors.Is(err, netfilter.ErrChanged) {
			break
		}
	}
	return err
}

func (b Backend) removeMasquerade(ctx context.Context, family xtables.Family, id hostport.ID) error {
	const from = "POSTROUTING"
	owned := ownedChain{name: utils.FormatChainName(id.Network, id.Container)}
	table, err := b.Table(ctx, family, "nat")
	if err != nil {
		return err
	}
	chain, err := table.Chain(ctx, owned.name)
	if chain == nil || err != nil {
		return err
	}
	hook, err := table.Chain(ctx, from)
	if err != nil {
		return err
	}
	if hook != nil {
		owned.jumps = slices.DeleteFunc(hook.Rules, func(rule netfilter.Rule) bool { return rule.Target != owned.name })
	}
	owned.referenced = chain.References > len(owned.jumps)
	return b.removal(table, family, from, []ownedChain{owned}).Commit(ctx)
}
