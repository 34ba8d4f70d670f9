package nftables

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// The fences have a table of their own, which exists only while there is one. A map
// leads from the pod's address to its chain, so that no change needs a rule's handle.
const (
	fenceTable  = "portmap_shim_fence"
	fencePrefix = "pod_"
	podsMap     = "pods"
	// localSet has the local addresses that packets have come to. After DNAT only
	// conntrack knows a packet's original destination, and fib cannot look that up.
	localSet = "local"
)

// baseChain is a base chain with its one rule.
type baseChain struct {
	chain
	rule rule
}

func fenceHooks(like netip.Addr) []baseChain {
	learn := rule{clauses: []clause{destIsLocal(), addDestTo(localSet, like)}}
	return []baseChain{
		{chain{"prerouting", "filter", "prerouting", unix.NF_INET_PRE_ROUTING, -102}, learn},
		{chain{"output", "filter", "output", unix.NF_INET_LOCAL_OUT, -102}, learn},
		{chain{"postrouting", "filter", "postrouting", unix.NF_INET_POST_ROUTING, 0},
			rule{clauses: []clause{isTranslatedRequest(), originalDestInSet(localSet, like), jumpByDest(podsMap, like)}}},
	}
}

// earlyHooks put the pods in nftables ahead of a stale rule in iptables. Both have
// priority -100, where the order depends on which came first.
func earlyHooks(target string) []baseChain {
	toPods := rule{clauses: []clause{destIsLocal(), jump(target)}}
	return []baseChain{
		{chain{"fence_prerouting", "nat", "prerouting", unix.NF_INET_PRE_ROUTING, -101}, toPods},
		{chain{"fence_output", "nat", "output", unix.NF_INET_LOCAL_OUT, -101}, toPods},
	}
}

func (b Backend) fenceTable(family xtables.Family) netfilter.NFT {
	return netfilter.NFT{Conn: b.Conn, Family: family, Name: fenceTable}
}

// fenceChain has no colon in its name, which nft could not read back.
func fenceChain(address netip.Addr) string {
	return fencePrefix + strings.ReplaceAll(address.String(), ":", "_")
}

// fenceRules have a digest of them all as the first one's comment.
func fenceRules(fence hostport.Fence) (rules []rule) {
	add := func(forwards []hostport.Forward, verdict clause) {
		for _, run := range hostport.Runs(forwards) {
			more := uint16(run.Count - 1)
			rules = append(rules, rule{clauses: []clause{
				portRange(run.Protocol, run.Target.Port(), run.Target.Port()+more), originalPortIn(run.Number, run.Number+more), originalDestIs(run.HostIP), verdict,
			}})
		}
	}
	add(fence.Wanted, accept())
	add(fence.Stale, drop())
	rules[0].comment = fmt.Sprintf("%.8x", sha256.Sum256(fmt.Append(nil, rules)))
	return rules
}

// HasFence implements hostport.Fencer.
func (b Backend) HasFence(address netip.Addr) (bool, error) {
	return b.fenceTable(xtables.FamilyOf(address)).Has(fenceChain(address))
}

// Fenced implements hostport.Fencer.
func (b Backend) Fenced(family xtables.Family) (addresses []netip.Addr, err error) {
	request := b.fenceTable(family).Request(unix.NFT_MSG_GETSETELEM, netfilter.Text(unix.NFTA_SET_ELEM_LIST_SET, podsMap))
	err = b.Conn.Dump(request, func(item netfilter.Attributes, _ bool) bool {
		for _, element := range item.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
			if address, ok := netip.AddrFromSlice(element.Get(unix.NFTA_SET_ELEM_KEY).Get(unix.NFTA_DATA_VALUE)); ok {
				addresses = append(addresses, address)
			}
		}
		return true
	})
	if netfilter.Absent(err) || errors.Is(err, netfilter.ErrInterrupted) { // a change to another table leaves the map as it is
		err = nil
	}
	return addresses, err
}

// RaiseFences implements hostport.Fencer.
func (b Backend) RaiseFences(ctx context.Context, family xtables.Family, fences []hostport.Fence) (change hostport.FenceChange, err error) {
	t, early, like := NewTransaction(b.fenceTable(family)), NewTransaction(b.table(family)), fences[0].Address
	if err := errors.Join(t.addHooks(ctx, fenceHooks(like), func() { t.addFenceTable(like) }), early.addEarlyHooks(ctx)); err != nil {
		return change, err
	}
	hooksStand := len(t.messages)+len(early.messages) == 0
	for _, fence := range fences {
		name, rules := fenceChain(fence.Address), fenceRules(fence)
		present, err := t.table.Chain(ctx, name)
		if err != nil {
			return change, err
		}
		stands := present != nil && present.References > 0 && len(present.Rules) == len(rules) && present.Rules[0].Comment == rules[0].comment
		if !stands {
			t.writeChain(chain{name: name}, present != nil, rules...)
			t.mapAddress(unix.NFT_MSG_NEWSETELEM, fence.Address)
		}
		if !stands || !hooksStand {
			change.Addresses = append(change.Addresses, fence.Address)
		}
	}
	change.Transactions = []hostport.Transaction{t, early}
	return change, nil
}

// LiftFences implements hostport.Fencer.
func (b Backend) LiftFences(family xtables.Family, addresses []netip.Addr) (change hostport.FenceChange, err error) {
	t, early := NewTransaction(b.fenceTable(family)), NewTransaction(b.table(family))
	fenced, err := b.Fenced(family)
	for _, address := range fenced {
		if slices.Contains(addresses, address) {
			t.mapAddress(unix.NFT_MSG_DELSETELEM, address)
			t.FlushChain(fenceChain(address))
			t.DeleteChain(fenceChain(address))
			change.Addresses = append(change.Addresses, address)
		}
	}
	if len(fenced) > 0 && len(change.Addresses) == len(fenced) {
		t = NewTransaction(t.table)
		t.describe("delete table", "", nil)
		t.request(unix.NFT_MSG_DELTABLE, 0)
		err = errors.Join(err, early.removeHooks(earlyHooks("")))
	}
	change.Transactions = []hostport.Transaction{early, t}
	return change, err
}

// addEarlyHooks adds nothing while no pod has been added to nftables.
func (t *Transaction) addEarlyHooks(ctx context.Context) error {
	for _, target := range []string{allChain, portsChain} { // stock 1.7 has only the second
		if has, err := t.table.Has(target); err != nil {
			return err
		} else if has {
			return t.addHooks(ctx, earlyHooks(target), func() {})
		}
	}
	return nil
}

// addHooks writes the chains that are absent or were flushed, after whatever prepare adds.
func (t *Transaction) addHooks(ctx context.Context, hooks []baseChain, prepare func()) error {
	for _, hook := range hooks {
		present, err := t.table.Chain(ctx, hook.name)
		if err != nil {
			return err
		}
		if present != nil && len(present.Rules) == 1 {
			continue
		}
		if len(t.messages) == 0 {
			prepare()
		}
		t.writeChain(hook.chain, present != nil, hook.rule)
	}
	return nil
}

func (t *Transaction) removeHooks(hooks []baseChain) error {
	for _, hook := range hooks {
		if has, err := t.table.Has(hook.name); err != nil {
			return err
		} else if has {
			t.FlushChain(hook.name)
			t.DeleteChain(hook.name)
		}
	}
	return nil
}

func (t *Transaction) writeChain(c chain, exists bool, rules ...rule) {
	if exists {
		t.FlushChain(c.name)
	} else {
		t.addChain(c)
	}
	for _, r := range rules {
		t.appendRule(c.name, r)
	}
}
