package netfilter

import (
	"bytes"
	"net/netip"

	"golang.org/x/sys/unix"
)

// RawRule is a rule in nf_tables as the kernel sent it. One pod's call passes
// over the rules of all others, and decodes only those that it wants.
type RawRule struct {
	Handle uint64

	family Family
	item   Attributes
	// before is the handle of the rule before it in its chain, or 0. pass is the
	// merger's last in whose list it is.
	before uint64
	pass   int
}

// Decode reads the whole rule.
func (r *RawRule) Decode() Rule { return decodeNFT(r.family, r.item) }

// Comment reads the comment of a native rule.
func (r *RawRule) Comment() string {
	return commentIn(r.item.Get(unix.NFTA_RULE_USERDATA))
}

// MayName is false if the address is nowhere in the rule. It decodes nothing.
func (r *RawRule) MayName(address netip.Addr) bool { return bytes.Contains(r.item, address.AsSlice()) }

// Ports reads no further than the rule's first match on the destination port.
// They are all zero if it has none.
func (r *RawRule) Ports() (protocol uint8, first, last uint16) {
	d := decoder{family: r.family}
	for _, expression := range r.item.Get(unix.NFTA_RULE_EXPRESSIONS).All() {
		d.step(expression)
		if d.LastPort != 0 && d.LastPort != 0xffff { // a range may come as two comparisons
			break
		}
	}
	return d.Protocol, d.FirstPort, d.LastPort
}
