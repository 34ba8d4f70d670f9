package iptables

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// ruleset is a family's nat table, as far as a query needed it.
type ruleset struct {
	Backend
	ctx    context.Context // that of the Read, whose rest MissingShared does on demand
	family xtables.Family
	table  netfilter.Table
	// shared has the shared chains that were asked for; nil for one that is absent.
	shared map[string]*netfilter.Chain
	// present says whether the kernel has each shared rule that was asked for.
	present map[sharedRule]bool
	// services is nil until it is needed.
	services *serviceFilter
	// err is the first failure to read any of those.
	err error

	allInstalled []hostport.InstalledRules
	// chains are by the installed rules' Ref.
	chains []ownedChain
}

// ownedChain is a chain that belongs to one attachment, and the jumps that go with it.
type ownedChain struct {
	name  string
	jumps []netfilter.Rule
	// owner is as much as its jumps say.
	owner hostport.Owner
	// overtakes counts the chains whose last jumps are in between its own.
	overtakes int
	// referenced is true if somebody else's rule jumps to it, so that it cannot be deleted.
	referenced bool
	// reused is true if the change that removes its rules writes new ones into it.
	reused bool
}

func namesOf(chains []ownedChain) map[string]bool {
	names := make(map[string]bool, len(chains))
	for _, owned := range chains {
		names[owned.name] = true
	}
	return names
}

// Read implements hostport.Backend.
func (b Backend) Read(ctx context.Context, family xtables.Family, query hostport.Query) (hostport.Ruleset, error) {
	table, err := b.Table(ctx, family, natTable)
	if err != nil {
		return nil, err
	}
	return b.readOrList(ctx, table, family, query)
}

// readOrList turns to the second reader if a chain cannot be had.
// In nft mode, chains are read one by one after the table is opened.
func (b Backend) readOrList(ctx context.Context, table netfilter.Table, family xtables.Family, query hostport.Query) (hostport.Ruleset, error) {
	rules, err := b.read(ctx, table, family, query)
	if err != nil && ctx.Err() == nil && !errors.Is(err, netfilter.ErrChanged) {
		if listed, listErr := b.listTable(ctx, family, natTable); listErr == nil {
			return b.read(ctx, listed, family, query)
		}
	}
	return rules, err
}

func (b Backend) newRuleset(ctx context.Context, table netfilter.Table, family xtables.Family) *ruleset {
	return &ruleset{
		Backend: b, ctx: ctx, family: family, table: table,
		shared: map[string]*netfilter.Chain{}, present: map[sharedRule]bool{},
	}
}

func (b Backend) read(ctx context.Context, table netfilter.Table, family xtables.Family, query hostport.Query) (hostport.Ruleset, error) {
	r := b.newRuleset(ctx, table, family)
	if r.sharedChain(dnatChain); r.err != nil {
		return nil, r.err
	}
	candidates, err := r.candidates(query)
	if err != nil {
		return nil, err
	}
	for _, owned := range candidates {
		chain, err := table.Chain(ctx, owned.name)
		if err != nil {
			return nil, err
		}
		if chain == nil {
			continue
		}
		owned.referenced = chain.References > len(owned.jumps)
		if owned.referenced && len(owned.jumps)+len(chain.Rules) == 0 {
			continue // nothing of the attachment's is left
		}
		installed := readInstalled(owned, chain.Rules)
		installed.Store, installed.Family, installed.Ref = b.Store(), family, len(r.chains)
		r.allInstalled, r.chains = append(r.allInstalled, installed), append(r.chains, owned)
	}
	return r, nil
}

func isJump(rule netfilter.Rule) bool { return strings.HasPrefix(rule.Target, podPrefix) }

// candidates are the pods' chains that the query may want, judged by their jumps.
// They come in the order of their last jumps, and those with none at the end.
func (r *ruleset) candidates(query hostport.Query) ([]ownedChain, error) {
	var all []ownedChain
	position := map[string]int{}
	// From the end: a chain whose jumps got in between another's is ahead of that one for some ports.
	for _, rule := range slices.Backward(r.sharedChain(dnatChain)) {
		if !isJump(rule) {
			continue
		}
		if _, seen := position[rule.Target]; !seen {
			position[rule.Target], all = len(all), append(all, ownedChain{name: rule.Target, owner: ownerInJump(rule.Comment, rule.Target)})
		}
		owned := &all[position[rule.Target]]
		owned.jumps = append(owned.jumps, rule)
		owned.overtakes = len(all) - 1 - position[rule.Target]
	}
	slices.Reverse(all)
	for _, owned := range all {
		slices.Reverse(owned.jumps)
	}

	var named []string
	switch {
	case query.All:
		var err error
		if named, err = r.table.Names(r.ctx); err != nil {
			return nil, err
		}
	case query.ID.Container != "":
		named = chainNames(query.ID)
	}
	chains := map[hostport.ID]int{}
	for _, owned := range all {
		chains[owned.owner.ID()]++
	}
	wanted := slices.DeleteFunc(all, func(owned ownedChain) bool {
		lacksRecord := query.Addresses != nil && chains[owned.owner.ID()] > query.Records[owned.owner.ID()]
		if lacksRecord || query.Selects(owned.owner) || slices.Contains(named, owned.name) {
			return false
		}
		return !slices.ContainsFunc(owned.jumps, func(jump netfilter.Rule) bool { return admitsAny(jump, query.Ports) })
	})
	for _, name := range named {
		if _, hasJumps := position[name]; !hasJumps && strings.HasPrefix(name, podPrefix) {
			wanted = append(wanted, ownedChain{name: name, owner: ownerInJump("", name)})
		}
	}
	return wanted, nil
}

// portsOf yields the ports that a jump admits.
func portsOf(jump netfilter.Rule, yield func(hostport.Port)) {
	for _, number := range jump.Multiport {
		if number != 0 {
			yield(hostport.Port{Protocol: hostport.Protocol(jump.Protocol), Number: number})
		}
	}
	for number := int(jump.FirstPort); jump.LastPort != 0 && number <= int(jump.LastPort); number++ {
		yield(hostport.Port{Protocol: hostport.Protocol(jump.Protocol), Number: uint16(number)})
	}
}

func admitsAny(jump netfilter.Rule, ports *hostport.PortSet) (found bool) {
	portsOf(jump, func(port hostport.Port) { found = found || ports.Has(port) })
	// A ruleset that went through `nft list` has the ports in a set.
	return found || ports != nil && jump.Native != nil
}

// isPlain reports whether a jump has nothing but its protocol, comment and ports.
func isPlain(jump netfilter.Rule) bool {
	return jump.Match == netfilter.Match{Protocol: jump.Protocol, Multiport: jump.Multiport}
}

func readInstalled(owned ownedChain, rules []netfilter.Rule) (installed hostport.InstalledRules) {
	var admitted hostport.PortSet
	admitsAll := false
	for _, jump := range owned.jumps {
		portsOf(jump, admitted.Add)
		// A list of addresses in a condition makes a jump for each.
		if jump.Source == owned.jumps[0].Source && jump.Dest == owned.jumps[0].Dest {
			portsOf(jump, func(hostport.Port) { installed.Admitted++ })
		}
		admitsAll = admitsAll || !jump.HasPorts()
		installed.Conditional = installed.Conditional || !isPlain(jump)
	}
	installed.Owner, installed.Overtakes = owned.owner, owned.overtakes

	// A forward's marks are the last run of them before its DNAT, in stock's chains as in ours.
	var marks []netfilter.Rule
	for i, rule := range rules {
		f := hostport.DNATRule{
			Port:   hostport.Port{Protocol: hostport.Protocol(rule.Protocol), Number: rule.FirstPort},
			HostIP: rule.Dest.Addr(), Target: rule.To,
		}
		switch {
		case rule.Target == netfilter.Return:
			var owner hostport.Owner
			_, err := fmt.Sscanf(rule.Comment, ownerFormat, &owner.Network, &owner.Container, &owner.Interface)
			if err == nil {
				installed.Owner, installed.Unrecorded = owner, strings.HasSuffix(rule.Comment, unrecordedSuffix)
			}
		case rule.Target != netfilter.DNAT:
			if i > 0 && rules[i-1].Target == netfilter.DNAT {
				marks = marks[:0]
			}
			marks = append(marks, rule)
		case f.Protocol.Valid() && f.Number != 0 && (admitsAll || admitted.Has(f.Port)):
			f.Masquerades = markedSources(marks, rule.Match)
			installed.DNATRules = append(installed.DNATRules, f)
		}
	}
	return installed
}

func markedSources(marks []netfilter.Rule, dnat netfilter.Match) (sources hostport.Sources) {
	for _, mark := range marks {
		hasPort := mark.FirstPort == dnat.FirstPort || slices.Contains(mark.Multiport[:], dnat.FirstPort)
		if hasPort && mark.Protocol == dnat.Protocol && mark.Dest == dnat.Dest {
			sources |= hostport.SourcesIn(mark.Source)
		}
	}
	return sources
}

// Installed implements hostport.Ruleset.
func (r *ruleset) Installed() []hostport.InstalledRules { return r.allInstalled }
