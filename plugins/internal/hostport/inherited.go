package hostport

import (
	"context"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// AddWithoutPorts is the ADD of most pods. Other pods' trouble must not slow it,
// but no old rule may send traffic to its address.
func (m *Manager) AddWithoutPorts(ctx context.Context, a Attachment) error {
	if m.record(a.ID) != nil {
		m.teardowns().Mark(a.ID, Teardown{Request: a})
	}
	m.teardowns().CatchUp(xtables.WithoutWaiting(ctx), func(id ID, t Teardown) state.Urgency {
		if id.Overlaps(a.ID) || t.concerns(a) {
			return state.Urgent
		}
		return state.Skip
	})
	return nil
}

// settleInherited finishes pending teardowns, starting with those that have the attachment's addresses or ports.
func (m *Manager) settleInherited(ctx context.Context, a Attachment) error {
	m.teardowns().CatchUp(ctx, func(_ ID, t Teardown) state.Urgency {
		if t.concerns(a) {
			return state.Urgent
		}
		return state.Routine
	})
	return nil
}
