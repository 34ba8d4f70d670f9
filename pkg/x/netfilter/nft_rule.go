package netfilter

import (
	"bytes"
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"
)

const (
	verdictDrop   = 0
	verdictAccept = 1
	// TagBit is set in every tag, which is thus more than any packet's length.
	TagBit = 1 << 31
)

// field is what a register was loaded with.
type field uint8

const (
	fieldUnknown field = iota
	fieldProtocol
	fieldSource
	fieldDest
	fieldAddresses // source and destination in one load
	fieldPort
	fieldPorts // source and destination in one load
	fieldMark
	fieldLength
	fieldIn
	fieldOut
	fieldSourceType
	fieldDestType
)

// machine follows a rule's expressions. A match is a load, perhaps a mask, and
// a comparison, so it need only remember the last load.
type machine struct {
	Rule
	family    Family
	loaded    field
	mask, xor []byte
	// immediates are what a nat expression will read, by register.
	immediates [unix.NFT_REG_MAX + 1]Attributes
}

func decodeNFT(family Family, rule Attributes) Rule {
	m := machine{family: family}
	for kind, value := range rule.All() {
		switch kind {
		case unix.NFTA_RULE_HANDLE:
			m.Handle = value.Number()
		case unix.NFTA_RULE_EXPRESSIONS:
			for _, expression := range value.All() {
				m.step(expression.Get(unix.NFTA_EXPR_NAME), expression.Get(unix.NFTA_EXPR_DATA))
			}
		case unix.NFTA_RULE_USERDATA:
			m.readComment(value)
		}
	}
	return m.Rule
}

// readComment finds type 0 among items of one byte of type and one of length.
func (m *machine) readComment(data []byte) {
	for len(data) >= 2 && len(data) >= 2+int(data[1]) {
		end := 2 + int(data[1])
		if data[0] == 0 {
			m.Comment = Attributes(data[2:end]).Text()
		}
		data = data[end:]
	}
}

func (m *machine) step(name, data Attributes) {
	value := func(kind uint16) Attributes { return data.Get(kind).Get(unix.NFTA_DATA_VALUE) }
	switch string(bytes.TrimRight(name, "\x00")) {
	case "counter":
	case "payload":
		m.load(m.payloadField(data))
	case "meta":
		m.meta(data)
	case "fib":
		m.load(fibField(data))
	case "bitwise":
		m.mask, m.xor = value(unix.NFTA_BITWISE_MASK), value(unix.NFTA_BITWISE_XOR)
	case "cmp":
		understood := m.compare(data.Get(unix.NFTA_CMP_OP).Number(), value(unix.NFTA_CMP_DATA))
		m.More = m.More || !understood
	case "range":
		understood := m.loaded == fieldPort && data.Get(unix.NFTA_RANGE_OP).Number() == unix.NFT_RANGE_EQ &&
			m.matchPorts(uint16(value(unix.NFTA_RANGE_FROM_DATA).Number()), uint16(value(unix.NFTA_RANGE_TO_DATA).Number()))
		m.More = m.More || !understood
	case "lookup":
		m.lookup(data)
	case "immediate":
		m.immediate(data.Get(unix.NFTA_IMMEDIATE_DREG).Number(), data.Get(unix.NFTA_IMMEDIATE_DATA))
	case "nat":
		m.nat(data)
	case "masq":
		m.Target = Masquerade
	case "match":
		m.matchExtension(data.Get(unix.NFTA_MATCH_NAME).Text(), uint8(data.Get(unix.NFTA_MATCH_REV).Number()), info(data.Get(unix.NFTA_MATCH_INFO)))
	case "target":
		m.targetExtension(m.family, data.Get(unix.NFTA_TARGET_NAME).Text(), uint8(data.Get(unix.NFTA_TARGET_REV).Number()), info(data.Get(unix.NFTA_TARGET_INFO)))
	default:
		m.load(fieldUnknown)
		m.More = true
	}
}

func (m *machine) load(f field) { m.loaded, m.mask, m.xor = f, nil, nil }

func (m *machine) native() *Native {
	if m.Native == nil {
		m.Native = &Native{}
	}
	return m.Native
}

// AddressLayout gives the length of an address in a family's header, and the
// offset of the source, which the destination follows.
func AddressLayout(family Family) (sourceOffset, length uint32) {
	if family == IPv6 {
		return 8, 16
	}
	return 12, 4
}

func (m *machine) payloadField(data Attributes) field {
	base := data.Get(unix.NFTA_PAYLOAD_BASE).Number()
	offset, length := uint32(data.Get(unix.NFTA_PAYLOAD_OFFSET).Number()), uint32(data.Get(unix.NFTA_PAYLOAD_LEN).Number())
	source, size := AddressLayout(m.family)
	switch {
	case base == unix.NFT_PAYLOAD_TRANSPORT_HEADER && offset == 2 && length == 2:
		return fieldPort
	case base == unix.NFT_PAYLOAD_TRANSPORT_HEADER && offset == 0 && length == 4:
		return fieldPorts
	case base != unix.NFT_PAYLOAD_NETWORK_HEADER:
		return fieldUnknown
	case length == 1 && (offset == 9 && m.family == IPv4 || offset == 6 && m.family == IPv6):
		return fieldProtocol
	case offset == source && length == 2*size:
		return fieldAddresses
	case offset == source && length <= size:
		return fieldSource
	case offset == source+size && length <= size:
		return fieldDest
	}
	return fieldUnknown
}

func fibField(data Attributes) field {
	if data.Get(unix.NFTA_FIB_RESULT).Number() == unix.NFT_FIB_RESULT_ADDRTYPE {
		switch data.Get(unix.NFTA_FIB_FLAGS).Number() {
		case unix.NFTA_FIB_F_SADDR:
			return fieldSourceType
		case unix.NFTA_FIB_F_DADDR:
			return fieldDestType
		}
	}
	return fieldUnknown
}

func (m *machine) meta(data Attributes) {
	key := data.Get(unix.NFTA_META_KEY).Number()
	switch {
	case data.Get(unix.NFTA_META_SREG) != nil && key == unix.NFT_META_MARK:
		m.Target, m.SetBits = Mark, info(m.xor).u32(0)
	case key == unix.NFT_META_L4PROTO:
		m.load(fieldProtocol)
	case key == unix.NFT_META_MARK:
		m.load(fieldMark)
	case key == unix.NFT_META_LEN:
		m.load(fieldLength)
	case key == unix.NFT_META_IIFNAME:
		m.load(fieldIn)
	case key == unix.NFT_META_OIFNAME:
		m.load(fieldOut)
	default:
		m.load(fieldUnknown)
	}
}

// compare reports whether it understood the comparison.
func (m *machine) compare(op uint64, value Attributes) bool {
	equal, unequal, word := op == unix.NFT_CMP_EQ, op == unix.NFT_CMP_NEQ, info(value).u32(0)
	switch {
	case m.loaded == fieldPort && op == unix.NFT_CMP_GTE:
		return m.matchPorts(uint16(value.Number()), 0xffff)
	case m.loaded == fieldPort && op == unix.NFT_CMP_LTE && m.LastPort == 0xffff:
		m.LastPort = uint16(value.Number())
	case m.loaded == fieldLength && unequal && word&TagBit != 0:
		m.tag(word)
	case m.loaded == fieldSourceType && (equal || unequal):
		return word == unix.RTN_LOCAL && m.SourceType.match(1<<unix.RTN_LOCAL, unequal)
	case m.loaded == fieldDestType && (equal || unequal):
		return word == unix.RTN_LOCAL && m.DestType.match(1<<unix.RTN_LOCAL, unequal)
	case !equal:
		return false
	case m.loaded == fieldProtocol && m.Protocol == 0:
		m.Protocol = uint8(value.Number())
	case m.loaded == fieldPort, m.loaded == fieldPorts:
		return m.matchPorts(uint16(value.Number()), uint16(value.Number())) && m.loaded == fieldPort
	case m.loaded == fieldSource:
		return m.address(&m.Source, value)
	case m.loaded == fieldDest:
		return m.address(&m.Dest, value)
	case m.loaded == fieldAddresses:
		return m.address(&m.Source, value[:len(value)/2]) && m.address(&m.Dest, value[len(value)/2:])
	case m.loaded == fieldMark && bytes.Equal(m.mask, value):
		m.MarkBits = word
	case m.loaded == fieldIn:
		m.In = linkName(value)
	case m.loaded == fieldOut:
		m.Out = linkName(value)
	default:
		return false
	}
	return true
}

func linkName(value Attributes) string {
	if name := value.Text(); len(name) < len(value) {
		return name
	}
	return string(value) + "+" // with no NUL it is a prefix, which iptables writes so
}

// address reads a comparison with an address's first bytes, perhaps masked.
func (m *machine) address(into *netip.Prefix, value []byte) (ok bool) {
	_, size := AddressLayout(m.family)
	var address, mask [16]byte
	for i := range copy(address[:], value) {
		mask[i] = 0xff
	}
	copy(mask[:], m.mask)
	*into, ok = prefix(address[:size], mask[:size])
	return ok
}

func (m *machine) tag(value uint32) {
	native := m.native()
	if len(native.Tags) == 0 {
		bare := Match{Protocol: m.Protocol, FirstPort: m.FirstPort, LastPort: m.LastPort}
		*native = Native{Conditional: m.Match != bare || native.PortSet != ""}
		m.Match = bare
	}
	native.Tags = append(native.Tags, value)
}

func (m *machine) lookup(data Attributes) {
	set := data.Get(unix.NFTA_LOOKUP_SET).Text()
	switch {
	case m.loaded != fieldPort || data.Get(unix.NFTA_LOOKUP_FLAGS).Number()&unix.NFT_LOOKUP_F_INV != 0:
		m.More = true
	case data.Get(unix.NFTA_LOOKUP_DREG) != nil:
		m.native().PortMap = set
	default:
		m.native().PortSet = set
	}
}

func (m *machine) immediate(register uint64, data Attributes) {
	if register != unix.NFT_REG_VERDICT {
		m.immediates[min(register, unix.NFT_REG_MAX)] = data.Get(unix.NFTA_DATA_VALUE)
		return
	}
	verdict := data.Get(unix.NFTA_DATA_VERDICT)
	switch int32(verdict.Get(unix.NFTA_VERDICT_CODE).Number()) {
	case verdictDrop:
		m.Target = Drop
	case verdictAccept:
		m.Target = Accept
	case unix.NFT_RETURN:
		m.Target = Return
	case unix.NFT_GOTO:
		m.More = true
		fallthrough
	case unix.NFT_JUMP:
		m.Target = verdict.Get(unix.NFTA_VERDICT_CHAIN).Text()
	}
}

func (m *machine) nat(data Attributes) {
	if data.Get(unix.NFTA_NAT_TYPE).Number() != unix.NFT_NAT_DNAT {
		return
	}
	read := func(kind uint16) Attributes {
		return m.immediates[min(data.Get(kind).Number(), unix.NFT_REG_MAX)]
	}
	address, _ := netip.AddrFromSlice(read(unix.NFTA_NAT_REG_ADDR_MIN))
	m.Target, m.To = DNAT, netip.AddrPortFrom(address, binary.BigEndian.Uint16(info(read(unix.NFTA_NAT_REG_PROTO_MIN)).at(0, 2)))
}
