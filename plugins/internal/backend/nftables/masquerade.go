package nftables

import (
	"context"
	"strings"

	"github.com/containernetworking/plugins/pkg/utils"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/pkg/x/retry"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// RemoveMasquerade removes the rules that bridge and ptp make for "ipMasq". Their
// comments start with a hash of the network, and one of the interface and the container.
func (b Backend) RemoveMasquerade(ctx context.Context, id hostport.ID) error {
	return retry.On(ctx, netfilter.ErrChanged, func() error {
		owner := masqueradeOwner(id)
		table, err := b.table(netfilter.Inet, masqTable).Pin()
		if err != nil {
			return err
		}
		chain, err := table.Chain(ctx, masqChecksChain)
		if chain == nil || err != nil {
			return err
		}
		t := NewTransaction(table)
		for _, rule := range chain.Rules {
			if strings.HasPrefix(rule.Comment, owner) {
				t.DeleteRule(masqChecksChain, rule.Handle)
			}
		}
		return t.Commit(ctx)
	})
}

const (
	masqTable       = "cni_plugins_masquerade"
	masqChecksChain = "masq_checks"
)

func masqueradeOwner(id hostport.ID) string {
	hash := func(text string) string { return utils.MustFormatHashWithPrefix(16, "", text) }
	return hash(id.Network) + "-" + hash(id.Interface+":"+id.Container)
}
