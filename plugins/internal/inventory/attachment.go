package inventory

import (
	"cmp"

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

// addOrphan makes an attachment for rules that have no record. The conflists, the
// wrapper's pending teardowns and the runtime's cache may say whose they are.
func (inv *Inventory) addOrphan(rules hostport.Owner) *AttachmentState {
	id := hostport.ID{Network: string(rules.Network), Container: string(rules.Container), Interface: string(rules.Interface)}
	a := inv.add(&AttachmentState{
		Observed: hostport.Observed{ID: id, RuleOwner: rules}, Dir: inv.source.Dirs[0],
		Owner: Owner{Container: cmp.Or(id.Container, rules.Hash), Network: id.Network}, Liveness: hostport.Liveness{Reason: "there is no record of it"},
	})
	for _, list := range inv.source.Lists {
		if rules.Network.Names(list.Name) {
			a.Owner.Network = list.Name
		}
	}
	for _, teardown := range inv.Wrapped {
		if rules.MayBe(teardown.Key) {
			a.Owner, a.Wrapped = teardown.Owner, true
			a.Liveness = hostport.Liveness{Life: hostport.Dead, Reason: "its teardown in " + teardown.Delegate + " is pending"}
			return a
		}
	}
	for _, cached := range inv.source.cache() {
		if id := (hostport.ID{Network: cached.Network, Container: cached.Container}); rules.MayBe(id) {
			if a.Owner = ownerNamed(id, cached.Pod); cached.Runs {
				a.Liveness = hostport.Liveness{Life: hostport.Alive, Reason: "the runtime has it, and " + cached.Netns + " exists"}
			}
			break
		}
	}
	return a
}
