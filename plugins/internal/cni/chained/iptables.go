package chained

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/containernetworking/plugins/pkg/utils"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/iptables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// The chains of firewall.
const (
	forwardChain   = "CNI-FORWARD"
	isolationChain = "CNI-ISOLATION-STAGE-1"
	isolatedChain  = "CNI-ISOLATION-STAGE-2"
)

// ruleKey is as much of a rule as tells it from the others in its chain.
type ruleKey struct {
	chain, target, in, out string
	source, dest           netip.Prefix
}

func keyOf(chain string, r netfilter.Rule) ruleKey {
	switch key := (ruleKey{chain: chain, target: r.Target}); r.Target {
	case netfilter.Masquerade: // it has a negated match, which is not decoded
		return key
	case isolatedChain:
		key.in = r.In
		return key
	}
	return ruleKey{chain, r.Target, r.In, r.Out, r.Source, r.Dest}
}

// spec is a rule as the plugin spells it.
type spec struct {
	chain, target, in, out string
	source, dest           netip.Prefix
	// first is true if it is inserted, and not appended.
	first   bool
	comment string
	// matches are those that the key does not have.
	matches []string
}

func (s spec) key() ruleKey { return ruleKey{s.chain, s.target, s.in, s.out, s.source, s.dest} }

func (s spec) words() (words []string) {
	for _, match := range [][2]string{{"-s", s.source.String()}, {"-d", s.dest.String()}, {"-i", s.in}, {"-o", s.out}} {
		if match[1] != "" && match[1] != (netip.Prefix{}).String() {
			words = append(words, match[:]...)
		}
	}
	if words = append(words, s.matches...); s.comment != "" {
		words = append(words, "-m", "comment", "--comment", s.comment)
	}
	return append(words, "-j", s.target)
}

// specs returns the chains and rules for one of the pod's addresses.
func (r Rules) specs(pod netip.Prefix) (chains []string, specs []spec) {
	if r.Plugin == Firewall {
		if chains, specs = r.isolation(); r.isolationOnly {
			return chains, specs
		}
		adminChain := cmp.Or(r.Keys.AdminChain, "CNI-ADMIN")
		return append(chains, forwardChain, adminChain), slices.Concat([]spec{
			{chain: "FORWARD", target: forwardChain, first: true, comment: "CNI firewall plugin rules"},
			{chain: forwardChain, target: adminChain, first: true, comment: "CNI firewall plugin admin overrides"},
		}, specs, accepts(pod.Addr()))
	}
	chain, comment, multicast := utils.FormatChainName(r.ID.Network, r.ID.Container), utils.FormatComment(r.ID.Network, r.ID.Container), "224.0.0.0/4"
	if pod.Addr().Is6() {
		multicast = "ff00::/8"
	}
	return []string{chain}, []spec{
		{chain: chain, target: netfilter.Accept, dest: pod.Masked(), first: true, comment: comment},
		{chain: chain, target: netfilter.Masquerade, comment: comment, matches: []string{"!", "-d", multicast}},
		{chain: "POSTROUTING", target: chain, source: hostport.Only(pod.Addr()), comment: comment},
	}
}

func accepts(pod netip.Addr) []spec {
	address := hostport.Only(pod)
	return []spec{
		{chain: forwardChain, target: netfilter.Accept, dest: address, matches: []string{"-m", "conntrack", "--ctstate", "RELATED,ESTABLISHED"}},
		{chain: forwardChain, target: netfilter.Accept, source: address},
	}
}

// isolation is what "ingressPolicy" asks for. Without it the other rules would open the bridge to every other.
func (r Rules) isolation() (chains []string, specs []spec) {
	// To iptables, a name that ends in a plus stands for many interfaces.
	if !r.Keys.isolates() || r.Bridge == "" || strings.HasSuffix(r.Bridge, "+") {
		return nil, nil
	}
	const comment = "CNI firewall plugin rules (ingressPolicy: %s)"
	own, shared := fmt.Sprintf(comment, r.Keys.IngressPolicy), fmt.Sprintf(comment, "same-bridge|isolated")
	specs = []spec{
		{chain: "FORWARD", target: isolationChain, first: true, comment: shared},
		{chain: isolationChain, target: isolatedChain, in: r.Bridge, first: true, comment: own, matches: []string{"!", "-o", r.Bridge}},
		{chain: isolationChain, target: netfilter.Return, comment: shared},
		{chain: isolatedChain, target: netfilter.Drop, out: r.Bridge, first: true, comment: shared},
		{chain: isolatedChain, target: netfilter.Return, comment: shared},
	}
	if r.Keys.IngressPolicy == "isolated" {
		specs = append(specs, spec{chain: isolationChain, target: netfilter.Drop, in: r.Bridge, out: r.Bridge, first: true, comment: own})
	}
	return []string{isolationChain, isolatedChain}, specs
}

// draft is a change to the iptables of one mode. It reads each chain once.
type draft struct {
	backend iptables.Backend
	tables  map[tableKey]*tableDraft
	err     error
}

type tableKey struct {
	family xtables.Family
	name   string
}

type tableDraft struct {
	netfilter.Table
	// exists says of each chain that was read whether the kernel has it.
	exists map[string]bool
	// positions count from 1, and are those of the rules that the kernel has.
	positions map[ruleKey]int
	// added has the chains, as keys with no target, and the rules that the commands add.
	added              map[ruleKey]bool
	newChains, changes [][]string
}

func newDraft(backend iptables.Backend) *draft {
	return &draft{backend: backend, tables: map[tableKey]*tableDraft{}}
}

// read returns a table with the chain read, and whether that exists.
func (d *draft) read(ctx context.Context, key tableKey, chain string) (*tableDraft, bool) {
	t := d.tables[key]
	if t == nil {
		t = &tableDraft{exists: map[string]bool{}, positions: map[ruleKey]int{}, added: map[ruleKey]bool{}}
		var err error
		t.Table, err = d.backend.Table(ctx, key.family, key.name)
		d.tables[key], d.err = t, cmp.Or(d.err, err)
	}
	if _, known := t.exists[chain]; !known && d.err == nil {
		var found *netfilter.Chain
		found, d.err = t.Chain(ctx, chain)
		if t.exists[chain] = found != nil; found != nil {
			for i, rule := range found.Rules {
				t.positions[keyOf(chain, rule)] = i + 1
			}
		}
	}
	return t, t.exists[chain]
}

// ensure adds what the rules lack, and reports whether they lacked anything.
func (d *draft) ensure(ctx context.Context, r Rules) (lacked bool) {
	table := "nat"
	if r.Plugin == Firewall {
		table = "filter"
	}
	for _, pod := range r.Addresses {
		key := tableKey{xtables.FamilyOf(pod.Addr()), table}
		chains, specs := r.specs(pod)
		for _, chain := range chains {
			if t, exists := d.read(ctx, key, chain); !exists && !t.added[ruleKey{chain: chain}] {
				t.added[ruleKey{chain: chain}], t.newChains = true, append(t.newChains, []string{"-N", chain})
			}
		}
		for _, s := range specs {
			if t, _ := d.read(ctx, key, s.chain); t.positions[s.key()] == 0 {
				lacked = true
				t.add(s)
			}
		}
	}
	return lacked
}

func (t *tableDraft) add(s spec) {
	if t.added[s.key()] {
		return
	}
	command := []string{"-A", s.chain}
	if s.first {
		command[0] = "-I"
	}
	// What firewall accepts must have passed the isolation.
	if isolation := t.positions[ruleKey{chain: s.chain, target: isolationChain}]; s.target == forwardChain && isolation > 0 {
		command = append(command, fmt.Sprint(isolation+1))
	}
	t.added[s.key()], t.changes = true, append(t.changes, append(command, s.words()...))
}

func (d *draft) commit(ctx context.Context) (failure error) {
	if d.err != nil {
		return d.err
	}
	for key, t := range d.tables {
		failure = cmp.Or(failure, d.backend.RunCommands(ctx, key.family, key.name, slices.Concat(t.newChains, t.changes)))
	}
	return failure
}
