package reconcile

import (
	"context"
	"time"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Del removes the attachment's rules from every store. If it fails, the teardown
// is pending and its rules are fenced. Only a.ID's network and container are needed.
func (r *Reconciler) Del(ctx context.Context, a hostport.Attachment) error {
	file := r.enqueue(a)
	unlock, err := r.State.Lock(ctx, file.Lock())
	if err != nil {
		err = r.State.Teardowns().Conclude(file, err)
		r.Sync(ctx, Scope{IDs: []hostport.ID{a.ID}}, Intent{}) // for the fence
		return err
	}
	defer unlock()
	return r.tearDown(ctx, file)
}

func (r *Reconciler) enqueue(request hostport.Attachment) *state.PendingTeardown {
	return r.State.Teardowns().Enqueue(request.ID, state.Teardown{Request: request})
}

func (r *Reconciler) tearDown(ctx context.Context, file *state.PendingTeardown) error {
	if err := file.Value.CheckHere(); err != nil {
		return err
	}
	if record := r.State.Records().Get(file.Key); record != nil && record.Value.Outcome == state.Adding {
		time.Sleep(100 * time.Millisecond) // the iptables of a killed ADD dies with its parent, but not in the middle of a commit
	}
	result := r.syncOwn(ctx, Intent{Own: file.Key, Teardown: file})
	for family, err := range result.FenceErrs {
		if err != nil && len(result.NeededFences) > 0 {
			logging.Failure(r.Log, err).Warnf("the %s fence for rules that could not be removed is not up to date", family)
		}
	}
	return result.DelErr
}

// CatchUp tries the pending teardowns that are due, and that have not been tried since a call began.
func (r *Reconciler) CatchUp(ctx context.Context, began time.Time, budget time.Duration) {
	var scope Scope
	for _, file := range r.State.Teardowns().Due() {
		if retried := file.Value.Retried; retried.Before(began) || retried.After(time.Now()) {
			scope.IDs = append(scope.IDs, file.Key)
		}
	}
	if scope.IDs != nil {
		ctx, cancel := context.WithTimeout(ctx, budget)
		defer cancel()
		r.Sync(ctx, scope, Intent{Patience: budget})
	}
}
