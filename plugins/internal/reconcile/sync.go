package reconcile

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Result is what a Sync did.
type Result struct {
	// Plan is the last one, which read the rules back.
	*Plan
	// Tasks are those that were taken up, each with its outcome.
	Tasks []Task
	// Tried is true if a transaction was sent, and Wrote if one that writes rules was accepted.
	Tried, Wrote bool
	// DelErr is the outcome of the intent's teardown.
	DelErr error
}

type syncer struct {
	*observer
	Result
	// before has each attachment as it was first seen.
	before map[key]*Attachment
	// unlocks are by container. unlockNode is nil unless the node lock is held.
	unlocks    map[string]func()
	unlockNode func()
	operations map[Operation]*progress
	// isUnrecorded is true if the intent's record could not be saved.
	isUnrecorded bool
	waits        int
}

// Sync takes the first step of the plan, reads that family again, and decides again. It ends when a fresh read
// calls for no step, which verifies the writes. What is refused becomes a fact of the next snapshot,
// which may then call for another store or a fence.
func (r *Reconciler) Sync(ctx context.Context, scope Scope, in Intent) Result {
	s := &syncer{observer: r.newObserver(scope, in), before: map[key]*Attachment{}, unlocks: map[string]func(){}, operations: map[Operation]*progress{}}
	defer s.unlock()
	for {
		s.decide(ctx)
		due := slices.DeleteFunc(s.ToDo(), func(task Task) bool { return in.KeepStale && task.IsRemoval() })
		if in.DryRun {
			s.Tasks = due
			return s.Result
		}
		if s.lockContainers(due) || s.lockNode(ctx) {
			continue // look again, because whoever had a lock may have changed anything
		}
		s.noteTasks(due)
		step := s.nextStep()
		if errors.Is(ctx.Err(), context.Canceled) || step == nil && !s.waitForOthers(ctx) {
			break
		}
		if step != nil {
			s.saveAhead(ctx, due)
			s.apply(ctx, *step)
		}
	}
	s.releaseNode()
	s.concludeTasks()
	s.purgeFlows()
	if !errors.Is(ctx.Err(), context.Canceled) {
		s.updateFiles()
	}
	return s.Result
}

// syncOwn is Sync for the attachment of a call, whose lock the caller holds.
func (r *Reconciler) syncOwn(ctx context.Context, in Intent) Result {
	in.Patience = state.LeastBudget
	return r.Sync(ctx, Scope{IDs: []hostport.ID{in.Own}}, in)
}

func (s *syncer) decide(ctx context.Context) {
	if ctx.Err() != nil {
		// The kernel is read once more, for the fence.
		var cancel func()
		ctx, cancel = context.WithTimeout(context.WithoutCancel(ctx), mostFenceTime)
		defer cancel()
	}
	s.Plan = Decide(s.snapshot(ctx))
	if len(s.NeededFences) > 0 && !s.isWide {
		s.widen() // a fence depends on all the rules that lead to its address
		s.Plan = Decide(s.snapshot(ctx))
	}
}

// nextStep returns nil if there is none to take.
func (s *syncer) nextStep() *Step {
	for _, step := range s.Steps {
		if !s.KeepStale || step.Kind != RemoveRules {
			return &step
		}
	}
	return nil
}

// waitForOthers pauses if this Sync has written rules, and a busy pod keeps a port from its winner. The call that works
// on that pod may have looked for the last time, so this one must look again. It reports whether it paused.
func (s *syncer) waitForOthers(ctx context.Context) bool {
	const pause, mostWaits = 20 * time.Millisecond, 25
	if !s.Wrote || s.waits == mostWaits || ctx.Err() != nil || !slices.ContainsFunc(s.Shadows(), Shadow.AwaitsCall) {
		return false
	}
	s.waits++
	time.Sleep(pause)
	s.forget()
	return true
}
