// Package iptables keeps host ports in iptables, legacy or nft, in the layout of
// stock portmap, which other programs parse. It reads the kernel directly, and
// writes a pod's rules with one iptables-restore, for which go-iptables has no call.
package iptables

import (
	"context"
	"fmt"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// Backend is the store of one mode.
type Backend struct {
	Mode   xtables.Mode
	Finder *xtables.Finder
	Conn   *netfilter.Conn
}

// Store implements hostport.Backend.
func (b Backend) Store() hostport.Store { return StoreOf(b.Mode) }

// StoreOf returns the store that iptables of a mode writes to.
func StoreOf(mode xtables.Mode) hostport.Store {
	if mode == xtables.Legacy {
		return hostport.Legacy
	}
	return hostport.IptablesNFT
}

// Table opens one of the mode's tables for reading: straight from the kernel or,
// if that fails, through the iptables program.
func (b Backend) Table(ctx context.Context, family xtables.Family, name string) (table netfilter.Table, err error) {
	if b.Mode == xtables.Legacy {
		table, err = netfilter.Legacy(ctx, family, name)
	} else {
		table, err = netfilter.NFT{Conn: b.Conn, Family: family, Name: name}.Pin()
	}
	if err == nil {
		return table, nil
	}
	if listed, listErr := b.listTable(ctx, family, name); listErr == nil {
		return listed, nil
	}
	return nil, err
}

// CheckMarkChain returns invalid-config if the options need a chain that is not there.
func (b Backend) CheckMarkChain(ctx context.Context, family xtables.Family, options hostport.Options) error {
	table, err := b.Table(ctx, family, natTable)
	if err != nil {
		return err
	}
	return b.newRuleset(ctx, table, family).checkMarkChain(options)
}

func (r *ruleset) checkMarkChain(options hostport.Options) error {
	if options.MarkChain == "" || !options.SNAT {
		return nil
	}
	if found, err := r.table.Has(options.MarkChain); found || err != nil {
		return err
	}
	problem := fmt.Sprintf("externalSetMarkChain %q: there is no such chain in the %s nat table of %s",
		options.MarkChain, r.family, r.Store())
	return cause.New(cause.InvalidConfig, problem).
		WithRemedy("remove the key, or start what makes that chain; kubelet no longer makes KUBE-MARK-MASQ")
}

// HasSecondChain reports whether the attachment has the chain of a container's
// second interface on a network, whose name stock does not know.
func (b Backend) HasSecondChain(ctx context.Context, family xtables.Family, id hostport.ID) (bool, error) {
	table, err := b.Table(ctx, family, natTable)
	if err != nil {
		return false, err
	}
	return table.Has(chainNames(id)[1])
}
