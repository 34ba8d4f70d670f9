// Package hostport has the values that describe host ports, and the contract of the
// stores that hold their rules. It does no I/O.
package hostport

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
)

// Attachment is what a request asks for.
type Attachment struct {
	ID ID `json:"-"`
	// Pod is "namespace/name" and PodUID its UID in Kubernetes, as far as CNI_ARGS tells.
	Pod    string `json:"pod,omitempty"`
	PodUID string `json:"podUID,omitempty"`
	// Addresses has at most one of each family, with the length of its subnet.
	Addresses []netip.Prefix `json:"addresses"`
	// DefaultRoutes are those in the result of the plugins before this one.
	DefaultRoutes []netip.Prefix `json:"defaultRoutes,omitempty"`
	Mappings      Mappings       `json:"mappings"`
	Options       Options        `json:"options"`
}

// Engine is a value of the "backend" key.
type Engine string

// The empty Engine leaves the choice to the node.
const (
	EngineIptables Engine = "iptables"
	EngineNftables Engine = "nftables"
)

// Options are a network's keys that shape the rules.
type Options struct {
	// Engine is the one that "backend", or a key that only one has, demands.
	Engine       Engine   `json:"backend,omitempty"`
	SNAT         bool     `json:"snat"`
	MasqAll      bool     `json:"masqAll,omitempty"`
	MarkBit      uint8    `json:"markMasqBit"`
	MarkChain    string   `json:"externalSetMarkChain,omitempty"`
	ConditionsV4 []string `json:"conditionsV4,omitempty"`
	ConditionsV6 []string `json:"conditionsV6,omitempty"`
}

// Families lists those in which the pod has an address.
func (a Attachment) Families() (families []xtables.Family) {
	for _, address := range a.Addresses {
		families = append(families, xtables.FamilyOf(address.Addr()))
	}
	return families
}

// DesiredRules are an attachment's part in one family.
type DesiredRules struct {
	Attachment
	Family xtables.Family
	// Address is the pod's, with the length of its subnet.
	Address netip.Prefix
	// DNATRules are in the order in which they must match.
	DNATRules []DNATRule
	// Unrecorded is stamped on the rules if the ADD could not write its record.
	Unrecorded bool
}

// Desired returns the rules for each of the pod's addresses.
func (a Attachment) Desired() (allDesired []DesiredRules) {
	for _, address := range a.Addresses {
		desired := DesiredRules{Attachment: a, Family: xtables.FamilyOf(address.Addr()), Address: address}
		var masquerades Sources
		for _, source := range desired.MasqueradedSources() {
			masquerades |= SourcesIn(source)
		}
		desired.DNATRules = make([]DNATRule, 0, len(a.Mappings))
		// A mapping for one address goes first, or one for all would hide it.
		for _, specific := range []bool{true, false} {
			for _, m := range a.Mappings {
				dnat := DNATRule{Port{m.Protocol, m.HostPort}, m.HostIP, netip.AddrPortFrom(address.Addr(), m.ContainerPort), masquerades}
				if m.HostIP.IsUnspecified() {
					dnat.HostIP = netip.Addr{}
				}
				if m.In(desired.Family) && dnat.HostIP.IsValid() == specific {
					desired.DNATRules = append(desired.DNATRules, dnat)
				}
			}
		}
		allDesired = append(allDesired, desired)
	}
	return allDesired
}

// DNATRules returns those of all its families.
func (a Attachment) DNATRules() (dnats []DNATRule) {
	for _, desired := range a.Desired() {
		dnats = append(dnats, desired.DNATRules...)
	}
	return dnats
}

// HasDefaultRoute reports whether the attachment's result has the family's default route.
func (a Attachment) HasDefaultRoute(family xtables.Family) bool {
	return slices.ContainsFunc(a.DefaultRoutes, func(route netip.Prefix) bool {
		return xtables.FamilyOf(route.Addr()) == family
	})
}

// AddressesOf drops the prefixes' lengths.
func AddressesOf(prefixes []netip.Prefix) (addresses []netip.Addr) {
	for _, prefix := range prefixes {
		addresses = append(addresses, prefix.Addr())
	}
	return addresses
}

// Conditions returns the network's conditions for the family, and their key.
func (p DesiredRules) Conditions() (words []string, key string) {
	if p.Family == xtables.IPv6 {
		return p.Options.ConditionsV6, "conditionsV6"
	}
	return p.Options.ConditionsV4, "conditionsV4"
}

// Mark is the packet mark that asks for masquerading.
func (p DesiredRules) Mark() uint32 { return 1 << p.Options.MarkBit }

// MasqueradedSources lists the clients whose replies would not come back
// through the node otherwise. The zero prefix means all.
func (p DesiredRules) MasqueradedSources() []netip.Prefix {
	switch {
	case !p.Options.SNAT:
		return nil
	case p.Options.MasqAll || p.Address.Bits() == 0:
		return []netip.Prefix{{}}
	case p.Family == xtables.IPv6:
		return []netip.Prefix{p.Address.Masked()}
	}
	return []netip.Prefix{p.Address.Masked(), Only(localhost)}
}

// ServesLocalhost reports whether the node reaches the pod at 127.0.0.0/8.
func (p DesiredRules) ServesLocalhost() bool {
	return p.Family == xtables.IPv4 && p.Options.SNAT && slices.ContainsFunc(p.DNATRules, func(f DNATRule) bool {
		return cmp.Or(f.HostIP, localhost).IsLoopback()
	})
}

var (
	localhost = netip.MustParseAddr("127.0.0.1")
	// Loopback is 127.0.0.0/8.
	Loopback = netip.MustParsePrefix("127.0.0.0/8")
)

// Only is the prefix of one address; zero for the zero address.
func Only(address netip.Addr) netip.Prefix {
	return netip.PrefixFrom(address, address.BitLen())
}
