package hostport

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
)

// Store is a place in the kernel that holds rules.
type Store string

// The stores.
const (
	Legacy      Store = "iptables-legacy"
	IptablesNFT Store = "iptables-nft"
	Nftables    Store = "nftables"
)

// Backend reads and writes one store.
type Backend interface {
	Store() Store
	// Read needs no program and no lock. An absent store is an empty one.
	Read(ctx context.Context, family xtables.Family, query Query) (Ruleset, error)
}

// Ruleset is one family of a store at one moment. Its transactions are made for
// that moment, and fail or do no harm if it has passed.
type Ruleset interface {
	// Installed are the rules that the query asked for, in the order in which they match.
	Installed() []InstalledRules
	// MissingShared names the shared chains and rules that the desired ones need and Prepare would add.
	MissingShared(desired DesiredRules) ([]string, error)
	// Prepare turns a change into one transaction.
	Prepare(change Change) (Transaction, error)
}

// Change is the rules to remove and those to write, in one family of one store.
type Change struct {
	Remove []InstalledRules
	// Insert keeps its order among the rules that go to the same place.
	Insert []Insertion
}

// Insertion is a pod's rules, and their place among other pods': by default ahead of them all.
type Insertion struct {
	DesiredRules
	// Behind are the rules that they follow directly. The change must not remove those.
	Behind *InstalledRules
	// Last puts them behind all others, whatever Behind says.
	Last bool
}

// Transaction is a change that can be printed, and is applied whole or not at all.
type Transaction interface {
	fmt.Stringer
	Commit(ctx context.Context) error
}

// Query selects pods' rules, so that a Read can pass over other pods' large ones.
type Query struct {
	// ID selects the rules that may be its container's on its network.
	ID ID
	// Ports selects rules that may have one of these ports.
	Ports *PortSet
	// Addresses are for an ADD's first look, and select the rules that lead to them. They let Read leave out
	// rules that take no port, if it finds no others.
	Addresses []netip.Addr
	// Records counts the records of each container on each network. A store for which finding the Addresses is slow
	// may instead select the containers that have more sets of rules than that, since records say where the others lead.
	Records map[ID]int
	All     bool
	// UpToID lets Read leave out the rules behind those that have exactly that ID.
	UpToID bool
}

// Selects reports whether the query wants an owner's rules, whatever their ports.
func (q Query) Selects(owner Owner) bool {
	anyInterface := ID{Network: q.ID.Network, Container: q.ID.Container}
	return q.All || q.ID.Container != "" && owner.MayBe(anyInterface)
}

// InstalledRules are one owner's rules in one family of one store, whoever wrote them.
type InstalledRules struct {
	Store  Store
	Family xtables.Family
	Owner  Owner
	// DNATRules are those that a packet can reach, in the order in which they match.
	DNATRules []DNATRule
	// Conditional is true if the rules carry a network's conditions.
	Conditional bool
	// Unrecorded is true if the ADD could not write its record, so that any record is outdated.
	Unrecorded bool
	// Admitted counts the ports that lead into the rules, with repetitions.
	Admitted int
	// Overtakes counts the owners that are listed just before this one, though some of its rules come ahead of theirs.
	Overtakes int
	// Ref tells the Ruleset which of its rules these are.
	Ref int
}

// IsStock reports whether stock portmap wrote the rules. Ours name their interface.
func (e InstalledRules) IsStock() bool { return e.Owner.Interface == "" }

// Owns reports whether the rules are the attachment's. Stock's rules do not name
// their interface, nor in nftables their network, so they are spared if the
// request shows them to be for another address of the container's.
func (a Attachment) Owns(e InstalledRules) bool {
	switch {
	case !e.Owner.MayBe(a.ID):
		return false
	case !e.IsStock() || len(a.Addresses) == 0 || len(e.DNATRules) == 0:
		return true
	case e.Store != Nftables && len(a.Mappings) > 0:
		return true // stock itself keeps one chain for all of a network's interfaces
	}
	addresses := AddressesOf(a.Addresses)
	return slices.ContainsFunc(e.DNATRules, func(f DNATRule) bool { return slices.Contains(addresses, f.Target.Addr()) })
}

// DNATRulesOf returns those of several owners, in order. The caller must not change them.
func DNATRulesOf(allInstalled []InstalledRules) (dnats []DNATRule) {
	if len(allInstalled) == 1 {
		return allInstalled[0].DNATRules
	}
	for _, installed := range allInstalled {
		dnats = append(dnats, installed.DNATRules...)
	}
	return dnats
}
