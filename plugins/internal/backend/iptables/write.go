package iptables

import (
	"maps"
	"slices"
	"strconv"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/nftables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// Prepare implements hostport.Ruleset.
func (r *ruleset) Prepare(change hostport.Change) (hostport.Transaction, error) {
	t := &transaction{Backend: r.Backend, family: r.family, table: natTable, from: dnatChain}
	taken := namesOf(r.chains)
	var old []ownedChain
	for _, installed := range change.Remove {
		owned := r.chains[installed.Ref]
		old, taken[owned.name] = append(old, owned), false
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
	direct, hasHandles := r.table.(netfilter.NFT)
	if !hasHandles {
		t.old = old
	}
	r.addJumps(t, change.Insert, names)
	r.serviceFilter().renew(t)
	if hasHandles {
		return nftables.TwoSteps{First: t, Second: removalByHandle(direct, dnatChain, old)}, r.err
	}
	return t, r.err
}

func (r *ruleset) addPodChains(t *transaction, insertions []hostport.Insertion, names []string) error {
	// iptables-nft files each name in a sorted list that it searches from the start.
	for _, name := range slices.Backward(slices.Sorted(slices.Values(names))) {
		exists, err := r.table.Has(name)
		if err != nil {
			return err
		}
		t.emptyChain(name, exists)
	}
	for i, insertion := range insertions {
		podRules(insertion.DesiredRules, func(rule netfilter.Rule) { t.rule(rule, nil, "-A", names[i]) })
		t.snat = t.snat || marksItself(insertion.Options)
	}
	return nil
}

// addJumps numbers the rules of CNI-HOSTPORT-DNAT as they are without the jumps that the transaction deletes.
func (r *ruleset) addJumps(t *transaction, insertions []hostport.Insertion, chains []string) {
	isRemoved := namesOf(t.old)
	kept := slices.DeleteFunc(slices.Clone(r.sharedChain(dnatChain)), func(rule netfilter.Rule) bool { return isRemoved[rule.Target] })
	// Pods' jumps stay behind whatever an operator put at the head of the chain.
	head := slices.IndexFunc(r.sharedChain(dnatChain), isJump)
	if head < 0 {
		head = len(kept)
	}
	end := map[string]int{}
	for i, rule := range kept {
		end[rule.Target] = i + 1
	}

	behind := map[int][]conditionalRule{}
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
		for _, rule := range jumpRules(insertion.DesiredRules, chains[i]) {
			behind[position] = append(behind[position], conditionalRule{rule, conditions})
		}
	}
	r.insert(t, dnatChain, len(kept), behind)
}

// last is the position at the end of a chain, however long that has become.
const last = -1

// insert takes rules by the number of the chain's present rules that come before them.
func (r *ruleset) insert(t *transaction, chain string, length int, behind map[int][]conditionalRule) {
	// From the end, so that no insertion changes the numbers that later ones use.
	for _, position := range slices.Backward(slices.Sorted(maps.Keys(behind))) {
		rules := behind[position]
		for i, rule := range rules {
			switch position {
			case last:
				t.rule(rule.Rule, rule.conditions, "-A", chain)
			case 0: // with no number, iptables-nft need not read the chain
				rule = rules[len(rules)-1-i]
				t.rule(rule.Rule, rule.conditions, "-I", chain)
			default:
				number := position + 1 + i
				if i > 0 && position < length && r.numbersIgnoreInsertions() {
					number = position + 1
				}
				t.rule(rule.Rule, rule.conditions, "-I", chain, strconv.Itoa(number))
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

// removal goes over netlink in nft mode, where it works with no binary at all.
func (b Backend) removal(table netfilter.Table, family xtables.Family, from string, chains []ownedChain) hostport.Transaction {
	if direct, ok := table.(netfilter.NFT); ok {
		return removalByHandle(direct, from, chains)
	}
	return &transaction{Backend: b, family: family, table: natTable, from: from, old: chains}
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
