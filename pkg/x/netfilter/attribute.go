package netfilter

import (
	"encoding/binary"
	"iter"

	"github.com/mdlayher/netlink"
	"github.com/mdlayher/netlink/nlenc"
	"golang.org/x/sys/unix"
)

// Attributes is a run of netlink attributes in a reply, or the value of one. It
// is read in place, because a dump may hold 200,000 rules and netlink's decoder
// copies each value at every level. Numbers are big-endian, as everywhere in netfilter.
type Attributes []byte

// All yields each attribute's type and value.
func (a Attributes) All() iter.Seq2[uint16, Attributes] {
	return func(yield func(uint16, Attributes) bool) {
		for rest := a; len(rest) >= unix.NLA_HDRLEN; {
			length := int(binary.NativeEndian.Uint16(rest))
			if length < unix.NLA_HDRLEN || length > len(rest) {
				return
			}
			kind := binary.NativeEndian.Uint16(rest[2:]) &^ (unix.NLA_F_NESTED | unix.NLA_F_NET_BYTEORDER)
			if !yield(kind, rest[unix.NLA_HDRLEN:length]) {
				return
			}
			rest = rest[min((length+3)&^3, len(rest)):]
		}
	}
}

// Get returns the first attribute of that type, or nil.
func (a Attributes) Get(kind uint16) Attributes {
	for found, value := range a.All() {
		if found == kind {
			return value
		}
	}
	return nil
}

// Number reads a value of any width; zero if it is absent.
func (a Attributes) Number() (number uint64) {
	for _, b := range a {
		number = number<<8 | uint64(b)
	}
	return number
}

// Text reads a value that ends at its first NUL.
func (a Attributes) Text() string { return unix.ByteSliceToString(a) }

// NumberOf reads the first attribute of that type as a number.
func (a Attributes) NumberOf(kind uint16) uint64 { return a.Get(kind).Number() }

// TextOf reads the first attribute of that type as text.
func (a Attributes) TextOf(kind uint16) string { return a.Get(kind).Text() }

// DataOf returns the value that nf_tables has wrapped in the first attribute of that type.
func (a Attributes) DataOf(kind uint16) Attributes { return a.Get(kind).Get(unix.NFTA_DATA_VALUE) }

// Bytes makes an attribute of a value as it is.
func Bytes(kind uint16, value []byte) netlink.Attribute {
	return netlink.Attribute{Type: kind, Data: value}
}

// Text makes an attribute of a string.
func Text(kind uint16, text string) netlink.Attribute {
	return Bytes(kind, nlenc.Bytes(text))
}

// Uint32 makes an attribute of a number.
func Uint32(kind uint16, number uint32) netlink.Attribute {
	return Bytes(kind, binary.BigEndian.AppendUint32(nil, number))
}

// Uint64 makes an attribute of a number.
func Uint64(kind uint16, number uint64) netlink.Attribute {
	return Bytes(kind, binary.BigEndian.AppendUint64(nil, number))
}

// Nested makes an attribute that holds others, which must be less than 64 KiB in all.
func Nested(kind uint16, inner ...netlink.Attribute) netlink.Attribute {
	return Bytes(kind|netlink.Nested, marshal(inner...))
}

func marshal(attributes ...netlink.Attribute) Attributes {
	data, err := netlink.MarshalAttributes(attributes)
	if err != nil {
		panic(err) // only for a length that overflows, and callers split long lists
	}
	return data
}
