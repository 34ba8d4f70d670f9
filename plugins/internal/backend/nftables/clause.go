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

func ruleOf(clauses ...clause) rule { return rule{clauses: clauses} }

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

func masked(mask []byte) expr.Any {
	return &expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: uint32(len(mask)), Mask: mask, Xor: make([]byte, len(mask))}
}

func equals(value []byte) expr.Any { return compare(expr.CmpOpEq, value) }

// transportField loads bytes of the TCP, UDP or SCTP header.
func transportField(register, offset, length uint32) expr.Any {
	return &expr.Payload{DestRegister: register, Base: expr.PayloadBaseTransportHeader, Offset: offset, Len: length}
}

var (
	sourcePort = transportField(1, 0, 2)
	destPort   = transportField(1, 2, 2)
)

// verbatim has no expressions: a rule with it must go through the nft program.
func verbatim(words []string) clause { return clause{text: strings.Join(words, " ")} }

// tagMatch is true of every packet.
func tagMatch(tag uint32) clause {
	return newClause(fmt.Sprintf("meta length != %d", tag), meta(expr.MetaKeyLEN), compare(expr.CmpOpNeq, hostOrder(tag)))
}

func portRange(protocol hostport.Protocol, first, last uint16) clause {
	text := fmt.Sprintf("%s dport %s", protocol, hostport.Span(first, int(last-first)+1))
	isProtocol := equals([]byte{byte(protocol)})
	return newClause(text, meta(expr.MetaKeyL4PROTO), isProtocol, destPort, isBetween(first, last))
}

// isBetween compares the port that was loaded.
func isBetween(first, last uint16) expr.Any {
	if first == last {
		return equals(wireOrder(first))
	}
	return &expr.Range{Op: expr.CmpOpEq, Register: 1, FromData: wireOrder(first), ToData: wireOrder(last)}
}

// portIn narrows a portRange.
func portIn(protocol hostport.Protocol, ports []netfilter.PortPair) clause {
	if isContiguous(ports) {
		return clause{}
	}
	lookup := &expr.Lookup{SourceRegister: 1}
	return clause{text: protocol.String() + " dport", expressions: []expr.Any{destPort, lookup}, ports: ports, lookup: lookup}
}

// address loads the source (0) or the destination (1), and names it.
func address(like netip.Addr, which uint32) (name string, load expr.Any) {
	family := xtables.FamilyOf(like)
	offset, length := netfilter.AddressLayout(family)
	return family.Keyword() + []string{" saddr", " daddr"}[which],
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: offset + which*length, Len: length}
}

func matchAddress(which uint32, op expr.CmpOp, prefix netip.Prefix) clause {
	if !prefix.IsValid() {
		return clause{}
	}
	name, load := address(prefix.Addr(), which)
	if op == expr.CmpOpNeq {
		name += " !="
	}
	value := prefix.Addr().AsSlice()
	if prefix.IsSingleIP() {
		return newClause(name+" "+prefix.Addr().String(), load, compare(op, value))
	}
	mask := masked(net.CIDRMask(prefix.Bits(), 8*len(value)))
	return newClause(name+" "+prefix.String(), load, mask, compare(op, value))
}

func sourceIn(prefix netip.Prefix) clause    { return matchAddress(0, expr.CmpOpEq, prefix) }
func destIn(prefix netip.Prefix) clause      { return matchAddress(1, expr.CmpOpEq, prefix) }
func destOutside(prefix netip.Prefix) clause { return matchAddress(1, expr.CmpOpNeq, prefix) }

func isLocal(field string) clause {
	load := &expr.Fib{Register: 1, FlagSADDR: field == "saddr", FlagDADDR: field == "daddr", ResultADDRTYPE: true}
	local := equals(hostOrder(unix.RTN_LOCAL))
	return newClause("fib "+field+" type local", load, local).needing(fibModule)
}

// masqLabel is the conntrack label of a connection that went through a mapping, and so may be masqueraded. Other programs
// overwrite the packet's mark and the connection's, but a label can only be added.
const masqLabel = 113

var (
	labelBits = []byte{masqLabel / 8: 1 << (masqLabel % 8), 15: 0}

	hasLabel = newClause(fmt.Sprint("ct label ", masqLabel),
		conntrack(expr.CtKeyLABELS), masked(labelBits), compare(expr.CmpOpNeq, make([]byte, 16)))
	setLabel = newClause(fmt.Sprint("ct label set ", masqLabel),
		&expr.Immediate{Register: 1, Data: labelBits},
		&expr.Ct{Key: expr.CtKeyLABELS, Register: 1, SourceRegister: true},
	).needing(labelModule)
)

// dnat looks the port up in a map, so that a packet costs the same however many there are.
func dnat(protocol hostport.Protocol, pod netip.Addr, ports []netfilter.PortPair) clause {
	to := &expr.Immediate{Register: 1, Data: pod.AsSlice()}
	translate := &expr.NAT{
		Type: expr.NATTypeDestNAT, Family: uint32(xtables.FamilyOf(pod)), RegAddrMin: 1, RegProtoMin: 2, Specified: true,
	}
	target := netip.AddrPortFrom(pod, ports[0].Value).String()
	if len(ports) == 1 {
		port := &expr.Immediate{Register: 2, Data: wireOrder(ports[0].Value)}
		return newClause("dnat to "+target, to, port, translate).needing(natModule)
	}
	lookup := &expr.Lookup{SourceRegister: 2, DestRegister: 2, IsDestRegSet: true}
	key := transportField(2, 2, 2) // the destination port, in the register that the map reads
	text := fmt.Sprintf("dnat to %s : %s dport map", target[:strings.LastIndex(target, ":")], protocol)
	return clause{text: text, expressions: []expr.Any{to, key, lookup, translate}, ports: ports, lookup: lookup, module: natModule}
}

var (
	sourceIsLocal = isLocal("saddr")
	destIsLocal   = isLocal("daddr")

	masquerade     = newClause("masquerade", &expr.Masq{}).needing(masqModule)
	drop           = newClause("drop", &expr.Verdict{Kind: expr.VerdictDrop})
	accept         = newClause("accept", &expr.Verdict{Kind: expr.VerdictAccept})
	returnToCaller = newClause("return", &expr.Verdict{Kind: expr.VerdictReturn})
)

func jump(chain string) clause {
	return newClause("jump "+chain, &expr.Verdict{Kind: expr.VerdictJump, Chain: chain})
}
