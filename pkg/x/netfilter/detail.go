package netfilter

import "net/netip"

// Detail is a rule, or a chain's policy, for a reader that follows a packet through
// other programs' rules. Its More is true only of what these fields do not describe either.
type Detail struct {
	Rule
	// Number is the rule's place in its chain, from 1; zero for the policy.
	Number int
	// Packets is the counter of a legacy rule.
	Packets uint64
	// Not is what its inverted matches leave out.
	Not Inverted
	// Only is set if a rule of an inet table is for one family.
	Only Family
	// Goto is true if a packet does not come back from the target chain.
	Goto bool
	// SetsConntrack is true if the rule exempts a packet from conntrack, or puts it in a zone.
	SetsConntrack bool
}

// Inverted are the matches of a rule that a packet must not meet. A zero field leaves out none.
type Inverted struct {
	Source, Dest netip.Prefix
	In, Out      string
}
