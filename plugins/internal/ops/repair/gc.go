package repair

import (
	"context"
	"errors"
	"slices"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// GC removes a network's attachments that are not valid. With a nil list it
// removes those that are dead. It spares rules that do not name their network.
func GC(ctx context.Context, source *inventory.Source, network string, valid []hostport.ID) error {
	began := hostport.Uptime()
	inv := source.Snapshot(ctx)
	var listed hostport.OwnerIndex[hostport.ID]
	for _, id := range valid {
		listed.Add(hostport.Observed{ID: id}, id)
	}
	failures := []error{inv.Err}
	var gone, pending []*inventory.AttachmentState
	for _, a := range inv.Attachments {
		switch life := a.Liveness.Life; {
		case !hostport.RuleID(a.ID.Network).Names(network):
		case a.Pending != nil:
			pending = append(pending, a)
		case valid == nil && life == hostport.Unknown:
			source.Node.Log.WithFields(a.ID.Fields()).WithField("reason", a.Liveness.Reason).Info("kept an attachment that is not known to be dead")
		case valid == nil && life == hostport.Alive, isListed(a, &listed):
		case a.Record != nil && a.Record.Uptime > began && life != hostport.Dead: // the list is older than this ADD
		default:
			gone = append(gone, a)
		}
	}
	for _, err := range finishTogether(ctx, pending) {
		if err != nil && !slices.ContainsFunc(failures, func(seen error) bool { return seen != nil && seen.Error() == err.Error() }) {
			failures = append(failures, err)
		}
	}
	for a, err := range removeTogether(ctx, gone) {
		if err == nil {
			source.Node.Log.WithFields(a.ID.Fields()).Info("removed an attachment that is gone")
		} else if !slices.Contains(failures, err) {
			failures = append(failures, err)
		}
	}
	return errors.Join(slices.DeleteFunc(failures, func(err error) bool { return errors.Is(err, state.ErrBusy) })...)
}

func isListed(a *inventory.AttachmentState, listed *hostport.OwnerIndex[hostport.ID]) bool {
	if a.Record != nil {
		return slices.ContainsFunc(listed.Find(hostport.Owner{Container: hostport.RuleID(a.ID.Container)}), a.ID.Overlaps)
	}
	return slices.ContainsFunc(listed.Find(a.RuleOwner), a.RuleOwner.MayBe)
}
