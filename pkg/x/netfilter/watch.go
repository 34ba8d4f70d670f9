package netfilter

import (
	"slices"

	"golang.org/x/sys/unix"
)

// Change says how much of the ruleset changed between two polls.
type Change uint8

// The changes, from the least to the greatest.
const (
	Unchanged Change = iota
	// RulesetChanged is any commit, to any table.
	RulesetChanged
	// WatchedChainChanged means that a watched chain came, went, or has another
	// number of rules or of jumps to it. Of a legacy table only the built-in
	// chains are watched, because the others cost a copy of the whole table.
	WatchedChainChanged
)

// ChainName names a chain, in nf_tables and in the legacy tables alike.
type ChainName struct {
	Family       Family
	Table, Chain string
}

// Watcher polls the ruleset at a cost that does not grow with its size. A
// subscription would cover only nf_tables, can overflow, and makes the kernel
// describe each rule that anybody writes. It is for one goroutine.
type Watcher struct {
	Chains []ChainName

	conn Conn
	// noNftables stops the polling of a kernel that would run modprobe for each request.
	noNftables bool
	generation uint32
	nftChains  []chainOutline
	legacy     []legacyOutline
}

// chainOutline is zero for a chain that does not exist. The kernel never reuses a table's handle.
type chainOutline struct{ tableHandle, handle, use uint64 }

// legacyOutline has the sizes of a table, and of those of its built-in chains that are watched.
type legacyOutline struct {
	family        Family
	name          string
	entries, size uint32
	builtIn       [5]uint32
}

// Poll compares the ruleset with that of the last call. What cannot be read counts as absent.
func (w *Watcher) Poll() Change { return max(w.pollNftables(), w.pollLegacy()) }

// RetryNftables has the next Poll ask for nf_tables again, if the kernel had none.
func (w *Watcher) RetryNftables() { w.noNftables = false }

func (w *Watcher) pollNftables() Change {
	if w.noNftables {
		return Unchanged
	}
	defer w.conn.Close() // a DEL takes a slower way while any program has a netfilter socket open
	generation, err := w.conn.Generation()
	if w.noNftables = Absent(err); err != nil || generation == w.generation {
		return Unchanged
	}
	before := w.nftChains
	w.generation, w.nftChains = generation, make([]chainOutline, len(w.Chains))
	for i, name := range w.Chains {
		table := NFT{Conn: &w.conn, Family: name.Family, Name: name.Table}
		if chain, _ := table.describe(name.Chain); chain != nil {
			handle, _ := table.handle()
			w.nftChains[i] = chainOutline{handle, chain.NumberOf(unix.NFTA_CHAIN_HANDLE), chain.NumberOf(unix.NFTA_CHAIN_USE)}
		}
	}
	if slices.Equal(before, w.nftChains) {
		return RulesetChanged
	}
	return WatchedChainChanged
}

func (w *Watcher) pollLegacy() Change {
	before := w.legacy
	w.legacy = nil
	for _, family := range []Family{IPv4, IPv6} {
		names, _ := LegacyTables(family)
		for _, name := range names {
			w.legacy = append(w.legacy, w.legacyOutlineOf(family, name))
		}
	}
	switch {
	case slices.Equal(before, w.legacy):
		return Unchanged
	case slices.EqualFunc(before, w.legacy, func(a, b legacyOutline) bool { return a.builtIn == b.builtIn }):
		return RulesetChanged
	}
	return WatchedChainChanged
}

// legacyOutlineOf reads struct ipt_getinfo: the name, the valid hooks, where each
// built-in chain starts, where its policy is, and the table's entries and size.
func (w *Watcher) legacyOutlineOf(family Family, name string) legacyOutline {
	const starts, policies = nameLength + 4, nameLength + 24
	outline := legacyOutline{family: family, name: name}
	header, err := legacyHeader(family, name)
	if err != nil {
		return outline
	}
	outline.entries, outline.size = header.u32(infoLength-8), header.u32(infoLength-4)
	for hook, chain := range hookNames {
		if slices.Contains(w.Chains, ChainName{family, name, chain}) {
			outline.builtIn[hook] = header.u32(policies+4*hook) - header.u32(starts+4*hook)
		}
	}
	return outline
}
