package netfilter

import (
	"slices"

	"golang.org/x/sys/unix"
)

// merger makes one complete list of rules out of dumps that commits interrupt.
//
// The kernel sends a dump in parts, and resumes by count. A commit between two
// parts makes it repeat rules or skip them, and in a burst of pods most dumps
// meet one. But each rule names the one before it, so a repeat can be dropped, a
// gap can be seen, and an earlier pass can fill it. The list then has every rule
// that was there throughout, in order, and perhaps some that came or went.
type merger struct {
	family Family
	known  map[uint64]*dumpedRule
	// pass counts the dumps; list is that of the latest.
	pass int
	list []*dumpedRule
}

// dumpedRule is a rule, with the handle of the one before it in its chain; 0 for none.
type dumpedRule struct {
	Rule
	chain  string
	before uint64
	// pass is the last in whose list it is.
	pass int
}

func (m *merger) restart() {
	if m.known == nil {
		m.known = map[uint64]*dumpedRule{}
	}
	m.pass, m.list = m.pass+1, m.list[:0]
}

// add takes the dump's next rule, and reports whether nothing is missing before it.
func (m *merger) add(item Attributes, interrupted bool) (complete bool) {
	handle := item.Get(unix.NFTA_RULE_HANDLE).Number()
	next := m.known[handle]
	if next == nil {
		next = &dumpedRule{Rule: decodeNFT(m.family, item), chain: item.Get(unix.NFTA_RULE_CHAIN).Text()}
		m.known[handle] = next
	}
	next.before = item.Get(unix.NFTA_RULE_POSITION).Number()

	end := len(m.list)
	defer func() { slices.Reverse(m.list[end:]) }()
	for ; next != nil && next.pass != m.pass; next = m.known[next.before] {
		next.pass, m.list = m.pass, append(m.list, next)
		if next.before == 0 {
			return !interrupted && len(m.list) == end+1 // a chain's head says nothing of the last one's tail
		}
	}
	return next != nil
}
