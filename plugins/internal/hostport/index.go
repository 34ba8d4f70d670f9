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
func (ix Index) Overlapping(forwards []Forward) []Forward {
	return slices.DeleteFunc(slices.Clone(forwards), func(f Forward) bool {
		return !slices.ContainsFunc(ix[f.Port], func(other Forward) bool { return hostIPsOverlap(f.HostIP, other.HostIP) })
	})
}

func hostIPsOverlap(a, b netip.Addr) bool { return !a.IsValid() || !b.IsValid() || a == b }

// EntryIndex finds the entries that have a port.
type EntryIndex map[Port][]indexedForward

type indexedForward struct {
	hostIP netip.Addr
	entry  int
}

// IndexEntries indexes entries by their positions.
func IndexEntries(entries []Entry) EntryIndex {
	ix := EntryIndex{}
	for i, entry := range entries {
		for _, f := range entry.Forwards {
			ix[f.Port] = append(ix[f.Port], indexedForward{f.HostIP, i})
		}
	}
	return ix
}

// Overlapping returns the positions, in order, of the entries that match a packet which one of the forwards matches.
func (ix EntryIndex) Overlapping(forwards []Forward) (positions []int) {
	for _, f := range forwards {
		for _, other := range ix[f.Port] {
			if hostIPsOverlap(f.HostIP, other.hostIP) {
				positions = append(positions, other.entry)
			}
		}
	}
	slices.Sort(positions)
	return slices.Compact(positions)
}

// OwnerIndex finds the attachments that rules may belong to, by each form in
// which a rule can name a container. The zero value is empty.
type OwnerIndex[T any] struct{ byName map[string][]T }

// Add files a value under an attachment.
func (ix *OwnerIndex[T]) Add(o Observed, value T) {
	if ix.byName == nil {
		ix.byName = map[string][]T{}
	}
	names := namesOf(o.ID)
	if o.RuleOwner != (Owner{}) {
		names = []string{o.RuleOwner.indexName()}
	}
	for _, name := range names {
		ix.byName[name] = append(ix.byName[name], value)
	}
}

// Find returns the values of the owner's container.
func (ix *OwnerIndex[T]) Find(owner Owner) []T { return ix.byName[owner.indexName()] }

// FindFor returns the values of the rules that may be the attachment's.
func (ix *OwnerIndex[T]) FindFor(id ID) (values []T) {
	for _, name := range namesOf(id) {
		values = append(values, ix.byName[name]...)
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
