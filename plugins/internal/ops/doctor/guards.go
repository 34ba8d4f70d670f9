package doctor

import (
	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/loopback"
)

// checkLoopback takes the interfaces that must route 127.0.0.0/8 for the running pods.
func (e *examiner) checkLoopback(links []string) {
	state := loopback.Observe(links)
	if cause.Is(state.Err, cause.KernelUnsupported) {
		e.findCause(NoLoopbackGuard, Warning, "host ports cannot be served safely at 127.0.0.1: ", state.Err)
	}
	if fault := state.Fault(); fault != "" {
		e.find(NoLoopbackGuard, Warning, fault, "run `portmap-shim repair`")
	}
}
