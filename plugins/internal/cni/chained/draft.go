package chained

import (
	"cmp"
	"context"
	"fmt"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/iptables"
)

// draft is a change to the iptables of one mode. It reads each chain once.
type draft struct {
	ctx     context.Context
	backend iptables.Backend
	tables  map[tableKey]*tableDraft
	// err is the first failure to read.
	err error
}

type tableKey struct {
	family xtables.Family
	name   string
}

type tableDraft struct {
	*draft
	installed netfilter.Table
	chains    map[string]positions
	commands  [][]string
	// queued has the text of each command, since pods share chains and rules.
	queued map[string]bool
}

// positions are those of a chain's rules in the kernel, counted from 1. They are nil if there is no such chain.
type positions map[ruleKey]int

func newDraft(ctx context.Context, backend iptables.Backend) *draft {
	return &draft{ctx: ctx, backend: backend, tables: map[tableKey]*tableDraft{}}
}

func (d *draft) table(family xtables.Family, name string) *tableDraft {
	key := tableKey{family, name}
	if d.tables[key] == nil {
		installed, err := d.backend.Table(d.ctx, family, name)
		d.err = cmp.Or(d.err, err)
		d.tables[key] = &tableDraft{draft: d, installed: installed, chains: map[string]positions{}, queued: map[string]bool{}}
	}
	return d.tables[key]
}

func (t *tableDraft) chain(name string) positions {
	rules, known := t.chains[name]
	if known || t.err != nil {
		return rules
	}
	var found *netfilter.Chain
	if found, t.err = t.installed.Chain(t.ctx, name); found != nil {
		rules = positions{}
		for i, rule := range found.Rules {
			rules[keyOf(rule)] = i + 1
		}
	}
	t.chains[name] = rules
	return rules
}

func (t *tableDraft) has(s spec) bool { return t.chain(s.chain)[s.key()] > 0 }

// ensure adds what the rules lack, and reports whether they lacked anything.
func (d *draft) ensure(r Rules) (lacked bool) {
	table := "nat"
	if r.Plugin == Firewall {
		table = "filter"
	}
	for _, pod := range r.Addresses {
		t := d.table(xtables.FamilyOf(pod.Addr()), table)
		chains, specs := r.specs(pod)
		for _, chain := range chains {
			if t.chain(chain) == nil {
				t.queue([]string{"-N", chain})
			}
		}
		for _, s := range specs {
			if !t.has(s) {
				lacked = true
				t.add(s)
			}
		}
	}
	return lacked
}

func (t *tableDraft) add(s spec) {
	command := []string{"-A", s.chain}
	if s.first {
		command[0] = "-I"
	}
	// What firewall accepts must have passed the isolation.
	if isolation := t.chain(s.chain)[ruleKey{target: isolationChain}]; s.target == forwardChain && isolation > 0 {
		command = append(command, fmt.Sprint(isolation+1))
	}
	t.queue(append(command, s.words()...))
}

func (t *tableDraft) queue(command []string) {
	if text := fmt.Sprint(command); !t.queued[text] {
		t.queued[text] = true
		t.commands = append(t.commands, command)
	}
}

func (d *draft) commit() (failure error) {
	if d.err != nil {
		return d.err
	}
	for key, t := range d.tables {
		failure = cmp.Or(failure, d.backend.RunCommands(d.ctx, key.family, key.name, t.commands))
	}
	return failure
}
