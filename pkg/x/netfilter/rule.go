// Package netfilter reads netfilter rules straight from the kernel: legacy
// xtables through getsockopt, nf_tables through netlink. It needs no program
// and takes no lock, so rules can be seen when iptables is broken or busy.
//
// It understands the matches and targets that host ports are made of, and says
// of a rule with any other only that it has more.
//
// No library serves for this. go-iptables runs a program, google/nftables drops
// or fails on expressions that it does not know and cannot read a table while
// others change it, and nothing in Go reads legacy tables.
//
// The package is shared with the plugins, and has no compatibility promise.
package netfilter

import (
	"context"
	"math/bits"
	"net/netip"
)

// Targets that are not chains. A native nftables verdict gets the same name.
const (
	Accept     = "ACCEPT"
	Drop       = "DROP"
	Return     = "RETURN"
	DNAT       = "DNAT"
	Mark       = "MARK"
	Masquerade = "MASQUERADE"
	SNAT       = "SNAT"
	Reject     = "REJECT"
	Redirect   = "REDIRECT"
	NoTrack    = "NOTRACK"
	TProxy     = "TPROXY"
	Queue      = "NFQUEUE"
)

// Locality is a match on whether an address belongs to this node.
type Locality uint8

// The zero Locality matches any address.
const (
	Local Locality = iota + 1
	NotLocal
)

// States is a set of conntrack states, as xt_conntrack numbers them.
type States uint16

// The states of the first packet to a host port, and of its reply.
const (
	StateEstablished States = 1 << 1
	StateNew         States = 1 << 3
	StateDNAT        States = 1 << 7
)

// MaxMultiport is the most ports that one multiport match holds.
const MaxMultiport = 15

// Match is the part of a rule that selects packets. A zero field selects all.
type Match struct {
	Source, Dest         netip.Prefix
	SourceType, DestType Locality
	In, Out              string
	Protocol             uint8
	// FirstPort to LastPort is a range of destination ports.
	FirstPort, LastPort uint16
	// Multiport is a list of destination ports, padded with zeros.
	Multiport [MaxMultiport]uint16
	// MarkBits must all be set in the packet's mark.
	MarkBits uint32
	// States is what a conntrack match admits.
	States States
	// More is true if the rule has a match that no field describes.
	More bool
}

// Rule is one rule. Two that were written alike are equal but for their handles.
type Rule struct {
	Match
	Comment string
	// Target is a chain's name or one of the constants.
	Target string
	// To is the DNAT's destination; its port is zero if PortMap gives it.
	To netip.AddrPort
	// SetBits are what a Mark target sets.
	SetBits uint32

	// Handle identifies the rule in nf_tables.
	Handle uint64
	// Native is what only nftables' own rules have; nil in most rules.
	Native *Native
}

// Native holds the parts of a rule that iptables cannot express.
type Native struct {
	// PortSet names a set that holds the destination ports.
	PortSet string
	// PortMap names a map from the destination port to the DNAT's port.
	PortMap string
	// SetsLabel is true if the rule adds a conntrack label.
	SetsLabel bool
	// Tags are the values of "meta length != N" matches, which are always true
	// and so let a rule carry numbers. Matches ahead of the tags, other than
	// protocol and port, are left out of Match and set Conditional.
	Tags        []uint32
	Conditional bool
}

// Chain is a chain's rules, in order.
type Chain struct {
	Rules []Rule
	// References counts the rules anywhere that jump to it.
	References int
}

// Table is one of iptables' tables, in either mode. A table that the kernel
// does not have has no chains.
type Table interface {
	// Has reports whether the chain exists.
	Has(chain string) (bool, error)
	// Chain returns nil if the chain does not exist.
	Chain(ctx context.Context, name string) (*Chain, error)
	// Names lists the chains.
	Names(ctx context.Context) ([]string, error)
	// HasRules reports whether any chain has a rule.
	HasRules() (bool, error)
	// DropsByDefault reports whether a built-in chain's policy is DROP.
	DropsByDefault(chain string) (bool, error)
}

// prefix makes a prefix of an address and its mask. An all-zero mask gives the
// zero prefix, and a mask with holes is not ok.
func prefix(address, mask []byte) (p netip.Prefix, ok bool) {
	length, ones := 0, 0
	for i, b := range mask {
		if length == 8*i {
			length += bits.LeadingZeros8(^b)
		}
		ones += bits.OnesCount8(b)
	}
	if ones == 0 {
		return netip.Prefix{}, true
	}
	addr, ok := netip.AddrFromSlice(address)
	return netip.PrefixFrom(addr, length), ok && ones == length
}
