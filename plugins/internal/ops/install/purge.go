package install

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
	"github.com/portmap-shim/portmap-shim/plugins/internal/reconcile"
)

// needs says what still needs our plugins under their own names, given the conflists that name them.
func (r *run) needs(inv *inventory.Inventory, conflists []string) (needs []string) {
	add := func(format string, args ...any) {
		if need := fmt.Sprintf(format, args...); !slices.Contains(needs, need) {
			needs = append(needs, need)
		}
	}
	if inv.Err != nil {
		add("the rules cannot be read: %s", logging.Message(inv.Err))
	}
	for _, file := range inv.Unreadable {
		add("%s cannot be read (see `portmap-shim doctor`)", file.Path)
	}
	for _, a := range inv.Attachments {
		hasOurRules := len(ourRules(a)) > 0
		switch dead := a.Liveness.Life == pod.Dead; {
		case a.Pending != nil, dead && hasOurRules:
			add("%s has a teardown to finish (run `portmap-shim repair`)", a.Owner)
		case hasOurRules, a.Record != nil && !a.Record.FromCache && !dead:
			add("%s has ports that portmap-shim mapped", a.Owner)
		}
	}
	for _, teardown := range inv.Wrapped {
		add("%s has a teardown of %s to finish (run `portmap-shim repair`)", teardown.Owner, teardown.Delegate)
	}
	for _, file := range r.Wrapper().Living() {
		if !file.Value.InPlace { // else the original has the name again, and its DEL will do
			add("%s was added by iptables-shim", hostport.Describe("", file.Container))
		}
	}
	// The cache has pods without host ports too, of which we have no record.
	for _, cached := range netconf.ReadCache(r.Node.Host) {
		if netconf.UsesOf(cached.List.WithDelegates(), netconf.Shim, netconf.Wrapper) != nil {
			add("%s has one of them in its cached configuration", hostport.Describe(cached.Pod, cached.Container))
		}
	}
	for _, path := range conflists {
		add("%s names one of them (see --all)", path)
	}
	return needs
}

// ourRules leaves out those that stock wrote.
func ourRules(a *inventory.AttachmentState) []reconcile.Installed {
	return slices.DeleteFunc(slices.Clone(a.Installed), reconcile.Installed.IsStock)
}

// purge removes the binaries if that was asked for and nothing needs them, and else says why they stay.
func (f *folder) purge(asked bool, needs []string) {
	wrapper, shim := f.plugin(netconf.Wrapper), f.plugin(netconf.Shim)
	needed := "the binaries are still needed: " + inventory.Some(needs)
	switch {
	case asked && needs == nil && !f.failed:
		// portmap-shim outlasts the wrapper, so that it is there to finish a killed purge.
		for _, path := range []string{wrapper, shim, f.own("")} {
			if !isAbsent(path) && !f.do(Action{Kind: Remove, Path: path}, func() error { return os.RemoveAll(path) }) {
				return
			}
		}
		f.setRemembered(false)
	case isAbsent(wrapper) && isAbsent(shim):
	case needs == nil:
		f.keep(f.path, "our binaries stay under their own names; --purge removes them")
	case asked:
		f.fail(Remove, shim, errors.New(needed))
	default:
		f.keep(f.path, needed)
	}
}
