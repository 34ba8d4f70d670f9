package netfilter

import (
	"context"
	"slices"

	"golang.org/x/sys/unix"
)

// lookup is a set or a verdict map, and the fields that make up its key.
type lookup struct {
	set  string
	key  []field
	vmap bool
}

// mostCases bounds the rules that one rule's sets are turned into.
const mostCases = 1 << 16

// Details returns a chain's rules. One with a set or a verdict map comes once for each element.
func (t NFT) Details(ctx context.Context, chain string) (details []Detail, err error) {
	raw, err := t.RawRules(ctx, chain, nil)
	for i, rule := range raw {
		d := decoder{family: t.Family, detailed: true}
		d.decode(rule.item)
		d.Number = i + 1
		cases := []Detail{d.Detail}
		for _, l := range d.lookups {
			elements, err := t.elements(ctx, l.set)
			if err != nil {
				return nil, err
			}
			cases = l.expand(cases, elements, d.family)
		}
		details = append(details, cases...)
	}
	return details, err
}

func (l lookup) expand(cases []Detail, elements []Attributes, family Family) (expanded []Detail) {
	// The start of a range looks like a single value.
	const keyEnd = 10 // NFTA_SET_ELEM_KEY_END
	opaque := len(cases)*len(elements) > mostCases
	for _, element := range elements {
		opaque = opaque || element.Get(unix.NFTA_SET_ELEM_FLAGS) != nil || element.Get(keyEnd) != nil
	}
	if opaque && !l.vmap {
		elements = elements[:1]
	}
	for _, detail := range cases {
		for _, element := range elements {
			d := decoder{Detail: detail, family: family, detailed: true}
			if verdict := element.Get(unix.NFTA_SET_ELEM_DATA).Get(unix.NFTA_DATA_VERDICT); verdict != nil {
				d.decide(verdict)
			}
			understood := !opaque && d.matchKey(l.key, info(element.DataOf(unix.NFTA_SET_ELEM_KEY)))
			d.More = d.More || !understood
			expanded = append(expanded, d.Detail)
		}
	}
	return slices.Compact(expanded)
}

// matchKey reports whether it understood the key. Each part starts a register of four bytes.
func (d *decoder) matchKey(fields []field, key info) bool {
	_, address := AddressLayout(d.family)
	lengths := map[field]int{
		fieldProtocol: 1, fieldPort: 2, fieldState: 4, fieldRandom: 4,
		fieldSource: int(address), fieldDest: int(address), fieldIn: interfaceLength, fieldOut: interfaceLength,
	}
	offset := 0
	for _, d.loaded = range fields {
		length := lengths[d.loaded]
		if d.loaded == fieldState {
			d.States = statesIn(key.u32(offset))
		} else if length == 0 || !d.compare(unix.NFT_CMP_EQ, key.at(offset, length)) {
			return false
		}
		offset += (length + 3) &^ 3
	}
	return true
}
