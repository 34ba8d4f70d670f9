package netfilter

import (
	"bytes"
	"encoding/binary"
	"iter"

	"golang.org/x/sys/unix"
)

// Attributes is a run of netlink attributes, or the value of one. Reading never
// copies and never panics: a dump may hold 200,000 rules, written by anybody.
// Numbers are big-endian, as everywhere in netfilter.
type Attributes []byte

func align(length int) int { return (length + 3) &^ 3 }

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
			rest = rest[min(align(length), len(rest)):]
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

// Add appends an attribute. Its value must be shorter than 64 KiB.
func (a Attributes) Add(kind uint16, value []byte) Attributes {
	a = binary.NativeEndian.AppendUint16(a, uint16(unix.NLA_HDRLEN+len(value)))
	a = binary.NativeEndian.AppendUint16(a, kind)
	return append(append(a, value...), make([]byte, align(len(value))-len(value))...)
}

// AddNested appends an attribute that holds others.
func (a Attributes) AddNested(kind uint16, inner Attributes) Attributes {
	return a.Add(kind|unix.NLA_F_NESTED, inner)
}

// AddText appends a string.
func (a Attributes) AddText(kind uint16, text string) Attributes {
	return a.Add(kind, append([]byte(text), 0))
}

// AddUint32 appends a number.
func (a Attributes) AddUint32(kind uint16, number uint32) Attributes {
	return a.Add(kind, binary.BigEndian.AppendUint32(nil, number))
}

// AddUint64 appends a number.
func (a Attributes) AddUint64(kind uint16, number uint64) Attributes {
	return a.Add(kind, binary.BigEndian.AppendUint64(nil, number))
}
