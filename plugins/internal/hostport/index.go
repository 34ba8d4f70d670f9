package hostport

import (
	"cmp"
	"net/netip"
	"slices"
)

// Index finds the forwards of a port, in the order in which they match.
type Index map[Port][]Forward

// IndexOf indexes forwards.
func IndexOf(forwards []Forward) Index {
	ix := make(Index, len(forwards))
	for _, f := range forwards {
		ix[f.Port] = append(ix[f.Port], f)
	}
	return ix
}

// Match returns the forward that takes traffic to a port of a local address.
// The zero address stands for one that no forward names.
func (ix Index) Match(port Port, address netip.Addr) (Forward, bool) {
	for _, f := range ix[port] {
		if !f.HostIP.IsValid() || f.HostIP == address {
			return f, true
		}
	}
	return Forward{}, false
}

// Overlapping returns those of the forwards that match a packet which the index matches too.
func (ix Index) Overlapping(forwards []Forward) (overlapping []Forward) {
	for _, f := range forwards {
		if slices.ContainsFunc(ix[f.Port], func(other Forward) bool { return hostIPsOverlap(f.HostIP, other.HostIP) }) {
			overlapping = append(overlapping, f)
		}
	}
	return overlapping
}

// Unmatched returns those of the forwards that the index would deliver elsewhere, or not at all.
func (ix Index) Unmatched(forwards []Forward) []Forward {
	return slices.DeleteFunc(slices.Clone(forwards), func(f Forward) bool {
		return slices.ContainsFunc(ix[f.Port], func(other Forward) bool {
			return other.Target == f.Target && (other.HostIP == f.HostIP || !other.HostIP.IsValid())
		})
	})
}

func hostIPsOverlap(a, b netip.Addr) bool { return !a.IsValid() || !b.IsValid() || a == b }

// Overlaps returns, for each list, its forwards that match a packet of another list's, by that list's position.
func Overlaps(lists [][]Forward) []map[int][]Forward {
	overlaps := make([]map[int][]Forward, len(lists))
	if len(lists) < 2 {
		return overlaps
	}
	type indexed struct {
		hostIP netip.Addr
		list   int
	}
	byPort := map[Port][]indexed{}
	for i, forwards := range lists {
		for _, f := range forwards {
			byPort[f.Port] = append(byPort[f.Port], indexed{f.HostIP, i})
		}
	}
	for i, forwards := range lists {
		overlaps[i] = map[int][]Forward{}
		for _, f := range forwards {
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
