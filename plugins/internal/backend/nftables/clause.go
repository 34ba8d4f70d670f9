package nftables

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"strings"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// rule is a rule to be written.
type rule struct {
	clauses []clause
	comment string
}

// clause is a match or a statement, both as nft's text and as the expressions that
// nft makes of that text. The zero clause says nothing.
type clause struct {
	text        string
	expressions []expr.Any
	// ports, if set, are the anonymous set or map that lookup uses, and that ends the text.
	ports  []netfilter.PortPair
	lookup *expr.Lookup
	// module is the kernel module that it needs beside nf_tables, if any.
	module string
}

func (c clause) String() string {
	if c.lookup == nil {
		return c.text
	}
	elements := make([]string, len(c.ports))
	for i, pair := range c.ports {
		if elements[i] = fmt.Sprint(pair.Key); c.lookup.IsDestRegSet {
			elements[i] = fmt.Sprintf("%d : %d", pair.Key, pair.Value)
		}
	}
	return c.text + " { " + strings.Join(elements, ", ") + " }"
}

func (r rule) String() string {
	var words []string
	for _, c := range r.clauses {
		if c.text != "" {
			words = append(words, c.String())
		}
	}
	if r.comment != "" {
		words = append(words, fmt.Sprintf("comment %q", r.comment))
	}
	return strings.Join(words, " ")
}

func newClause(text string, expressions ...expr.Any) clause {
	return clause{text: text, expressions: expressions}
}

func (c clause) needing(module string) clause {
	c.module = module
	return c
}

func compare(op expr.CmpOp, value []byte) expr.Any {
	return &expr.Cmp{Op: op, Register: 1, Data: value}
}
func meta(key expr.MetaKey) expr.Any { return &expr.Meta{Key: key, Register: 1} }
func hostOrder(number uint32) []byte { return binary.NativeEndian.AppendUint32(nil, number) }
func wireOrder(port uint16) []byte   { return binary.BigEndian.AppendUint16(nil, port) }

func bitwise(mask, xor []byte) expr.Any {
	return &expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: uint32(len(mask)), Mask: mask, Xor: xor}
}

func destPort(register uint32) expr.Any {
	return &expr.Payload{DestRegister: register, Base: expr.PayloadBaseTransportHeader, Offset: 2, Len: 2}
}

// verbatim has no expressions: a rule with it must go through the nft program.
func verbatim(words []string) clause { return clause{text: strings.Join(words, " ")} }

// tagMatch is true of every packet.
func tagMatch(tag uint32) clause {
	return newClause(fmt.Sprintf("meta length != %d", tag), meta(expr.MetaKeyLEN), compare(expr.CmpOpNeq, hostOrder(tag)))
}

func portRange(protocol hostport.Protocol, first, last uint16) clause {
	c := newClause(fmt.Sprintf("%s dport %s", protocol, hostport.Span(first, int(last-first)+1)),
		meta(expr.MetaKeyL4PROTO), compare(expr.CmpOpEq, []byte{byte(protocol)}), destPort(1))
	if first == last {
		c.expressions = append(c.expressions, compare(expr.CmpOpEq, wireOrder(first)))
	} else {
		c.expressions = append(c.expressions, &expr.Range{Op: expr.CmpOpEq, Register: 1, FromData: wireOrder(first), ToData: wireOrder(last)})
	}
	return c
}

// portIn narrows a portRange.
func portIn(protocol hostport.Protocol, ports []netfilter.PortPair) clause {
	if isContiguous(ports) {
		return clause{}
	}
	lookup := &expr.Lookup{SourceRegister: 1}
	return clause{text: protocol.String() + " dport", expressions: []expr.Any{destPort(1), lookup}, ports: ports, lookup: lookup}
}

// address loads the source (0) or the destination (1), and names it.
func address(like netip.Addr, which uint32) (name string, load expr.Any) {
	family := xtables.FamilyOf(like)
	offset, length := netfilter.AddressLayout(family)
	return familyName(family) + []string{" saddr", " daddr"}[which],
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: offset + which*length, Len: length}
}

func addressIn(which uint32, prefix netip.Prefix) clause {
	if !prefix.IsValid() {
		return clause{}
	}
	name, load := address(prefix.Addr(), which)
	value := prefix.Addr().AsSlice()
	if prefix.IsSingleIP() {
		return newClause(fmt.Sprint(name, " ", prefix.Addr()), load, compare(expr.CmpOpEq, value))
	}
	mask := bitwise(net.CIDRMask(prefix.Bits(), 8*len(value)), make([]byte, len(value)))
	return newClause(fmt.Sprint(name, " ", prefix), load, mask, compare(expr.CmpOpEq, value))
}

func sourceIn(prefix netip.Prefix) clause { return addressIn(0, prefix) }
func destIn(prefix netip.Prefix) clause   { return addressIn(1, prefix) }

func destIsNot(excluded netip.Addr) clause {
	name, load := address(excluded, 1)
	return newClause(fmt.Sprint(name, " != ", excluded), load, compare(expr.CmpOpNeq, excluded.AsSlice()))
}

func sourceIsLocal() clause {
	return newClause("fib saddr type local", &expr.Fib{Register: 1, FlagSADDR: true, ResultADDRTYPE: true}, compare(expr.CmpOpEq, hostOrder(unix.RTN_LOCAL))).
		needing(fibModule)
}

func destIsLocal() clause {
	return newClause("fib daddr type local", &expr.Fib{Register: 1, FlagDADDR: true, ResultADDRTYPE: true}, compare(expr.CmpOpEq, hostOrder(unix.RTN_LOCAL))).
		needing(fibModule)
}

// masqLabel is the conntrack label of a connection that went through a mapping and must be masqueraded. Other programs
// overwrite the packet's mark and the connection's, but a label can only be added.
const masqLabel = 113

func labelBits() []byte {
	bits := make([]byte, 16)
	bits[masqLabel/8] = 1 << (masqLabel % 8)
	return bits
}

func hasLabel() clause {
	none := make([]byte, 16)
	load := &expr.Ct{Key: expr.CtKeyLABELS, Register: 1}
	return newClause(fmt.Sprint("ct label ", masqLabel), load, bitwise(labelBits(), none), compare(expr.CmpOpNeq, none))
}

func setLabel() clause {
	value := &expr.Immediate{Register: 1, Data: labelBits()}
	set := &expr.Ct{Key: expr.CtKeyLABELS, Register: 1, SourceRegister: true}
	return newClause(fmt.Sprint("ct label set ", masqLabel), value, set).needing(labelModule)
}

// dnat looks the port up in a map, so that a packet costs the same however many there are.
func dnat(protocol hostport.Protocol, pod netip.Addr, ports []netfilter.PortPair) clause {
	to := &expr.Immediate{Register: 1, Data: pod.AsSlice()}
	translate := &expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(xtables.FamilyOf(pod)), RegAddrMin: 1, RegProtoMin: 2, Specified: true}
	target := netip.AddrPortFrom(pod, ports[0].Value).String()
	if len(ports) == 1 {
		return newClause("dnat to "+target, to, &expr.Immediate{Register: 2, Data: wireOrder(ports[0].Value)}, translate).needing("nft_nat")
	}
	lookup := &expr.Lookup{SourceRegister: 2, DestRegister: 2, IsDestRegSet: true}
	text := fmt.Sprintf("dnat to %s : %s dport map", target[:strings.LastIndex(target, ":")], protocol)
	return clause{text, []expr.Any{to, destPort(2), lookup, translate}, ports, lookup, "nft_nat"}
}

func masquerade() clause { return newClause("masquerade", &expr.Masq{}).needing(masqModule) }
func drop() clause       { return newClause("drop", &expr.Verdict{Kind: expr.VerdictDrop}) }

func accept() clause         { return newClause("accept", &expr.Verdict{Kind: expr.VerdictAccept}) }
func returnToCaller() clause { return newClause("return", &expr.Verdict{Kind: expr.VerdictReturn}) }

func jump(chain string) clause {
	return newClause("jump "+chain, &expr.Verdict{Kind: expr.VerdictJump, Chain: chain})
}

func familyName(family netfilter.Family) string {
	switch family {
	case netfilter.IPv6:
		return "ip6"
	case netfilter.Inet:
		return "inet"
	}
	return "ip"
}
