package iptables

import (
	"context"
	"slices"
	"strconv"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/nftables"
)

// Put implements hostport.Ruleset.
func (r *ruleset) Put(plan hostport.Plan, old []hostport.Entry) (hostport.Transaction, error) {
	t := &transaction{Backend: r.Backend, family: r.family, table: "nat", from: dnatChain}
	t.conditions, t.conditionsKey = plan.Conditions()
	if err := r.putShared(t, plan); err != nil {
		return nil, err
	}

	name := r.freeName(plan.ID, old)
	for _, owned := range r.chainsOf(old) {
		t.unhook(owned)
		if owned.name != name {
			t.drop(owned)
		}
	}
	t.declare(name)
	podRules(plan, func(rule netfilter.Rule) { t.rule(rule, nil, "-A", name) })

	jumps := jumpRules(plan, name)
	if plan.Last {
		for _, jump := range jumps {
			t.rule(jump, t.conditions, "-A", dnatChain)
		}
		return t, nil
	}
	// Jumps go first so that a rule left by a dead pod cannot shadow this one,
	// but behind whatever an operator put at the head of the chain.
	head := slices.IndexFunc(r.dnatRules(), isJump)
	if head < 0 {
		head = len(r.dnatRules())
	}
	for _, jump := range slices.Backward(jumps) {
		t.rule(jump, t.conditions, "-I", dnatChain, strconv.Itoa(head+1))
	}
	return t, nil
}

func (r *ruleset) putShared(t *transaction, plan hostport.Plan) error {
	if err := r.checkMarkChain(r.table, r.family, plan.Options); err != nil {
		return err
	}
	missing, err := r.missing(plan)
	// -N fails if another process has won the race. A declaration would flush its work.
	if r.dnat == nil {
		t.command("-N", dnatChain)
	}
	for _, rule := range missing {
		if (rule.chain == setMarkChain || rule.chain == masqChain) && r.shared[rule.chain] == nil {
			t.command("-N", rule.chain)
		}
		if rule.first {
			t.rule(rule.Rule, nil, "-I", rule.chain)
		} else {
			t.rule(rule.Rule, nil, "-A", rule.chain)
		}
	}
	return err
}

// freeName is stock's name for the chain, unless another interface has that.
func (r *ruleset) freeName(id hostport.ID, old []hostport.Entry) string {
	names := chainNames(id)
	isFirst := func(owned ownedChain) bool { return owned.name == names[0] }
	if slices.ContainsFunc(r.chains, isFirst) && !slices.ContainsFunc(r.chainsOf(old), isFirst) {
		return names[1]
	}
	return names[0]
}

func (r *ruleset) chainsOf(entries []hostport.Entry) (chains []ownedChain) {
	for _, entry := range entries {
		chains = append(chains, r.chains[entry.Ref])
	}
	return chains
}

// Remove implements hostport.Ruleset.
func (r *ruleset) Remove(entries []hostport.Entry) hostport.Transaction {
	return r.removal(r.family, dnatChain, r.chainsOf(entries))
}

// removal goes over netlink in nft mode, where it works with no binary at all.
func (b Backend) removal(family xtables.Family, from string, chains []ownedChain) hostport.Transaction {
	if b.Mode == xtables.NFT {
		t := nftables.NewTransaction(netfilter.NFT{Conn: b.Conn, Family: netfilter.Family(family), Name: "nat"})
		for _, owned := range chains {
			for _, jump := range owned.jumps {
				t.DeleteRule(from, jump.Handle)
			}
			t.FlushChain(owned.name)
			if !owned.pinned {
				t.DeleteChain(owned.name)
			}
		}
		return t
	}
	t := &transaction{Backend: b, family: family, table: "nat", from: from}
	for _, owned := range chains {
		t.unhook(owned)
		t.drop(owned)
	}
	return t
}

// RemoveMasquerade removes the chain that bridge and ptp make for "ipMasq".
func (b Backend) RemoveMasquerade(ctx context.Context, family xtables.Family, id hostport.ID) error {
	const from = "POSTROUTING"
	owned := ownedChain{name: chainName("CNI-", id)}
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
	owned.pinned = chain.References > len(owned.jumps)
	return b.removal(family, from, []ownedChain{owned}).Commit(ctx)
}
