package hostport

import (
	"context"
	"fmt"
	"os"

	"github.com/portmap-shim/portmap-shim/internal/procfs"
	"github.com/portmap-shim/portmap-shim/internal/route"
	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/sandbox"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// localhostLink returns the interface that must route 127.0.0.0/8 for the plan;
// empty if none must, or if there is no route to the pod.
func localhostLink(plan Plan) string {
	if !plan.servesLocalhost() {
		return ""
	}
	way, err := route.To(plan.Address.Addr())
	if err != nil || way.Local {
		return ""
	}
	return way.Link
}

// openLocalhost lets the node reach the pod at 127.0.0.1. That takes
// route_localnet on the pod's interface, which by itself would let everything on
// that link reach the node's loopback services, so a guard goes in first.
func (m *Manager) openLocalhost(ctx context.Context, backend Backend, plan Plan) error {
	link := localhostLink(plan)
	if link == "" {
		return nil
	}
	switch err := m.guard(ctx, backend, link); {
	case cause.Is(err, cause.KernelUnsupported):
		logging.Failure(m.Log, err).Warnf("no guard keeps pods on %s from the node's loopback services", link)
	case err != nil:
		return err
	}

	path := "/proc/sys/net/ipv4/conf/" + link + "/route_localnet"
	if value, _ := procfs.Read(path); value == "1" {
		return nil
	}
	set := func() error { return os.WriteFile(path, []byte("1"), 0) }
	// A container's /proc/sys is often read-only. The host's shows the same network namespace.
	if err := set(); err != nil && m.Host.Do(set) != nil {
		logging.Failure(m.Log, cause.Wrap(cause.PermissionDenied, err).WithRemedy(fmt.Sprintf("set route_localnet to 1 on %s", link))).
			Warn("the ports will not work from 127.0.0.1")
	}
	return nil
}

// guardFault is empty if the plan needs no guard, or has one.
func guardFault(ctx context.Context, backend Backend, plan Plan) (string, error) {
	link := localhostLink(plan)
	if link == "" {
		return "", nil
	}
	if guards, err := backend.Guards(ctx); err != nil || guards.Has(link) {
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
	return m.commit(ctx, backend, guards.Add(link, sandbox.LinkExists))
}
