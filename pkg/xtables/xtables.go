// Package xtables finds the iptables that a node really uses, and runs it safely.
//
// A machine has two sets of iptables rules, legacy and nft, and a program in a
// container may have neither binary, or the wrong one. A [Finder] reads from the
// kernel which mode the node's rules are in, and looks for a binary of that mode
// that works, in the host's mount namespace first. Every command has a deadline,
// waits for the xtables lock, and fails with a [cause.Error].
//
// iptables 1.4.21 to 1.8.11 is supported.
package xtables

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
)

// Mode says which of the kernel's two rule sets iptables works on.
type Mode string

// The modes.
const (
	Legacy Mode = "legacy"
	NFT    Mode = "nft"
)

// Modes lists both.
func Modes() []Mode { return []Mode{NFT, Legacy} }

// Family is an IP version. Its value is the kernel's number for it. It prints as
// "IPv4" or "IPv6", also in JSON, and its Command method gives "iptables" or "ip6tables".
type Family = netfilter.Family

// The families.
const (
	IPv4 = netfilter.IPv4
	IPv6 = netfilter.IPv6
)

// Families lists IPv4 and IPv6.
func Families() []Family { return []Family{IPv4, IPv6} }

// FamilyOf returns an address's family.
func FamilyOf(address netip.Addr) Family {
	if address.Is4() {
		return IPv4
	}
	return IPv6
}

// Tool is one of iptables' three commands, given as the end of its name.
type Tool string

// The tools.
const (
	Plain   Tool = ""
	Save    Tool = "-save"
	Restore Tool = "-restore"
)

// Tools lists all three.
func Tools() []Tool { return []Tool{Plain, Save, Restore} }

// Version is a release of iptables.
type Version struct{ Major, Minor, Patch int }

// String is empty for the zero Version.
func (v Version) String() string {
	if v == (Version{}) {
		return ""
	}
	return fmt.Sprintf("v%d.%d.%d", v.Major, v.Minor, v.Patch)
}

func (v Version) atLeast(release ...int) bool {
	return slices.Compare([]int{v.Major, v.Minor, v.Patch}, release) >= 0
}

// parseBanner reads "iptables v1.8.9 (nf_tables)". Before 1.8 no mode is printed.
func parseBanner(banner string) (version Version, mode Mode, ok bool) {
	_, rest, _ := strings.Cut(banner, "tables")
	_, rest, _ = strings.Cut(rest, " v")
	if _, err := fmt.Sscanf(rest, "%d.%d.%d", &version.Major, &version.Minor, &version.Patch); err != nil {
		return Version{}, "", false
	}
	if strings.Contains(rest, "(nf_tables)") {
		return version, NFT, true
	}
	return version, Legacy, true
}
