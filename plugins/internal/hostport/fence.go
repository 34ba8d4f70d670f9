package hostport

import (
	"context"
	"crypto/sha256"
	"fmt"
	"net/netip"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
)

// Fence makes harmless the rules that lead to a pod's address and cannot be removed. While
// a family has any fence, even an empty one, its pods in nftables come before those in iptables.
type Fence struct {
	Address netip.Addr
	// Stale rules have their traffic dropped, unless the address's present owner has the same among its Wanted.
	Stale  []InstalledRules
	Wanted []DNATRule
}

// Digest changes whenever the fence's rules do.
func (f Fence) Digest() string {
	hash := sha256.New()
	fmt.Fprint(hash, Runs(f.Wanted))
	for _, stale := range f.Stale {
		fmt.Fprint(hash, stale.Label(), Runs(stale.DNATRules))
	}
	return fmt.Sprintf("%.8x", hash.Sum(nil))
}

// Label names rules in the fence that stops them, so that they are known to be stale whatever becomes of our files.
func (e InstalledRules) Label() string {
	return fmt.Sprint(e.Store, " ", Digest(fmt.Sprintf("%q", []RuleID{e.Owner.Network, e.Owner.Container, e.Owner.Interface}), 8))
}

// InstalledFence is a fence as the kernel has it.
type InstalledFence struct {
	// Digest is empty if the fence is not whole.
	Digest string
	// Labels are those of the rules that it stops.
	Labels []string
}

// Fencer is the store that can hold fences.
type Fencer interface {
	// KernelSupport returns an error if the store cannot be used at all.
	KernelSupport() error
	HasFence(address netip.Addr) (bool, error)
	ReadFences(ctx context.Context, family xtables.Family) (map[netip.Addr]InstalledFence, error)
	PrepareFences(ctx context.Context, family xtables.Family, raise []Fence, lift []netip.Addr) (Transaction, error)
}
