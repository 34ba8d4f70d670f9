package install

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
	"github.com/portmap-shim/portmap-shim/plugins/internal/reconcile"
)

// binaries has portmap-shim last, so that it is there to finish a killed purge.
func (f *folder) binaries() []string {
	return slices.DeleteFunc([]string{f.plugin(netconf.Wrapper), f.plugin(netconf.Shim)}, isAbsent)
}

// needs says what still needs our plugins under their own names, given the conflists that name them.
func (r *run) needs(inv *inventory.Inventory, conflists []string) []string {
	needs := podsWithRecords(inv)
	for _, teardown := range inv.Wrapped {
		needs = append(needs, fmt.Sprintf("%s has a teardown of %s to finish (run `portmap-shim repair`)", teardown.Owner, teardown.Delegate))
	}
	for _, file := range r.Wrapper().Living() {
		if !file.Value.InPlace { // else the original has the name again, and its DEL will do
			needs = appendNew(needs, inventory.Owner{Container: file.Container}.String()+" was added by iptables-shim")
		}
	}
	hasOurs := func(list netconf.List) bool {
		return slices.ContainsFunc(list.Plugins, func(p netconf.Plugin) bool { return p.Type == netconf.Shim || p.Type == netconf.Wrapper })
	}
	// The cache has pods without host ports too, of which we have no record.
	for _, cached := range netconf.ReadCache(r.Node.Host) {
		if slices.ContainsFunc(cached.List.WithDelegates(), hasOurs) {
			owner := inventory.Owner{Container: cached.Container, Pod: cached.Pod}
			needs = append(needs, owner.String()+" has one of them in its cached configuration")
		}
	}
	for _, path := range conflists {
		needs = append(needs, path+" names one of them (see --all)")
	}
	return needs
}

// purge removes the binaries if that was asked for and nothing needs them, and else says why they stay.
func (f *folder) purge(asked bool, needs []string) {
	const needed = "the binaries are still needed: "
	switch {
	case asked && needs == nil && !f.failed:
		for _, path := range append(f.binaries(), f.own("")) {
			if !isAbsent(path) && !f.do(Action{Kind: Remove, Path: path}, func() error { return os.RemoveAll(path) }) {
				return
			}
		}
		f.setRemembered(false)
	case len(f.binaries()) == 0:
	case needs == nil:
		f.keep(f.path, "our binaries stay under their own names; --purge removes them")
	case asked:
		f.fail(Remove, f.plugin(netconf.Shim), errors.New(needed+inventory.Some(needs)))
	default:
		f.keep(f.path, needed+inventory.Some(needs))
	}
}

func podsWithRecords(inv *inventory.Inventory) (needs []string) {
	if inv.Err != nil {
		needs = append(needs, "the rules cannot be read: "+logging.Message(inv.Err))
	}
	for _, file := range inv.Unreadable {
		needs = append(needs, file.Path+" cannot be read (see `portmap-shim doctor`)")
	}
	for _, a := range inv.Attachments {
		owner := a.Owner.String()
		hasOurRules := slices.ContainsFunc(a.Installed, func(rules reconcile.Installed) bool { return !rules.IsStock() })
		switch dead := a.Liveness.Life == pod.Dead; {
		case a.Pending != nil, dead && hasOurRules:
			needs = append(needs, owner+" has a teardown to finish (run `portmap-shim repair`)")
		case hasOurRules, a.Record != nil && !a.Record.FromCache && !dead:
			needs = append(needs, owner+" has ports that portmap-shim mapped")
		}
	}
	return needs
}
