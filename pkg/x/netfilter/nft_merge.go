package netfilter

import (
	"slices"

	"golang.org/x/sys/unix"
)

// merger makes one complete list of a chain's rules out of dumps that commits interrupt.
//
// The kernel sends a dump in parts, and resumes by count. A commit between two
// parts makes it repeat rules or skip them, and in a burst of pods most dumps
// meet one. But each rule names the one before it, so a repeat can be dropped, a
// gap can be seen, and an earlier pass can fill it. The list then has every rule
// that was there throughout, in order, and perhaps some that came or went.
type merger struct {
	family Family
	known  map[uint64]*RawRule
	// pass counts the dumps; list is that of the latest.
	pass int
	list []*RawRule
	// interrupted is true if the ruleset changed at any time during the dumps.
	interrupted bool
}

func (m *merger) restart() {
	if m.known == nil {
		m.known = map[uint64]*RawRule{}
	}
	m.pass, m.list = m.pass+1, m.list[:0]
}

// add takes the dump's next rule, and reports whether nothing is missing before it.
func (m *merger) add(item Attributes, interrupted bool) (complete bool) {
	handle := item.NumberOf(unix.NFTA_RULE_HANDLE)
	next := m.known[handle]
	if next == nil {
		next = &RawRule{Handle: handle, family: m.family, item: item}
		m.known[handle] = next
	}
	next.before = item.NumberOf(unix.NFTA_RULE_POSITION)

	m.interrupted = m.interrupted || interrupted || m.pass > 1

	end := len(m.list)
	defer func() { slices.Reverse(m.list[end:]) }()
	for ; next != nil && next.pass != m.pass; next = m.known[next.before] {
		next.pass, m.list = m.pass, append(m.list, next)
		if next.before == 0 {
			return true
		}
	}
	return next != nil
}

// chainList does the same for chains, which do not name their neighbours. Two
// that come one after the other with no interruption have no lasting chain
// between them, so the list is complete when such pairs, from any of the dumps,
// lead from its start to its end.
type chainList struct {
	// next has the first chain under the zero key, and the zero value after the last.
	next map[chainKey]listedChain
	last chainKey
}

type chainKey struct {
	table  string
	handle uint64
}

type listedChain struct {
	chainKey
	item Attributes
}

func (l *chainList) add(item Attributes, interrupted bool) bool {
	key := chainKey{item.TextOf(unix.NFTA_CHAIN_TABLE), item.NumberOf(unix.NFTA_CHAIN_HANDLE)}
	if !interrupted {
		l.next[l.last] = listedChain{key, item}
	}
	l.last = key
	return true
}

func (l *chainList) end() { l.next[l.last] = listedChain{} }

func (l *chainList) of(table string) (chains []Attributes, complete bool) {
	var at listedChain
	for range len(l.next) { // the pairs of a table that was replaced can form a loop
		if at, complete = l.next[at.chainKey]; at.item == nil {
			return chains, complete
		}
		if at.table == table {
			chains = append(chains, at.item)
		}
	}
	return nil, false
}
