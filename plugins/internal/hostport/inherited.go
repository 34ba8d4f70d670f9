package hostport

import (
	"context"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
)

// AddWithoutPorts is the ADD of most pods. Other pods' failures must not slow it,
// but no old rule may send traffic to its address.
func (m *Manager) AddWithoutPorts(ctx context.Context, a Attachment) error {
	if m.record(a.ID) != nil {
		m.Teardowns().Enqueue(a.ID, Teardown{Request: a})
	}
	m.finishRelated(xtables.WithoutWaiting(ctx), a)
	return nil
}

// settleInherited finishes pending teardowns, starting with those that have the attachment's addresses or ports.
func (m *Manager) settleInherited(ctx context.Context, a Attachment) error {
	m.finishRelated(ctx, a)
	m.CatchUp(ctx)
	return nil
}

func (m *Manager) finishRelated(ctx context.Context, a Attachment) {
	ctx, cancel := context.WithTimeout(ctx, catchUpBudget)
	defer cancel()
	for _, file := range m.Teardowns().Waiting() {
		if ctx.Err() == nil && (file.Overlaps(a.ID) || file.Value.Teardown.concerns(a)) {
			_ = m.Teardowns().Finish(ctx, file) // it logs, and the file keeps the cause
		}
	}
}
