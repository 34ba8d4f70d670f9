package install

import (
	"context"
	"fmt"
	"sync"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/iptables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/nftables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/reconcile"
)

// nameStranded reports the mappings of ours that stock's DEL would leave behind.
func (r *run) nameStranded(ctx context.Context, inv *inventory.Inventory) {
	if inv.Err != nil {
		r.note("", "there may be mappings that stock portmap could not remove; the rules cannot be read: "+
			logging.Message(inv.Err))
	}
	for address := range inv.Plan.Fences {
		r.note("", fmt.Sprintf(
			"stale rules for %s are fenced, which would also stop a new pod with the same address and ports; "+
				"run `portmap-shim repair` once iptables works", address))
	}
	tools := sync.OnceValue(func() stockTools {
		probed := stockTools{nft: nftables.Program{Host: r.Files()}.Works(ctx) == nil}
		if v, found := r.PlainIptables(ctx); found && v.Rejection == nil {
			probed.mode = v.Mode
		}
		return probed
	})
	for _, a := range inv.Attachments {
		for _, rules := range ourRules(a) {
			if why := r.whyStranded(ctx, a, rules, tools()); why != "" {
				r.Report(Action{
					Kind: Strand, Owner: &a.Owner,
					Detail: fmt.Sprintf("%s (%s): %s; run `portmap-shim repair` once the pod is gone",
						hostport.Brief(rules.DNATRules), rules.Family, why),
				})
			}
		}
	}
}

// stockTools are the two programs that stock can run.
type stockTools struct {
	// mode is that of its iptables; empty if that does not work.
	mode xtables.Mode
	nft  bool
}

// whyStranded is empty for rules that stock would remove.
func (r *run) whyStranded(
	ctx context.Context, a *inventory.AttachmentState, rules reconcile.Installed, tools stockTools,
) string {
	var stocks hostport.Store
	if tools.mode != "" {
		stocks = iptables.StoreOf(tools.mode)
	}
	if engine := r.engineOf(a, rules); engine == hostport.EngineNftables || engine == "" && stocks == "" && tools.nft {
		stocks = hostport.Nftables
	}
	switch {
	case stocks == "":
		return "it has no iptables that works"
	case stocks == hostport.Nftables && !tools.nft:
		return "it has no nft that works"
	case stocks != rules.Store:
		return fmt.Sprintf("the rules are in %s, and it would look in %s", rules.Store, stocks)
	case stocks == hostport.Nftables && rules.Owner.Container.IsDigest():
		return "the rules have only a hash of the container's long ID"
	case stocks == hostport.Nftables:
		return ""
	}
	if second, _ := r.Node.Iptables(tools.mode).HasSecondChain(ctx, rules.Family, a.ID); second {
		return fmt.Sprintf("%s is the container's second interface on the network, and has a chain of its own", a.ID.Interface)
	}
	return ""
}

// engineOf returns the engine that the network's keys demand: as they are now, or else as they were at the ADD.
func (r *run) engineOf(a *inventory.AttachmentState, rules reconcile.Installed) hostport.Engine {
	for _, use := range netconf.UsesOf(r.Lists, netconf.Stock, netconf.Shim) {
		if rules.Owner.Network.Names(use.List.Name) {
			options, _ := use.Inner().Request.Options() // bad keys demand nothing
			return options.Engine
		}
	}
	if a.Record != nil {
		return a.Record.Request.Options.Engine
	}
	return ""
}
