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
	statusDNAT    = 1 << 5 // IPS_DST_NAT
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
	fieldFamily
	fieldState
	fieldStatus
	fieldRandom
)

// decoder follows a rule's expressions. A match is a load, perhaps a mask, and
// a comparison, so it need only remember the last load.
type decoder struct {
	Detail
	// detailed is false for a reader of Rule alone, to whom all of Detail's other fields are More.
	detailed bool
	lookups  []lookup
	// key is the loads since the last match, of which a lookup may join several.
	key       []field
	family    Family
	loaded    field
	mask, xor []byte
	// immediates are what a nat expression will read, by register.
	immediates [unix.NFT_REG_MAX + 1]Attributes
}

func decodeNFT(family Family, rule Attributes) Rule {
	d := decoder{family: family}
	d.decode(rule)
	return d.Rule
}

func (d *decoder) decode(rule Attributes) {
	for kind, value := range rule.All() {
		switch kind {
		case unix.NFTA_RULE_HANDLE:
			d.Handle = value.Number()
		case unix.NFTA_RULE_EXPRESSIONS:
			for _, expression := range value.All() {
				d.step(expression)
			}
		case unix.NFTA_RULE_USERDATA:
			d.Comment = commentIn(value)
		}
	}
}

// commentIn finds type 0 among items of one byte of type and one of length.
func commentIn(data Attributes) (comment string) {
	for len(data) >= 2 && len(data) >= 2+int(data[1]) {
		end := 2 + int(data[1])
		if data[0] == 0 {
			comment = data[2:end].Text()
		}
		data = data[end:]
	}
	return comment
}

func (d *decoder) step(expression Attributes) {
	name, data := expression.Get(unix.NFTA_EXPR_NAME), expression.Get(unix.NFTA_EXPR_DATA)
	switch string(bytes.TrimRight(name, "\x00")) {
	case "counter":
	case "payload":
		d.load(d.payloadField(data))
	case "meta":
		key := data.NumberOf(unix.NFTA_META_KEY)
		if key == unix.NFT_META_MARK && data.Get(unix.NFTA_META_SREG) != nil {
			d.Target, d.SetBits = Mark, info(d.xor).u32(0)
		} else {
			d.load(metaFields[key])
		}
	case "fib":
		d.load(fibField(data))
	case "bitwise":
		d.mask, d.xor = data.DataOf(unix.NFTA_BITWISE_MASK), data.DataOf(unix.NFTA_BITWISE_XOR)
	case "cmp":
		understood := d.compare(data.NumberOf(unix.NFTA_CMP_OP), data.DataOf(unix.NFTA_CMP_DATA))
		d.More, d.key = d.More || !understood, nil
	case "range":
		understood := d.loaded == fieldPort && data.NumberOf(unix.NFTA_RANGE_OP) == unix.NFT_RANGE_EQ &&
			d.matchPorts(uint16(data.DataOf(unix.NFTA_RANGE_FROM_DATA).Number()), uint16(data.DataOf(unix.NFTA_RANGE_TO_DATA).Number()))
		d.More, d.key = d.More || !understood, nil
	case "lookup":
		d.lookup(data)
		d.key = nil
	case "numgen":
		d.load(fieldRandom)
	case "immediate":
		register := data.NumberOf(unix.NFTA_IMMEDIATE_DREG)
		if register == unix.NFT_REG_VERDICT {
			d.decide(data.Get(unix.NFTA_IMMEDIATE_DATA).Get(unix.NFTA_DATA_VERDICT))
		} else {
			d.immediates[min(register, unix.NFT_REG_MAX)] = data.DataOf(unix.NFTA_IMMEDIATE_DATA)
		}
	case "nat":
		d.nat(data)
	case "masq":
		d.Target = Masquerade
	case "redir":
		d.Target = Redirect
	case "tproxy":
		d.Target = TProxy
	case "reject":
		d.Target = Reject
	case "notrack":
		d.Target, d.SetsConntrack = NoTrack, true
	case "queue":
		d.Target = Queue
	case "ct":
		d.conntrack(data)
	case "match":
		d.matchExtension(data.TextOf(unix.NFTA_MATCH_NAME), uint8(data.NumberOf(unix.NFTA_MATCH_REV)), info(data.Get(unix.NFTA_MATCH_INFO)))
	case "target":
		d.targetExtension(d.family, data.TextOf(unix.NFTA_TARGET_NAME), uint8(data.NumberOf(unix.NFTA_TARGET_REV)), info(data.Get(unix.NFTA_TARGET_INFO)))
	default:
		d.load(fieldUnknown)
		d.More = true
	}
}

func (d *decoder) load(f field) {
	d.loaded, d.mask, d.xor = f, nil, nil
	if d.detailed {
		d.key = append(d.key, f)
	}
}

func (d *decoder) native() *Native {
	if d.Native == nil {
		d.Native = &Native{}
	}
	return d.Native
}

// AddressLayout gives the length of an address in a family's header, and the
// offset of the source, which the destination follows.
func AddressLayout(family Family) (sourceOffset, length uint32) {
	if family == IPv6 {
		return 8, 16
	}
	return 12, 4
}

func (d *decoder) payloadField(data Attributes) field {
	base := data.NumberOf(unix.NFTA_PAYLOAD_BASE)
	offset, length := uint32(data.NumberOf(unix.NFTA_PAYLOAD_OFFSET)), uint32(data.NumberOf(unix.NFTA_PAYLOAD_LEN))
	source, size := AddressLayout(d.family)
	switch {
	case base == unix.NFT_PAYLOAD_TRANSPORT_HEADER && offset == 2 && length == 2:
		return fieldPort
	case base == unix.NFT_PAYLOAD_TRANSPORT_HEADER && offset == 0 && length == 4:
		return fieldPorts
	case base != unix.NFT_PAYLOAD_NETWORK_HEADER:
		return fieldUnknown
	case length == 1 && (offset == 9 && d.family == IPv4 || offset == 6 && d.family == IPv6):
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
	if data.NumberOf(unix.NFTA_FIB_RESULT) == unix.NFT_FIB_RESULT_ADDRTYPE {
		switch data.NumberOf(unix.NFTA_FIB_FLAGS) {
		case unix.NFTA_FIB_F_SADDR:
			return fieldSourceType
		case unix.NFTA_FIB_F_DADDR:
			return fieldDestType
		}
	}
	return fieldUnknown
}

func (d *decoder) conntrack(data Attributes) {
	key, sets := data.NumberOf(unix.NFTA_CT_KEY), data.Get(unix.NFTA_CT_SREG) != nil
	switch {
	case key == unix.NFT_CT_LABELS && sets:
		d.native().SetsLabel = true
	case key == unix.NFT_CT_STATE:
		d.load(fieldState)
	case key == unix.NFT_CT_STATUS && !sets:
		d.load(fieldStatus)
	default:
		d.load(fieldUnknown)
		d.More = true
		d.SetsConntrack = d.SetsConntrack || sets && key == unix.NFT_CT_ZONE
	}
}

// statesIn converts nftables' bits. The first four are as in xt_conntrack, and "untracked" is not.
func statesIn(bits uint32) States {
	const common, untracked, untrackedInXtables = 0x0f, 1 << 6, 1 << 8
	if bits&untracked != 0 {
		return States(bits&common) | untrackedInXtables
	}
	return States(bits & common)
}

// metaFields gives fieldUnknown for any other key.
var metaFields = map[uint64]field{
	unix.NFT_META_L4PROTO: fieldProtocol,
	unix.NFT_META_NFPROTO: fieldFamily,
	unix.NFT_META_MARK:    fieldMark,
	unix.NFT_META_LEN:     fieldLength,
	unix.NFT_META_IIFNAME: fieldIn,
	unix.NFT_META_OIFNAME: fieldOut,
}

// compare reports whether it understood the comparison.
func (d *decoder) compare(op uint64, value Attributes) bool {
	port := uint16(value.Number())
	equal, unequal, word := op == unix.NFT_CMP_EQ, op == unix.NFT_CMP_NEQ, info(value).u32(0)
	switch {
	case d.loaded == fieldPort && op == unix.NFT_CMP_GTE:
		return d.matchPorts(port, 0xffff)
	case d.loaded == fieldPort && op == unix.NFT_CMP_LTE && d.LastPort == 0xffff:
		d.LastPort = port
	case d.loaded == fieldLength && unequal && word&TagBit != 0:
		d.tag(word)
	case d.loaded == fieldSourceType && (equal || unequal):
		return word == unix.RTN_LOCAL && d.SourceType.match(1<<unix.RTN_LOCAL, unequal)
	case d.loaded == fieldDestType && (equal || unequal):
		return word == unix.RTN_LOCAL && d.DestType.match(1<<unix.RTN_LOCAL, unequal)
	case d.loaded == fieldState && unequal && word == 0 && d.States == 0:
		d.States = statesIn(info(d.mask).u32(0))
	case d.loaded == fieldStatus && unequal && word == 0 && d.States == 0 && info(d.mask).u32(0) == statusDNAT:
		d.States = StateDNAT
	case unequal && d.detailed:
		return d.invert(value)
	case !equal:
		return false
	case d.loaded == fieldRandom:
		// Whichever number comes up, the packet takes one of the rule's ways.
	case d.loaded == fieldFamily:
		d.family = Family(value.Number()) // in an inet table, this gives the layout of what follows
		d.Only = d.family
		return d.detailed
	case d.loaded == fieldProtocol && d.Protocol == 0:
		d.Protocol = uint8(value.Number())
	case d.loaded == fieldPort, d.loaded == fieldPorts:
		return d.matchPorts(port, port) && d.loaded == fieldPort
	case d.loaded == fieldSource:
		return d.address(&d.Source, value)
	case d.loaded == fieldDest:
		return d.address(&d.Dest, value)
	case d.loaded == fieldAddresses:
		return d.address(&d.Source, value[:len(value)/2]) && d.address(&d.Dest, value[len(value)/2:])
	case d.loaded == fieldMark && word != 0 && bytes.Equal(d.mask, value):
		d.MarkBits = word
	case d.loaded == fieldIn:
		d.In = linkName(value)
	case d.loaded == fieldOut:
		d.Out = linkName(value)
	default:
		return false
	}
	return true
}

// invert reports whether it understood a comparison for inequality.
func (d *decoder) invert(value Attributes) bool {
	switch {
	case d.loaded == fieldSource && !d.Not.Source.IsValid():
		return d.address(&d.Not.Source, value)
	case d.loaded == fieldDest && !d.Not.Dest.IsValid():
		return d.address(&d.Not.Dest, value)
	case d.loaded == fieldIn && d.Not.In == "":
		d.Not.In = linkName(value)
	case d.loaded == fieldOut && d.Not.Out == "":
		d.Not.Out = linkName(value)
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
func (d *decoder) address(into *netip.Prefix, value []byte) (ok bool) {
	_, size := AddressLayout(d.family)
	var address, mask [16]byte
	for i := range copy(address[:], value) {
		mask[i] = 0xff
	}
	copy(mask[:], d.mask)
	*into, ok = prefix(address[:size], mask[:size])
	return ok
}

func (d *decoder) tag(value uint32) {
	native := d.native()
	if len(native.Tags) == 0 {
		bare := Match{Protocol: d.Protocol, FirstPort: d.FirstPort, LastPort: d.LastPort}
		*native = Native{Conditional: d.Match != bare || native.PortSet != ""}
		d.Match = bare
	}
	native.Tags = append(native.Tags, value)
}

func (d *decoder) lookup(data Attributes) {
	set := data.TextOf(unix.NFTA_LOOKUP_SET)
	register := data.Get(unix.NFTA_LOOKUP_DREG)
	vmap := register != nil && register.Number() == unix.NFT_REG_VERDICT
	switch {
	case data.NumberOf(unix.NFTA_LOOKUP_FLAGS)&unix.NFT_LOOKUP_F_INV != 0:
		d.More = true
	case d.detailed && d.mask == nil && (vmap || d.loaded != fieldSource): // a set of sources may be a huge block list
		d.lookups = append(d.lookups, lookup{set, d.key, vmap})
	case d.detailed && vmap:
		d.lookups = append(d.lookups, lookup{set, []field{fieldUnknown}, vmap})
	case vmap, d.detailed, d.loaded != fieldPort:
		d.More = true
	case register != nil:
		d.native().PortMap = set
	default:
		d.native().PortSet = set
	}
}

func (d *decoder) decide(verdict Attributes) {
	switch int32(verdict.NumberOf(unix.NFTA_VERDICT_CODE)) {
	case verdictDrop:
		d.Target = Drop
	case verdictAccept:
		if d.Target != TProxy { // which lets the packet pass too
			d.Target = Accept
		}
	case unix.NFT_RETURN:
		d.Target = Return
	case unix.NFT_GOTO:
		d.Goto, d.More = true, d.More || !d.detailed
		fallthrough
	case unix.NFT_JUMP:
		d.Target = verdict.TextOf(unix.NFTA_VERDICT_CHAIN)
	}
}

func (d *decoder) nat(data Attributes) {
	if data.NumberOf(unix.NFTA_NAT_TYPE) != unix.NFT_NAT_DNAT {
		d.Target = SNAT
		return
	}
	read := func(kind uint16) Attributes {
		return d.immediates[min(data.NumberOf(kind), unix.NFT_REG_MAX)]
	}
	address, _ := netip.AddrFromSlice(read(unix.NFTA_NAT_REG_ADDR_MIN))
	d.Target, d.To = DNAT, netip.AddrPortFrom(address, binary.BigEndian.Uint16(info(read(unix.NFTA_NAT_REG_PROTO_MIN)).at(0, 2)))
}
