package reconcile

import (
	"context"
	"slices"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
)

// GC removes a network's attachments that are not valid. With a nil list it
// removes those that are dead. It leaves the clean-up of other networks, and of rules that name none.
// It does look after every running pod, since one that it restores may have to go behind another network's.
func (r *Reconciler) GC(ctx context.Context, network string, valid []hostport.ID) error {
	began, listed := pod.Uptime(), hostport.OwnerIndex[hostport.ID]{}
	for _, id := range valid {
		listed.Add(id, id)
	}
	isForeign := func(a *Attachment) bool { return !hostport.RuleID(a.ID.Network).Names(network) }
	isUnlisted := func(a *Attachment) bool {
		if a.isOrphan() {
			return !slices.ContainsFunc(listed.Find(a.RuleOwner), a.RuleOwner.MayBe)
		}
		isNewerThanList := a.Record != nil && a.Record.Uptime > began && a.Liveness.Life != pod.Dead
		return !slices.ContainsFunc(listed.FindFor(a.ID), a.ID.Overlaps) && !isNewerThanList
	}
	result := r.Sync(ctx, Scope{All: true}, Intent{
		Delete:   func(a *Attachment) bool { return valid != nil && !isForeign(a) && isUnlisted(a) },
		Spare:    func(a *Attachment) bool { return isForeign(a) && (a.Liveness.Life != pod.Alive || a.Pending != nil) },
		Patience: r.Node.Settings.Timeout,
	})

	failure := result.Err()
	for _, task := range result.Tasks {
		if task.Kind == TearDown && task.Err == nil {
			r.Log.WithFields(task.Of.ID.Fields()).Info("removed an attachment that is gone")
		} else if task.Kind == TearDown {
			failure = joinCauses(failure, task.Err)
		}
	}
	for _, d := range result.with(Keep) {
		if valid == nil && !d.Busy {
			r.Log.WithFields(d.ID.Fields()).WithField("reason", d.Liveness.Reason).Info("kept an attachment that is not known to be dead")
		}
	}
	return failure
}
