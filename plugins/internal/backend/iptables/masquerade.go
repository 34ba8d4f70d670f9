package iptables

import (
	"context"
	"slices"

	"github.com/containernetworking/plugins/pkg/utils"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/x/retry"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// RemoveMasquerade removes the chain that bridge and ptp make for "ipMasq".
func (b Backend) RemoveMasquerade(ctx context.Context, family xtables.Family, id hostport.ID) error {
	return retry.On(ctx, netfilter.ErrChanged, func() error {
		const from = "POSTROUTING"
		owned := ownedChain{name: utils.FormatChainName(id.Network, id.Container)}
		table, err := b.Table(ctx, family, natTable)
		if err != nil {
			return err
		}
		chain, err := table.Chain(ctx, owned.name)
		if chain == nil || err != nil {
			return err
		}
		hook, err := table.Chain(ctx, from)
		if err != nil {
			return err
		}
		if hook != nil {
			owned.jumps = slices.DeleteFunc(hook.Rules, func(rule netfilter.Rule) bool { return rule.Target != owned.name })
		}
		owned.referenced = chain.References > len(owned.jumps)
		return b.removal(table, family, from, []ownedChain{owned}).Commit(ctx)
	})
}
