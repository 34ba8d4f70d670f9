package netfilter

import (
	"slices"

	"golang.org/x/sys/unix"
)

// stitcher makes one whole list of rules out of dumps that others' commits cut into.
//
// The kernel sends a dump in parts, and resumes by count. A commit between two
// parts makes it repeat rules or skip them, and in a burst of pods most dumps
// meet one. But each rule names the one before it, so a repeat can be dropped, a
// gap can be seen, and an earlier pass can fill it. The list then has every rule
// that was there throughout, in order, and perhaps some that came or went.
type stitcher struct {
	family Family
	known  map[uint64]*link
	// pass counts the dumps; list is that of the latest.
	pass int
	list []*link
}

// link is a rule, with the handle of the one before it in its chain; 0 for none.
type link struct {
	Rule
	chain  string
	before uint64
	// pass is the last in whose list it is.
	pass int
}

func (s *stitcher) restart() {
	if s.known == nil {
		s.known = map[uint64]*link{}
	}
	s.pass, s.list = s.pass+1, s.list[:0]
}

// add takes the dump's next rule, and reports whether nothing is missing before it.
func (s *stitcher) add(item Attributes, seam bool) (whole bool) {
	handle := item.Get(unix.NFTA_RULE_HANDLE).Number()
	next := s.known[handle]
	if next == nil {
		next = &link{Rule: decodeNFT(s.family, item), chain: item.Get(unix.NFTA_RULE_CHAIN).Text()}
		s.known[handle] = next
	}
	next.before = item.Get(unix.NFTA_RULE_POSITION).Number()

	end := len(s.list)
	defer func() { slices.Reverse(s.list[end:]) }()
	for ; next != nil && next.pass != s.pass; next = s.known[next.before] {
		next.pass, s.list = s.pass, append(s.list, next)
		if next.before == 0 {
			return !seam && len(s.list) == end+1 // a chain's head says nothing of the last one's tail
		}
	}
	return next != nil
}
