package explain

import (
	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/explain/trace"
)

// checkFirewall looks for a forward chain that is sure to drop a new connection from
// another machine. Where a rule may accept it, only a trace can tell.
func (m *mapping) checkFirewall() Step {
	step := pass("no forward chain is sure to drop it")
	if m.HostIP.IsLoopback() {
		return step
	}
	request := m.translated(m.requestTo(m.target, linkNames(m.ownUplinks())...))
	for _, base := range m.hooked(m.family, trace.Forward) {
		if found := m.checkChain(base.chain, request); found.Code != "" && step.Status != Fail {
			step = found
		}
	}
	return step
}

func (m *mapping) checkChain(base chain, request packet) Step {
	someClients := false
	for r, way := range walk(m.fromOutside, base, request) {
		accepts := r.has(netfilter.Accept, netfilter.Queue)
		if accepts && !way.few {
			break
		}
		someClients = someClients || accepts
		if !r.drops() || !way.sure {
			continue
		}
		step := m.allow(suspect(Dropped, "%s drops new connections from other machines", r), r,
			crossing{request, trace.Forward, false})
		if m.PodIP.IsValid() {
			step = step.adding(" to %s at %s/%s", m.Owner, m.target, m.Protocol)
		}
		if someClients {
			return step.adding(", except those of certain clients").excused()
		}
		return step
	}
	return Step{}
}
