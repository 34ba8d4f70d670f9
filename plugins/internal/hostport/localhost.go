package hostport

import (
	"context"
	"fmt"
	"slices"

	"github.com/containernetworking/plugins/pkg/utils/sysctl"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// localhostLink returns the interface that must route 127.0.0.0/8 for the plans;
// empty if none must, or if there is no route to the pod.
func localhostLink(plans ...Plan) string {
	i := slices.IndexFunc(plans, Plan.servesLocalhost)
	if i < 0 {
		return ""
	}
	way, err := RouteTo(plans[i].Address.Addr())
	if err != nil || way.Local {
		return ""
	}
	return way.Link
}

// openLocalhost lets the node reach the pod at 127.0.0.1. That takes
// route_localnet on the pod's interface, which by itself would let everything on
// that link reach the node's loopback services, so a guard goes in first. It
// returns the interface that has the guard.
func (m *Manager) openLocalhost(ctx context.Context, backend Backend, plans []Plan) (guarded string, err error) {
	link := localhostLink(plans...)
	if link == "" {
		return "", nil
	}
	switch err := m.guard(ctx, backend, link); {
	case cause.Is(err, cause.KernelUnsupported):
		logging.Failure(m.Log, err).Warnf("no guard keeps pods on %s from the node's loopback services", link)
	case err != nil:
		return "", err
	default:
		guarded = link
	}

	name := "net/ipv4/conf/" + link + "/route_localnet"
	if value, _ := sysctl.Sysctl(name); value == "1" {
		return guarded, nil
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
	return guarded, nil
}

// guardFault is empty unless the plan still needs the guard that its ADD made, and that is gone.
func (m *Manager) guardFault(ctx context.Context, record *Record, plan Plan) (string, error) {
	link := record.Guarded
	if link == "" || link != localhostLink(plan) {
		return "", nil
	}
	if guards, err := m.backend(record.Store).Guards(ctx); err != nil || guards.Has(link) {
		return "", err
	}
	return "no loopback guard on " + link, nil
}

func (m *Manager) guard(ctx context.Context, backend Backend, link string) error {
	if guards, err := backend.Guards(ctx); err != nil || guards.Has(link) {
		return err
	}
	unlock, err := m.State.Lock(ctx, state.NodeLock)
	if err != nil {
		return err
	}
	defer unlock()
	guards, err := backend.Guards(ctx)
	if err != nil || guards.Has(link) {
		return err
	}
	// Where each pod has an interface of its own, guards would otherwise pile up.
	return m.commit(ctx, backend, guards.Add([]string{link}, LinkExists))
}
