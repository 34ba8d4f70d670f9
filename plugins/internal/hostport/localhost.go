package hostport

import (
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/loopback"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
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

// LocalhostLinks returns the interfaces that must route 127.0.0.0/8 for the plans.
func LocalhostLinks(plans []Plan) (links []string) {
	for _, plan := range plans {
		if link := plan.localhostLink(); link != "" && !slices.Contains(links, link) {
			links = append(links, link)
		}
	}
	return links
}

// ServeOnLocalhost lets the node, and nobody else, reach the pods on the links at 127.0.0.1.
// Their other addresses work without it, so only a shortage, which passes, is an error.
func (m *Manager) ServeOnLocalhost(links []string) error {
	err := loopback.Observe(links).Apply(m.Host)
	if err == nil || cause.Is(err, cause.ResourceExhausted) {
		return err
	}
	logging.Failure(m.Log, err).Warn("host ports cannot be served safely at 127.0.0.1, so route_localnet is left as it is")
	return nil
}
