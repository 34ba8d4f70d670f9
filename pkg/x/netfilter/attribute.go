package netfilter

import (
	"bytes"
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
func (a Attributes) Text() string {
	text, _, _ := bytes.Cut(a, []byte{0})
	return string(text)
}

// Text makes an attribute of a string.
func Text(kind uint16, text string) netlink.Attribute {
	return netlink.Attribute{Type: kind, Data: nlenc.Bytes(text)}
}

// Uint32 makes an attribute of a number.
func Uint32(kind uint16, number uint32) netlink.Attribute {
	return netlink.Attribute{Type: kind, Data: binary.BigEndian.AppendUint32(nil, number)}
}

// Uint64 makes an attribute of a number.
func Uint64(kind uint16, number uint64) netlink.Attribute {
	return netlink.Attribute{Type: kind, Data: binary.BigEndian.AppendUint64(nil, number)}
}

// Nested makes an attribute that holds others, which must be less than 64 KiB in all.
func Nested(kind uint16, inner ...netlink.Attribute) netlink.Attribute {
	return netlink.Attribute{Type: kind | netlink.Nested, Data: marshal(inner...)}
}

func marshal(attributes ...netlink.Attribute) Attributes {
	data, err := netlink.MarshalAttributes(attributes)
	if err != nil {
		panic(err) // only for a length that overflows, and callers split long lists
	}
	return data
}
