package nftables

import (
	"context"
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
	learn := ruleOf(destIsLocal, rememberLocalDest(like))
	return []baseChain{
		{chain{"prerouting", "filter", "prerouting", unix.NF_INET_PRE_ROUTING, -102}, learn},
		{chain{"output", "filter", "output", unix.NF_INET_LOCAL_OUT, -102}, learn},
		{chain{"postrouting", "filter", "postrouting", unix.NF_INET_POST_ROUTING, 0},
			ruleOf(isTranslatedRequest, originalDestIsLocal(like), jumpToPodChain(like))},
	}
}

// earlyHooks put the pods in nftables ahead of a stale rule in iptables. Both have
// priority -100, where the order depends on which came first.
func earlyHooks(target string) []baseChain {
	toPods := ruleOf(destIsLocal, jump(target))
	return []baseChain{
		{chain{"fence_prerouting", "nat", "prerouting", unix.NF_INET_PRE_ROUTING, -101}, toPods},
		{chain{"fence_output", "nat", "output", unix.NF_INET_LOCAL_OUT, -101}, toPods},
	}
}

// fenceChain has no colon in its name, which nft could not read back.
func fenceChain(address netip.Addr) string {
	return fencePrefix + strings.ReplaceAll(address.String(), ":", "_")
}

// fenceRules have labels as their comments, and the last one has the fence's digest.
func fenceRules(fence hostport.Fence) (rules []rule) {
	add := func(dnats []hostport.DNATRule, verdict clause, comment string) {
		for _, run := range hostport.Runs(dnats) {
			more := uint16(run.Count - 1)
			target := portRange(run.Protocol, run.Target.Port(), run.Target.Port()+more)
			clauses := []clause{target, originalPortIn(run.Number, run.Number+more), originalDestIs(run.HostIP), verdict}
			rules = append(rules, rule{clauses, comment})
		}
	}
	add(fence.Wanted, accept, "")
	for _, stale := range fence.Stale {
		add(stale.DNATRules, drop, stale.Label())
	}
	return append(rules, rule{[]clause{returnToCaller}, fence.Digest()})
}

// HasFence implements hostport.Fencer.
func (b Backend) HasFence(address netip.Addr) (bool, error) {
	return b.table(xtables.FamilyOf(address), fenceTable).Has(fenceChain(address))
}

func (b Backend) fenced(family xtables.Family) (addresses []netip.Addr, err error) {
	request := b.table(family, fenceTable).Request(unix.NFT_MSG_GETSETELEM, netfilter.Text(unix.NFTA_SET_ELEM_LIST_SET, podsMap))
	err = b.Conn.Dump(request, func(item netfilter.Attributes, _ bool) bool {
		for _, element := range item.Get(unix.NFTA_SET_ELEM_LIST_ELEMENTS).All() {
			if address, ok := netip.AddrFromSlice(element.DataOf(unix.NFTA_SET_ELEM_KEY)); ok {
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

// ReadFences implements hostport.Fencer.
func (b Backend) ReadFences(ctx context.Context, family xtables.Family) (map[netip.Addr]hostport.InstalledFence, error) {
	addresses, err := b.fenced(family)
	if addresses == nil || err != nil {
		return nil, err
	}
	missing := NewTransaction(b.table(family, fenceTable))
	missingEarly := NewTransaction(b.table(family, tableName))
	if err := missing.addFenceHooks(ctx, missingEarly, addresses[0]); err != nil {
		return nil, err
	}
	fences := map[netip.Addr]hostport.InstalledFence{}
	for _, address := range addresses {
		chain, err := missing.table.Chain(ctx, fenceChain(address))
		if err != nil {
			return nil, err
		}
		var fence hostport.InstalledFence
		if chain != nil {
			for _, rule := range chain.Rules {
				fence.Digest, fence.Labels = rule.Comment, append(fence.Labels, rule.Comment)
			}
		}
		if len(missing.messages)+len(missingEarly.messages) > 0 {
			fence.Digest = ""
		}
		fences[address] = fence
	}
	return fences, nil
}

// addFenceHooks adds the base chains which fences need: to t those in their table, and to early those in the pods'.
func (t *Transaction) addFenceHooks(ctx context.Context, early *Transaction, like netip.Addr) error {
	err := t.addHooks(ctx, fenceHooks(like), func() { t.addFenceTable(like) })
	return errors.Join(err, early.addEarlyHooks(ctx))
}

// PrepareFences implements hostport.Fencer.
func (b Backend) PrepareFences(ctx context.Context, family xtables.Family, raise []hostport.Fence, lift []netip.Addr) (hostport.Transaction, error) {
	t, early := NewTransaction(b.table(family, fenceTable)), NewTransaction(b.table(family, tableName))
	fenced, err := b.fenced(family)
	switch {
	case err != nil:
	case len(raise) > 0:
		err = t.addFenceHooks(ctx, early, raise[0].Address)
	case !slices.ContainsFunc(fenced, func(address netip.Addr) bool { return !slices.Contains(lift, address) }):
		t.describe("delete table")
		t.request(unix.NFT_MSG_DELTABLE, 0)
		return TwoSteps{early, t}, early.removeEarlyHooks()
	}
	for _, fence := range raise {
		name := fenceChain(fence.Address)
		exists, unread := t.table.Has(name)
		err = errors.Join(err, unread)
		t.writeChain(chain{name: name}, exists, fenceRules(fence)...)
		t.mapAddress(fence.Address, name)
	}
	for _, address := range lift {
		t.describe("delete element", fmt.Sprintf("%s { %s }", podsMap, address))
		t.changeElement(unix.NFT_MSG_DELSETELEM, 0, podsMap, element(address.AsSlice()))
		t.FlushChain(fenceChain(address))
		t.DeleteChain(fenceChain(address))
	}
	return TwoSteps{t, early}, err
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

func (t *Transaction) removeEarlyHooks() error {
	for _, hook := range earlyHooks("") {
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
