package explain

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/explain/trace"
)

// dnatPriority is that of iptables' nat table, and the usual one of nftables' NAT chains.
const dnatPriority = -100

// baseChain is a chain that has a hook.
type baseChain struct {
	chain
	hook     trace.Hook
	priority int32
	nat      bool
	// tableHandle is higher for the newer of two tables in nf_tables.
	tableHandle uint64
}

// ruleset reads the rules of one network namespace, in all stores, and each chain
// only once. What cannot be read counts as empty, because the inventory reports it.
type ruleset struct {
	// ctx is that of the one command which the ruleset serves, since it reads on first use.
	ctx  context.Context
	conn *netfilter.Conn
	// bases are in the order of their priorities.
	bases   []baseChain
	legacy  trace.Snapshot
	chains  map[chain][]rule
	indexes map[familyChain]chainIndex
	// listings have the lines of a chain's policy and rules, as its own tool prints them.
	listings map[chain][]string
}

func readRuleset(ctx context.Context, conn *netfilter.Conn) *ruleset {
	s := &ruleset{
		ctx: ctx, conn: conn, legacy: trace.TakeSnapshot(ctx),
		chains: map[chain][]rule{}, indexes: map[familyChain]chainIndex{}, listings: map[chain][]string{},
	}
	for table := range s.legacy {
		for hook := range trace.Ingress {
			builtIn := chain{hostport.Legacy, table.Family, table.Name, builtInChain(hook)}
			s.bases = append(s.bases,
				baseChain{chain: builtIn, hook: hook, priority: dnatPriority, nat: table.Name == "nat"})
		}
	}
	for _, family := range []netfilter.Family{netfilter.IPv4, netfilter.IPv6, netfilter.Inet, unix.NFPROTO_NETDEV} {
		s.readNFTBases(family)
	}
	slices.SortStableFunc(s.bases, func(a, b baseChain) int {
		return cmp.Or(cmp.Compare(a.priority, b.priority), cmp.Compare(a.table, b.table))
	})
	return s
}

func (s *ruleset) readNFTBases(family netfilter.Family) {
	const tableHandle = 4 // NFTA_TABLE_HANDLE
	awake := map[string]uint64{}
	_ = s.conn.Dump(netfilter.Nftables(unix.NFT_MSG_GETTABLE, family), func(table netfilter.Attributes, _ bool) bool {
		if table.NumberOf(unix.NFTA_TABLE_FLAGS)&unix.NFT_TABLE_F_DORMANT == 0 {
			awake[table.TextOf(unix.NFTA_TABLE_NAME)] = table.NumberOf(tableHandle)
		}
		return true
	})
	_ = s.conn.Dump(netfilter.Nftables(unix.NFT_MSG_GETCHAIN, family), func(item netfilter.Attributes, _ bool) bool {
		table, hook := item.TextOf(unix.NFTA_CHAIN_TABLE), item.Get(unix.NFTA_CHAIN_HOOK)
		if hook == nil || awake[table] == 0 {
			return true
		}
		base := baseChain{
			chain:       chain{hostport.Nftables, family, table, item.TextOf(unix.NFTA_CHAIN_NAME)},
			hook:        trace.Hook(hook.NumberOf(unix.NFTA_HOOK_HOOKNUM)),
			priority:    int32(hook.NumberOf(unix.NFTA_HOOK_PRIORITY)),
			nat:         item.TextOf(unix.NFTA_CHAIN_TYPE) == "nat",
			tableHandle: awake[table],
		}
		if family == unix.NFPROTO_NETDEV {
			base.hook = trace.Ingress
		}
		if base.isIptables() {
			base.store = hostport.IptablesNFT
		}
		s.bases = append(s.bases, base)
		return true
	})
}

// isIptables tells iptables-nft's chains from native ones, by the names that iptables gives its own.
func (b baseChain) isIptables() bool {
	return slices.Contains(xtables.Families(), b.family) && b.name == builtInChain(b.hook) &&
		slices.Contains([]string{"raw", "mangle", "nat", "filter", "security"}, b.table)
}

func builtInChain(hook trace.Hook) string { return strings.ToUpper(hook.String()) }

// hooked returns the chains that see a family's packets at a hook.
func (s *ruleset) hooked(family xtables.Family, hook trace.Hook) []baseChain {
	return slices.DeleteFunc(slices.Clone(s.bases), func(base baseChain) bool {
		return base.hook != hook || base.family != family && base.family != netfilter.Inet
	})
}

// rules returns a chain's rules, and then its policy if it is a base chain that drops.
func (s *ruleset) rules(c chain) []rule {
	if rules, known := s.chains[c]; known {
		return rules
	}
	details := s.legacy[c.legacyTable()].Chain(c.name)
	if c.store != hostport.Legacy {
		table := netfilter.NFT{Conn: s.conn, Family: c.family, Name: c.table}
		details, _ = table.Details(s.ctx, c.name)
		if drops, _ := table.DropsByDefault(c.name); drops {
			details = append(details, c.dropPolicy().Detail)
		}
	}
	s.chains[c] = c.with(details)
	return s.chains[c]
}

// ruleOf looks up the rule that an event names by its handle.
func (s *ruleset) ruleOf(e trace.Event) rule {
	c := chain{hostport.IptablesNFT, e.Family, e.Table, e.Chain}
	if !slices.ContainsFunc(s.bases, func(base baseChain) bool { return base.named(c.name) == c }) {
		c.store = hostport.Nftables
	}
	if e.Handle == 0 {
		return c.dropPolicy()
	}
	rules := s.rules(c)
	for _, r := range rules {
		if r.Handle == e.Handle {
			return r
		}
	}
	// It was deleted since, so it has no place among the others.
	deleted := rule{chain: c}
	deleted.Number, deleted.Handle = len(rules)+1, e.Handle
	return deleted
}
