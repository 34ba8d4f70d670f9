package doctor

import (
	"context"
	"net/netip"
	"slices"

	"github.com/containernetworking/plugins/pkg/utils/sysctl"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
)

// checkGuards finds an interface that ADD opened to 127.0.0.0/8 though it could
// make no guard. A guard that was made and lost is one of a pod's missing rules.
func (e *examiner) checkGuards(ctx context.Context, inv *inventory.Inventory) {
	var guards []hostport.Guards
	for _, backend := range e.node.Backends() {
		if found, err := backend.Guards(ctx); err == nil {
			guards = append(guards, found)
		}
	}
	for _, a := range inv.Attachments {
		address, serves := localhostTarget(a)
		if !serves || a.Record == nil || a.Record.Guarded != "" || a.Liveness.Life != hostport.Alive {
			continue
		}
		route, err := hostport.RouteTo(address)
		if err != nil || slices.ContainsFunc(guards, func(g hostport.Guards) bool { return g.Has(route.Link) }) {
			continue
		}
		if open, _ := sysctl.Sysctl("net/ipv4/conf/" + route.Link + "/route_localnet"); open == "1" {
			e.find(NoLoopbackGuard, Warning, route.Link+" has route_localnet and no loopback guard, so pods there can reach the node's loopback services",
				"load the module that ADD's warning in the log names, then recreate one pod that has a host port")
		}
	}
}

// localhostTarget returns the pod's address if our rules lead there from 127.0.0.0/8. Stock makes no guard.
func localhostTarget(a *inventory.AttachmentState) (address netip.Addr, found bool) {
	for _, entry := range a.Entries {
		for _, f := range entry.Forwards {
			if !entry.IsStock() && f.Target.Addr().Is4() && f.Masquerades&hostport.FromLocalhost != 0 && (!f.HostIP.IsValid() || f.HostIP.IsLoopback()) {
				return f.Target.Addr(), true
			}
		}
	}
	return netip.Addr{}, false
}
