package explain

import (
	"net/netip"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
)

// chainIndex is a chain as clients on other machines see it. Programs write a rule
// for each pod or Service, and with the index a packet is tried only on its own.
type chainIndex struct {
	rules []rule
	// positions are those of the rules that want a key. The others have the zero key.
	positions map[indexKey][]int
}

// indexKey has one field set.
type indexKey struct {
	dest    netip.Addr
	port    uint16
	in, out string
}

type familyChain struct {
	chain
	packets xtables.Family
}

// fromOutside is a ruleSource for a client on another machine, whose address is not known.
func (c *Checker) fromOutside(of chain, p packet) (rules []rule) {
	id := familyChain{of, p.family}
	index, known := c.indexes[id]
	if !known {
		index = c.index(c.rules(of), p.family)
		c.indexes[id] = index
	}
	if !p.dest.IsValid() {
		return index.rules
	}
	keys := []indexKey{{}, {dest: p.dest.Addr()}, {port: p.dest.Port()}, {out: p.out}}
	for _, link := range p.in {
		keys = append(keys, indexKey{in: link})
	}
	var positions []int
	for _, key := range keys {
		positions = append(positions, index.positions[key]...)
	}
	slices.Sort(positions)
	for _, position := range slices.Compact(positions) {
		rules = append(rules, index.rules[position])
	}
	return rules
}

// index settles each match on the source. It drops the rules for pods, and keeps one of a list of clients.
func (c *Checker) index(rules []rule, family xtables.Family) chainIndex {
	index := chainIndex{positions: map[indexKey][]int{}}
	hasNeighbours := func(sources netip.Prefix) bool {
		return slices.ContainsFunc(c.uplinks[family], func(u address) bool { return sources.Contains(u.Addr()) })
	}
	seen := map[netfilter.Rule]bool{}
	for _, r := range rules {
		r.fewClients = r.Source.IsValid() && !hasNeighbours(r.Source) || hasNeighbours(r.Not.Source)
		if r.fewClients && c.isInside(r.Source.Addr()) {
			continue
		}
		r.More = r.More || r.fewClients || r.Source.IsValid()
		r.Source, r.Not.Source = netip.Prefix{}, netip.Prefix{}
		if likeness := (netfilter.Rule{Match: r.Match, Target: r.Target}); r.fewClients {
			if seen[likeness] {
				continue
			}
			seen[likeness] = true
		}
		for _, key := range keysOf(r) {
			index.positions[key] = append(index.positions[key], len(index.rules))
		}
		index.rules = append(index.rules, r)
	}
	return index
}

// isInside reports whether the route to an address is by a link that leads to no other machine.
func (c *Checker) isInside(address netip.Addr) bool {
	link := c.linkTo(address)
	return link != allLinks && !slices.Contains(linkNames(c.uplinks[xtables.FamilyOf(address)]), link)
}

func keysOf(r rule) (keys []indexKey) {
	isExact := func(pattern string) bool { return pattern != "" && !strings.HasSuffix(pattern, "+") }
	switch {
	case r.Dest.IsSingleIP():
		return []indexKey{{dest: r.Dest.Addr()}}
	case r.LastPort != 0 && r.FirstPort == r.LastPort:
		return []indexKey{{port: r.LastPort}}
	case isExact(r.Out):
		return []indexKey{{out: r.Out}}
	case isExact(r.In):
		return []indexKey{{in: r.In}}
	}
	// Without multiport, this is the zero key.
	for i, port := range r.Multiport {
		if i == 0 || port != 0 {
			keys = append(keys, indexKey{port: port})
		}
	}
	return keys
}
