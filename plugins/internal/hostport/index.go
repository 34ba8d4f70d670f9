package hostport

import (
	"cmp"
	"net/netip"
	"slices"
)

// Index finds the DNAT rules of a port, in the order in which they match.
type Index map[Port][]DNATRule

// IndexOf indexes DNAT rules.
func IndexOf(dnats []DNATRule) Index {
	ix := make(Index, len(dnats))
	for _, f := range dnats {
		ix[f.Port] = append(ix[f.Port], f)
	}
	return ix
}

// Match returns the DNAT rule that takes traffic to a port of a local address.
// The zero address stands for one that no DNAT rule names.
func (ix Index) Match(port Port, address netip.Addr) (DNATRule, bool) {
	for _, f := range ix[port] {
		if !f.HostIP.IsValid() || f.HostIP == address {
			return f, true
		}
	}
	return DNATRule{}, false
}

// Overlapping returns those of the DNAT rules that match a packet which the index matches too.
func (ix Index) Overlapping(dnats []DNATRule) (overlapping []DNATRule) {
	for _, f := range dnats {
		if slices.ContainsFunc(ix[f.Port], func(other DNATRule) bool { return hostIPsOverlap(f.HostIP, other.HostIP) }) {
			overlapping = append(overlapping, f)
		}
	}
	return overlapping
}

// Unmatched returns those of the DNAT rules that the index would deliver elsewhere, or not at all.
func (ix Index) Unmatched(dnats []DNATRule) []DNATRule {
	return slices.DeleteFunc(slices.Clone(dnats), func(f DNATRule) bool {
		return slices.ContainsFunc(ix[f.Port], func(other DNATRule) bool {
			return other.Target == f.Target && (other.HostIP == f.HostIP || !other.HostIP.IsValid())
		})
	})
}

func hostIPsOverlap(a, b netip.Addr) bool { return !a.IsValid() || !b.IsValid() || a == b }

// Overlaps returns, for each list, its DNAT rules that match a packet of another list's, by that list's position.
func Overlaps(lists [][]DNATRule) []map[int][]DNATRule {
	overlaps := make([]map[int][]DNATRule, len(lists))
	if len(lists) < 2 {
		return overlaps
	}
	type indexed struct {
		hostIP netip.Addr
		list   int
	}
	byPort := map[Port][]indexed{}
	for i, dnats := range lists {
		for _, f := range dnats {
			byPort[f.Port] = append(byPort[f.Port], indexed{f.HostIP, i})
		}
	}
	for i, dnats := range lists {
		overlaps[i] = map[int][]DNATRule{}
		for _, f := range dnats {
			last := i
			for _, other := range byPort[f.Port] {
				if other.list != i && other.list != last && hostIPsOverlap(f.HostIP, other.hostIP) {
					overlaps[i][other.list], last = append(overlaps[i][other.list], f), other.list
				}
			}
		}
	}
	return overlaps
}

// OwnerIndex finds the attachments that rules may belong to, by each form in which a rule can name a container.
type OwnerIndex[T any] map[string][]T

// Add files a value under an attachment.
func (ix OwnerIndex[T]) Add(id ID, value T) {
	for _, name := range namesOf(id) {
		ix[name] = append(ix[name], value)
	}
}

// AddOwner files a value under what rules say.
func (ix OwnerIndex[T]) AddOwner(owner Owner, value T) {
	ix[owner.indexName()] = append(ix[owner.indexName()], value)
}

// Find returns the values of the owner's container.
func (ix OwnerIndex[T]) Find(owner Owner) []T { return ix[owner.indexName()] }

// FindFor returns the values of the rules that may be the attachment's.
func (ix OwnerIndex[T]) FindFor(id ID) (values []T) {
	for _, name := range namesOf(id) {
		values = append(values, ix[name]...)
	}
	return values
}

func namesOf(id ID) []string {
	return []string{id.Container, string(Digest(id.Container, digestBytes)), ChainHash(id)[:hashPrefix]}
}

// hashPrefix is enough of a chain's hash to find it by.
const hashPrefix = 16

func (o Owner) indexName() string {
	return cmp.Or(string(o.Container), o.Hash[:min(len(o.Hash), hashPrefix)])
}
