package netfilter

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"
)

// info is the private data of an xtables extension. Both modes hand the kernel
// the same structs, those of linux/netfilter/xt_*.h.
type info []byte

// at reads zeros beyond the end.
func (i info) at(offset, length int) []byte {
	if offset+length > len(i) {
		return make([]byte, length)
	}
	return i[offset : offset+length]
}

func (i info) u8(offset int) uint8   { return i.at(offset, 1)[0] }
func (i info) u16(offset int) uint16 { return binary.NativeEndian.Uint16(i.at(offset, 2)) }
func (i info) u32(offset int) uint32 { return binary.NativeEndian.Uint32(i.at(offset, 4)) }

func (i info) text(offset, length int) string {
	return unix.ByteSliceToString(i.at(offset, length))
}

// matchExtension adds a match to the rule.
func (r *Rule) matchExtension(name string, revision uint8, data info) {
	understood := false
	switch {
	case name == "comment" && r.Comment == "":
		// iptables deletes by comparing matches in order, and ours have the comment first.
		r.Comment, understood = data.text(0, len(data)), !r.HasPorts()
	case name == "tcp" && data.u32(8) == 0, name == "udp" && data.u8(8) == 0:
		understood = r.matchPorts(data.u16(4), data.u16(6)) && data.u16(0) == 0 && data.u16(2) == 0xffff
	case name == "sctp":
		const flags, inverted, destPortsOnly = 284, 288, 2
		understood = data.u32(inverted) == 0 && r.matchPorts(data.u16(0), data.u16(2)) && data.u32(flags) == destPortsOnly
	case name == "multiport":
		understood = r.matchMultiport(data)
	case name == "addrtype" && revision == 1:
		const invertSource, invertDest = 1, 2
		flags := data.u32(4)
		understood = flags&^(invertSource|invertDest) == 0 &&
			r.SourceType.match(data.u16(0), flags&invertSource != 0) && r.DestType.match(data.u16(2), flags&invertDest != 0)
	case name == "conntrack" && revision >= 2 && r.States == 0:
		const matched, inverted, states, onlyStates, alias = 146, 148, 150, 1, 1 << 13
		if data.u16(matched)&^alias == onlyStates && data.u16(inverted) == 0 {
			r.States, understood = States(data.u16(states)), true
		}
	case name == "mark" && r.MarkBits == 0 && data.u32(0) == data.u32(4) && data.u8(8) == 0:
		r.MarkBits, understood = data.u32(0), true
	}
	r.More = r.More || !understood
}

// HasPorts reports whether there is a match on the destination port.
func (m *Match) HasPorts() bool { return m.LastPort != 0 || m.Multiport[0] != 0 }

// matchPorts keeps the first match on ports: a network's conditions come later.
func (m *Match) matchPorts(first, last uint16) bool {
	if m.HasPorts() {
		return false
	}
	if first != 0 || last != 0xffff {
		m.FirstPort, m.LastPort = first, last
	}
	return true
}

func (m *Match) matchMultiport(data info) bool {
	const destination, ports, isRange, inverted = 1, 2, 32, 47
	if m.HasPorts() || data.u8(0) != destination || data.u8(inverted) != 0 {
		return false
	}
	var list [MaxMultiport]uint16
	for i := range min(int(data.u8(1)), MaxMultiport) {
		if data.u8(isRange+i) != 0 {
			return false
		}
		list[i] = data.u16(ports + 2*i)
	}
	m.Multiport = list
	return true
}

func (l *Locality) match(types uint16, inverted bool) bool {
	switch {
	case types == 0:
	case types != 1<<unix.RTN_LOCAL || *l != 0:
		return false
	case inverted:
		*l = NotLocal
	default:
		*l = Local
	}
	return true
}

// targetExtension sets the rule's target.
func (r *Detail) targetExtension(family Family, name string, revision uint8, data info) {
	r.Target = name
	switch name {
	case "CT":
		const noTrack = 1 | 2 // XT_CT_NOTRACK and its alias
		if data.u16(0)&noTrack != 0 {
			r.Target = NoTrack
		}
		const zoneByMark = 16 // XT_CT_ZONE_MARK
		r.SetsConntrack = data.u16(0)&(noTrack|zoneByMark) != 0 || data.u16(2) != 0
	case NoTrack:
		r.SetsConntrack = true
	case Mark:
		r.SetBits = data.u32(0)
	case DNAT:
		address, port := data.at(4, 16), data.at(36, 2) // struct nf_nat_range
		if revision == 0 {
			address, port = data.at(8, 4), data.at(16, 2) // struct nf_nat_ipv4_multi_range_compat
		} else if family == IPv4 {
			address = address[:4]
		}
		addr, _ := netip.AddrFromSlice(address)
		r.To = netip.AddrPortFrom(addr, binary.BigEndian.Uint16(port))
	}
}
