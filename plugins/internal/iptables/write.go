package iptables

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strconv"

	"github.com/containernetworking/plugins/pkg/utils"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/nftables"
)

// Apply implements hostport.Ruleset.
func (r *ruleset) Apply(change hostport.Change) (hostport.Transaction, error) {
	var old []ownedChain
	for _, entry := range change.Remove {
		old = append(old, r.chains[entry.Ref])
	}
	if len(change.Insert) == 0 {
		return r.removal(r.table, r.family, dnatChain, old), nil
	}
	t := &transaction{Backend: r.Backend, family: r.family, table: "nat", from: dnatChain}
	if err := r.addShared(t, change.Insert); err != nil {
		return nil, err
	}

	taken, removed := map[string]bool{}, map[string]bool{}
	for _, owned := range r.chains {
		taken[owned.name] = true
	}
	for _, owned := range old {
		t.deleteJumps(owned)
		taken[owned.name], removed[owned.name] = false, true
	}
	names := make([]string, len(change.Insert))
	for i, plan := range change.Insert {
		// Stock's name for the chain, unless another interface of the container has that.
		choices := chainNames(plan.ID)
		if names[i] = choices[0]; taken[names[i]] {
			names[i] = choices[1]
		}
		taken[names[i]] = true
		t.declare(names[i])
		podRules(plan.Plan, func(rule netfilter.Rule) { t.rule(rule, nil, "-A", names[i]) })
	}
	for _, owned := range old {
		if !taken[owned.name] {
			t.deleteChain(owned)
		}
	}
	r.addJumps(t, change.Insert, names, removed)
	return t, nil
}

// addJumps numbers the rules of CNI-HOSTPORT-DNAT as they are without the removed chains' jumps.
func (r *ruleset) addJumps(t *transaction, insertions []hostport.Insertion, chains []string, removed map[string]bool) {
	kept := slices.DeleteFunc(slices.Clone(r.dnatRules()), func(rule netfilter.Rule) bool { return removed[rule.Target] })
	// Pods' jumps stay behind whatever an operator put at the head of the chain.
	head := slices.IndexFunc(r.dnatRules(), isJump)
	if head < 0 {
		head = len(kept)
	}
	end := map[string]int{}
	for i, rule := range kept {
		end[rule.Target] = i + 1
	}
	at := map[int][]int{}
	for i, insertion := range insertions {
		switch {
		case insertion.Last:
			at[-1] = append(at[-1], i)
		case insertion.Behind != nil:
			position := max(head, end[r.chains[insertion.Behind.Ref].name])
			at[position] = append(at[position], i)
		default:
			at[head] = append(at[head], i)
		}
	}
	inserted := 0
	for _, position := range slices.Sorted(maps.Keys(at)) {
		for _, i := range at[position] {
			conditions, key := insertions[i].Conditions()
			if len(conditions) > 0 {
				t.conditions, t.conditionsKey = conditions, key
			}
			for _, jump := range jumpRules(insertions[i].Plan, chains[i]) {
				if position < 0 {
					t.rule(jump, conditions, "-A", dnatChain)
				} else {
					inserted++
					t.rule(jump, conditions, "-I", dnatChain, strconv.Itoa(position+inserted))
				}
			}
		}
	}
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
		t := nftables.NewTransaction(direct)
		for _, owned := range chains {
			for _, jump := range owned.jumps {
				t.DeleteRule(from, jump.Handle)
			}
			t.FlushChain(owned.name)
			if !owned.referenced {
				t.DeleteChain(owned.name)
			}
		}
		return t
	}
	t := &transaction{Backend: b, family: family, table: "nat", from: from}
	for _, owned := range chains {
		t.deleteJumps(owned)
		t.deleteChain(owned)
	}
	return t
}

// RemoveMasquerade removes the chain that bridge and ptp make for "ipMasq".
func (b Backend) RemoveMasquerade(ctx context.Context, family xtables.Family, id hostport.ID) error {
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
