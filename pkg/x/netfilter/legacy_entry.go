package netfilter

import (
	"bytes"
)

// entry is a struct ipt_entry or ip6t_entry, with its matches and its target.
type entry struct {
	info
	*entryLayout
}

type entryLayout struct {
	family Family
	// address is the length of the four addresses and masks that come first.
	address int
	// The rest are offsets, but for the flags for "has a protocol" and goto.
	protocol, flags, targetOffset, matches int
	protocolFlag, gotoFlag                 uint8
}

var (
	layoutV4 = entryLayout{family: IPv4, address: 4, protocol: 80, flags: 82, targetOffset: 88, matches: 112, gotoFlag: 2}
	layoutV6 = entryLayout{family: IPv6, address: 16, protocol: 128, flags: 131, targetOffset: 140, matches: alignLikeCounters(148) + 16, protocolFlag: 1, gotoFlag: 4}
)

const invertedIn, invertedOut, invertedSource, invertedDest, invertedProtocol = 0x01, 0x02, 0x08, 0x10, 0x40

// An extension starts with its size, name and revision.
const (
	extensionHeader = 32
	interfaceLength = 16
)

// entry returns the entry at an offset; an empty one if it does not fit.
func (t legacyTable) entry(offset int) entry {
	layout := &layoutV4
	if t.family == IPv6 {
		layout = &layoutV6
	}
	rest := t.entries[offset:]
	target, length := int(rest.u16(layout.targetOffset)), int(rest.u16(layout.targetOffset+2))
	if target < layout.matches || length < target+extensionHeader || length > len(rest) {
		return entry{nil, layout}
	}
	return entry{rest[:length], layout}
}

func (e entry) target() info { return e.info[e.u16(e.targetOffset):] }

func (e entry) chainHead() (name string, ok bool) {
	if !bytes.HasPrefix(e.target()[2:], []byte("ERROR\x00")) {
		return "", false
	}
	return e.target().text(extensionHeader, 30), true
}

// verdict reads the nameless standard target: an offset to jump to, or a negative verdict.
func (e entry) verdict() (verdict int, ok bool) {
	return int(int32(e.target().u32(extensionHeader))), e.target().u8(2) == 0
}

func (e entry) rule(chainAt map[int]string) Rule {
	r := e.detail(chainAt)
	r.More = r.More || r.Goto || r.Not != Inverted{}
	return r.Rule
}

func (e entry) detail(chainAt map[int]string) (r Detail) {
	size := e.address
	var sourceOK, destOK bool
	r.Source, sourceOK = prefix(e.at(0, size), e.at(2*size, size))
	r.Dest, destOK = prefix(e.at(size, size), e.at(3*size, size))
	r.In, r.Out = e.text(4*size, interfaceLength), e.text(4*size+interfaceLength, interfaceLength)
	flags, inverted := e.u8(e.flags), e.u8(e.flags+1)
	r.Goto = flags&e.gotoFlag != 0
	r.More = !sourceOK || !destOK || flags&^(e.protocolFlag|e.gotoFlag) != 0 || // fragments
		inverted&^(invertedSource|invertedDest|invertedIn|invertedOut) != 0
	if inverted&invertedSource != 0 {
		r.Source, r.Not.Source = r.Not.Source, r.Source
	}
	if inverted&invertedDest != 0 {
		r.Dest, r.Not.Dest = r.Not.Dest, r.Dest
	}
	if inverted&invertedIn != 0 {
		r.In, r.Not.In = "", r.In
	}
	if inverted&invertedOut != 0 {
		r.Out, r.Not.Out = "", r.Out
	}
	if inverted&invertedProtocol == 0 {
		r.Protocol = uint8(e.u16(e.protocol))
	}

	for matches := e.info[e.matches:e.u16(e.targetOffset)]; len(matches) > 0; {
		length := int(matches.u16(0))
		if length < extensionHeader || length > len(matches) {
			break
		}
		r.matchExtension(matches.text(2, 29), matches.u8(31), matches[extensionHeader:length])
		matches = matches[length:]
	}

	target := e.target()
	switch verdict, standard := e.verdict(); {
	case !standard:
		r.targetExtension(e.family, target.text(2, 29), target.u8(31), target[extensionHeader:])
	case verdict == -1:
		r.Target = Drop
	case verdict == -2:
		r.Target = Accept
	case verdict == -5:
		r.Target = Return
	default:
		r.Target = chainAt[verdict]
	}
	return r
}
