package hostport

import (
	"context"
	"fmt"
	"slices"

	"github.com/containernetworking/plugins/pkg/utils/sysctl"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/x/retry"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// localhostLink returns the interface that must route 127.0.0.0/8 for the plan;
// empty if none must, or if there is no route to the pod.
func (p Plan) localhostLink() string {
	if !p.servesLocalhost() {
		return ""
	}
	route, err := RouteTo(p.Address.Addr())
	if err != nil || route.Local {
		return ""
	}
	return route.Link
}

func localhostLinksOf(plans []Plan) (links []string) {
	for _, plan := range plans {
		if link := plan.localhostLink(); link != "" && !slices.Contains(links, link) {
			links = append(links, link)
		}
	}
	return links
}

// serveOnLocalhost lets the node reach the pods at 127.0.0.1. That takes
// route_localnet on a pod's interface, which by itself would let everything on
// that link reach the node's loopback services, so a guard goes in first. It
// returns the first interface that has a guard.
func (m *Manager) serveOnLocalhost(ctx context.Context, backend Backend, links []string) (guarded string, err error) {
	if links == nil {
		return "", nil
	}
	switch err := m.guard(ctx, backend, links); {
	case cause.Is(err, cause.KernelUnsupported):
		logging.Failure(m.Log, err).Warnf("no guard keeps pods on %s from the node's loopback services", links[0])
	case err != nil:
		return "", err
	default:
		guarded = links[0]
	}
	for _, link := range links {
		m.routeLocalnet(link)
	}
	return guarded, nil
}

func (m *Manager) routeLocalnet(link string) {
	name := "net/ipv4/conf/" + link + "/route_localnet"
	if value, _ := sysctl.Sysctl(name); value == "1" {
		return
	}
	set := func() error {
		_, err := sysctl.Sysctl(name, "1")
		return err
	}
	// A container's /proc/sys is often read-only. The host's shows the same network namespace.
	if err := set(); err != nil && m.Host.Do(set) != nil {
		logging.Failure(m.Log, cause.Wrap(cause.PermissionDenied, err).WithRemedy(fmt.Sprintf("set route_localnet to 1 on %s", link))).
			Warn("the ports will not work from 127.0.0.1")
	}
}

// GuardFault is like Plan.Fault. It is empty unless the plan still needs the guard that its ADD made, and that is gone.
func (r *Record) GuardFault(guards Guards, plan Plan) string {
	if r.Guarded == "" || guards.Has(r.Guarded) || r.Guarded != plan.localhostLink() {
		return ""
	}
	return "have no loopback guard on " + r.Guarded
}

func (m *Manager) guard(ctx context.Context, backend Backend, links []string) error {
	guards, links, err := unguarded(ctx, backend, links)
	if err != nil || len(links) == 0 {
		return err
	}
	unlock, err := m.State.Lock(ctx, state.NodeLock)
	if err != nil {
		return err
	}
	defer unlock()
	var failures failures
	for range retry.Attempts(ctx) {
		if guards, links, err = unguarded(ctx, backend, links); err != nil || len(links) == 0 {
			return err
		}
		// Where each pod has an interface of its own, guards would otherwise pile up.
		transaction := guards.Add(links, LinkExists)
		if err = m.commit(ctx, backend, transaction); err == nil {
			if _, links, err = unguarded(ctx, backend, links); err == nil && len(links) > 0 {
				err = notApplied(backend, "there is no loopback guard on "+links[0])
			}
		}
		if cause.Is(err, cause.KernelUnsupported) || !failures.worthRetrying(transaction, err) {
			break
		}
	}
	return err
}

// unguarded returns the store's guards, and those of the interfaces that have none.
func unguarded(ctx context.Context, backend Backend, links []string) (Guards, []string, error) {
	guards, err := backend.Guards(ctx)
	if err != nil {
		return nil, links, err
	}
	return guards, slices.DeleteFunc(slices.Clone(links), guards.Has), nil
}
