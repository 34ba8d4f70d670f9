package chained

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/iptables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/nftables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/node"
)

// kernel is a change to every place in which the plugins' rules can be. Each is read on first use.
type kernel struct {
	drafts    map[xtables.Mode]*draft
	native    func() (*nftables.Masquerades, error)
	firewalld func() (firewalld, error)
	err       error
}

func newKernel(ctx context.Context, n *node.Node) *kernel {
	nft, legacy := newDraft(ctx, n.Iptables(xtables.NFT)), newDraft(ctx, n.Iptables(xtables.Legacy))
	return &kernel{
		drafts:    map[xtables.Mode]*draft{xtables.NFT: nft, xtables.Legacy: legacy},
		native:    sync.OnceValues(func() (*nftables.Masquerades, error) { return n.Nftables().ReadMasquerades(ctx) }),
		firewalld: sync.OnceValues(func() (firewalld, error) { return findFirewalld(ctx, n, nft, legacy) }),
	}
}

// lacks reports whether no store has the rules whole.
func (k *kernel) lacks(r Rules) bool {
	if !k.iptablesLacks(r) {
		return false
	}
	if r.Plugin != Firewall {
		native, err := k.native()
		k.err = cmp.Or(k.err, err)
		return native.Ensure(r.ID, r.Addresses)
	}
	daemon, err := k.firewalld()
	k.err = cmp.Or(k.err, err)
	r.isolationOnly = daemon.manages(r.Keys)
	return !r.isolationOnly || daemon.lacks(r) != nil || k.iptablesLacks(r)
}

func (k *kernel) iptablesLacks(r Rules) bool {
	return k.drafts[xtables.NFT].ensure(r) && k.drafts[xtables.Legacy].ensure(r)
}

// Missing reports for each of the rules whether no store has them whole. If a store cannot be read, none is missing.
func Missing(ctx context.Context, n *node.Node, all []Rules) ([]bool, error) {
	k, missing := newKernel(ctx, n), make([]bool, len(all))
	for i, r := range all {
		missing[i] = k.lacks(r)
	}
	err := cmp.Or(k.err, k.drafts[xtables.NFT].err, k.drafts[xtables.Legacy].err)
	if err != nil {
		clear(missing)
	}
	return missing, err
}

// CanRemove reports whether the kernel has the rules just as this package knows them, and firewalld has no part in them.
func CanRemove(ctx context.Context, n *node.Node, r Rules) bool {
	k := newKernel(ctx, n)
	if r.Plugin != Firewall {
		return !k.lacks(r) && k.err == nil
	}
	if k.iptablesLacks(r) {
		return false
	}
	daemon, err := readFirewalld(ctx, n, k.drafts[xtables.NFT], k.drafts[xtables.Legacy])
	return err == nil && !daemon.hasRules
}

// Restore writes what the rules lack, with one transaction for each table. They go
// to the iptables of a mode, or to nftables where the plugin would have used that.
func Restore(ctx context.Context, n *node.Node, mode xtables.Mode, all []Rules) (err error) {
	// A plugin's ADD may make a shared chain between the read and the commit.
	for range 3 {
		if err = restore(ctx, n, mode, all); !cause.Is(err, cause.Unknown) {
			break
		}
	}
	if err != nil {
		return err
	}
	missing, err := Missing(ctx, n, all)
	if slices.Contains(missing, true) {
		return cause.New(cause.Unknown, "the rules were written, but the kernel does not have them")
	}
	return err
}

func restore(ctx context.Context, n *node.Node, mode xtables.Mode, all []Rules) error {
	k := newKernel(ctx, n)
	native, nativeErr := k.native()
	daemon, daemonErr := k.firewalld()
	if err := cmp.Or(nativeErr, daemonErr); err != nil {
		return err
	}
	_, unusable := n.Finder.Find(ctx, mode, xtables.FamilyOf(all[0].Addresses[0].Addr()))
	zones := map[string][]netip.Prefix{}
	for _, r := range all {
		r.isolationOnly = r.Plugin == Firewall && daemon.manages(r.Keys)
		if r.isolationOnly {
			zones[r.Keys.Zone] = append(zones[r.Keys.Zone], daemon.lacks(r)...)
		}
		engine := r.Keys.IPMasqBackend
		isNative := engine == hostport.EngineNftables || engine == "" && cause.Is(unusable, cause.BinaryMissing)
		if r.Plugin != Firewall && isNative {
			native.Ensure(r.ID, r.Addresses)
		} else {
			k.drafts[mode].ensure(r)
		}
	}
	err := errors.Join(native.Commit(ctx), k.drafts[mode].commit())
	for zone, sources := range zones {
		if err == nil { // without its isolation a pod must not be let through
			err = changeZone(ctx, n.Host, zone, "--add-source", sources...)
		}
	}
	return err
}

// Remove does what the plugin's DEL does to its rules.
func Remove(ctx context.Context, n *node.Node, r Rules) error {
	if r.Plugin != Firewall {
		return RemoveMasquerade(ctx, n, r.ID)
	}
	return RemoveFirewall(ctx, n, r.Keys, hostport.AddressesOf(r.Addresses))
}

// RemoveFirewall takes the addresses out of firewalld's zone, and out of firewall's rules.
func RemoveFirewall(ctx context.Context, n *node.Node, keys Keys, addresses []netip.Addr) error {
	daemon, err := newKernel(ctx, n).firewalld()
	for _, pod := range addresses {
		if source := hostport.Only(pod); daemon.manages(keys) && daemon.sources[source] {
			err = errors.Join(err, changeZone(ctx, n.Host, keys.Zone, "--remove-source", source))
		}
	}
	return errors.Join(err, RemoveAccepts(ctx, n, addresses))
}

// RemoveAccepts removes firewall's rules for the addresses from the iptables of both modes.
func RemoveAccepts(ctx context.Context, n *node.Node, addresses []netip.Addr) (err error) {
	for _, mode := range xtables.Modes() {
		err = errors.Join(err, removeAccepts(ctx, n.Iptables(mode), addresses))
	}
	return err
}

// removeAccepts goes on until a fresh read shows none, since a rule may be there twice.
func removeAccepts(ctx context.Context, backend iptables.Backend, addresses []netip.Addr) error {
	const mostCopies = 8
	for range mostCopies + 1 {
		d, found := newDraft(ctx, backend), false
		for _, pod := range addresses {
			for _, s := range accepts(pod) {
				if filter := d.table(xtables.FamilyOf(pod), "filter"); filter.has(s) {
					found = true
					filter.queue(append([]string{"-D", s.chain}, s.words()...))
				}
			}
		}
		if err := d.commit(); err != nil || !found {
			return err
		}
	}
	return cause.New(cause.Unknown, "the rules of firewall were removed, but the kernel still has them")
}

// RemoveMasquerade removes an attachment's rules for "ipMasq" from every store. It goes by their name, and needs no address.
func RemoveMasquerade(ctx context.Context, n *node.Node, id hostport.ID) error {
	err := n.Nftables().RemoveMasquerade(ctx, id)
	for _, mode := range xtables.Modes() {
		for _, family := range xtables.Families() {
			failure := n.Iptables(mode).RemoveMasquerade(ctx, family, id)
			if cause.Is(failure, cause.Unknown) { // perhaps a race with another DEL of the same chain
				failure = n.Iptables(mode).RemoveMasquerade(ctx, family, id)
			}
			err = errors.Join(err, failure)
		}
	}
	return err
}
