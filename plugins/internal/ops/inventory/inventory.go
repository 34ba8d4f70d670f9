package inventory

import (
	"context"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/delegate"
	"github.com/portmap-shim/portmap-shim/plugins/internal/reconcile"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Inventory is the plan for the whole node, with names for people to read.
type Inventory struct {
	*Source
	Plan *reconcile.Plan
	// Attachments come oldest first, as far as that is known.
	Attachments []*AttachmentState
	// Shadows are the ports that two attachments have.
	Shadows []reconcile.Shadow
	// Wrapped are the pending teardowns of wrapped plugins.
	Wrapped []WrappedTeardown
	// Unreadable are the state files that are damaged, or in a newer format.
	Unreadable []Unreadable
	// Err is the first failure to read a store. The inventory lacks that store.
	Err error
}

// AttachmentState is an attachment with its fate and its owner.
type AttachmentState struct {
	*reconcile.Decision
	Owner Owner
}

// WrappedTeardown is a wrapped plugin's DEL that is not finished.
type WrappedTeardown struct {
	*delegate.PendingTeardown
	Owner Owner
}

// Unreadable is a state file that this release cannot use.
type Unreadable struct {
	Path string
	Err  error
	// Discard removes the file, unless it is a newer release's or is in use.
	Discard func()
}

// Snapshot observes the node, and decides. It changes nothing.
func (s *Source) Snapshot(ctx context.Context) *Inventory {
	return s.InventoryOf(reconcile.Decide(s.Ports.Observe(ctx, reconcile.Scope{All: true}, reconcile.Intent{})))
}

// InventoryOf takes a plan for the whole node.
func (s *Source) InventoryOf(plan *reconcile.Plan) *Inventory {
	inv := &Inventory{Source: s, Plan: plan, Shadows: plan.Shadows(), Err: plan.Err()}
	for _, d := range plan.Decisions {
		inv.Attachments = append(inv.Attachments, &AttachmentState{d, s.OwnerOf(d.Attachment)})
	}

	noteUnreadable(inv, s.Ports.State.Records(), plan.BadRecords...)
	noteUnreadable(inv, s.Ports.State.Teardowns().Folder, plan.BadTeardowns...)
	wrapped := s.Wrapper().Teardowns()
	for _, file := range wrapped.Waiting() {
		if file.Usable() {
			owner := ownerNamed(file.Key, config.PodIn(file.Value.Teardown.Args))
			inv.Wrapped = append(inv.Wrapped, WrappedTeardown{file, owner})
		} else {
			noteUnreadable(inv, wrapped.Folder, file)
		}
	}
	return inv
}

func noteUnreadable[T any](inv *Inventory, folder state.Folder[T], files ...*state.File[T]) {
	for _, file := range files {
		inv.Unreadable = append(inv.Unreadable, Unreadable{file.Path, file.Err, func() { folder.Discard(file) }})
	}
}
