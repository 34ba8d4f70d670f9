package inventory

import (
	"math"
	"time"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// AttachmentState is all that the node has of one attachment: rules, a record, a
// pending teardown, or any mix of them.
type AttachmentState struct {
	hostport.Observed
	Owner    Owner
	Liveness hostport.Liveness
	// Entries are its rules in the kernel.
	Entries []hostport.Entry
	Pending *hostport.PendingTeardown
	// Wrapped is true if its rules wait for a wrapped plugin's pending teardown.
	Wrapped bool
	Damage  Damage
	// Dir has its record or its pending teardown.
	Dir *DataDir
}

// Forwards are those in the kernel.
func (a *AttachmentState) Forwards() []hostport.Forward { return hostport.ForwardsOf(a.Entries) }

// IsContainer reports whether the attachment is that container's.
func (a *AttachmentState) IsContainer(container string) bool {
	return a.Owner.Container == container || a.RuleOwner.Container.Names(container) ||
		a.RuleOwner.MayBe(hostport.ID{Network: a.Owner.Network, Container: container})
}

// isRestorable reports whether the pod runs, and its record says what its rules should be.
func (a *AttachmentState) isRestorable() bool {
	return a.Liveness.Life == hostport.Alive && a.Record != nil && a.Record.Outcome == hostport.Added
}

// isChanging reports whether an ADD or a DEL has begun since the record was read.
func (a *AttachmentState) isChanging() bool {
	ports := a.Dir.Ports
	return ports.State.Busy(a.ID.Lock()) || ports.Deleting(a.ID) || !ports.Unchanged(a.Observed)
}

// uptime is that of its last ADD. One without a record counts as the newest.
func (a *AttachmentState) uptime() time.Duration {
	if a.Record == nil {
		return math.MaxInt64
	}
	return a.Record.Uptime
}
