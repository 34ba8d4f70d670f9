package state

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
)

const (
	// LeastBudget is the least that a pod's call may spend on other pods' teardowns.
	LeastBudget = 500 * time.Millisecond
	// IdleBudget is that of a call that no pod waits for.
	IdleBudget = 8 * time.Second
	// backoff keeps a teardown that hangs from costing every call its budget.
	backoff = 30 * time.Second
	// mostDue does the same for a node full of teardowns that fail.
	mostDue = 16
)

// BudgetSince is the budget of a call that began its own work then. Where that is slow, so is a teardown.
func BudgetSince(began time.Time) time.Duration {
	return min(max(LeastBudget, 3*time.Since(began)), IdleBudget)
}

// ErrNotSaved is in the error of a teardown that failed and has no file either.
var ErrNotSaved = errors.New("it could not be saved as pending")

// Pending is a teardown that was asked for and has not succeeded yet.
type Pending[T any] struct {
	Teardown T `json:"teardown"`
	// Since is the time of the first DEL, and Asked that of the last.
	Since    time.Time `json:"since"`
	Asked    time.Time `json:"asked"`
	Attempts int       `json:"attempts"`
	// Cause is nil if no attempt has come to an end.
	Cause *cause.Error `json:"cause,omitempty"`
	// Retried is the time of the last attempt by anything but its own DEL.
	Retried time.Time `json:"retried,omitzero"`
	// Node is where the first DEL ran. Files of the first release do not have it.
	Node pod.Node `json:"node,omitzero"`
}

// PendingFile is the file of a pending teardown.
type PendingFile[T any] = File[Pending[T]]

// FailedBy reports whether the last attempt had that cause.
func (p Pending[T]) FailedBy(kind cause.Kind) bool { return p.Cause != nil && p.Cause.Kind == kind }

// CheckHere returns an error if this process would see no rules only because it is not on the node.
func (p Pending[T]) CheckHere() error {
	nodeIsUnknown := p.Node.NodeNetns == 0 || p.Node.IsEarlierBoot()
	if p.Node.IsElsewhere() || nodeIsUnknown && !pod.HasUplink() {
		return cause.New(cause.StaleState, "the teardown is pending in another network namespace than this one").
			WithRemedy("run `portmap-shim repair` in the node's; if that one is gone, add --remove and the container's ID")
	}
	return nil
}

// Queue keeps teardowns until they succeed, however often they fail or are killed.
type Queue[T any] struct {
	Folder[Pending[T]]
	// Do is for Run, Finish and CatchUp. It tears down, with the key's lock held. What it changes
	// in the teardown is kept for the next attempt. After damage to the file, the teardown is zero.
	Do func(ctx context.Context, key Key, teardown *T) error
}

// Enqueue saves a teardown as pending.
func (q Queue[T]) Enqueue(key Key, teardown T) *PendingFile[T] {
	now := time.Now().UTC()
	pending := Pending[T]{Teardown: teardown, Since: now, Asked: now, Node: pod.ThisNode()}
	if earlier := q.Get(key); earlier != nil && earlier.Err == nil {
		pending, pending.Asked = earlier.Value, now // a runtime's second DEL says less than its first
	}
	q.PutOrKeep(key, pending)
	return &PendingFile[T]{Key: key, Value: pending}
}

// Conclude removes the file after an attempt that succeeded, and else saves the cause. It returns the DEL's error.
func (q Queue[T]) Conclude(file *PendingFile[T], err error) error {
	if err == nil {
		q.Delete(file.Key)
		return nil
	}
	for _, failure := range logging.Causes(err) {
		failure.Remedy = strings.Replace(failure.Remedy, `"timeout"`, `"teardownTimeout"`, 1) // the key that a teardown goes by
	}
	file.Value.Attempts++
	file.Value.Cause = cause.Of(err)
	q.PutOrKeep(file.Key, file.Value)
	if saved := q.Get(file.Key); saved == nil || !saved.Usable() {
		return errors.Join(err, cause.Wrap(cause.StaleState, ErrNotSaved).WithRemedy("fix the cause, then run `portmap-shim repair`"))
	}
	return err
}

// ConcludeRetry is Conclude for an attempt by anything but the teardown's own DEL.
func (q Queue[T]) ConcludeRetry(file *PendingFile[T], err error) {
	file.Value.Retried = time.Now().UTC()
	file.Value.Since = cmp.Or(file.Value.Since, file.Value.Retried)
	log := q.Dir.Log.WithFields(file.Fields()).WithField("pendingSince", file.Value.Since)
	delete(log.Data, logging.PodField) // it is the caller's pod
	if q.Conclude(file, err) == nil {
		log.Info("finished a pending teardown")
	} else {
		logging.Failure(log, err).Info("a teardown is still pending")
	}
}

// Cancel drops teardowns that were read earlier, unless a DEL has asked again since.
func (q Queue[T]) Cancel(files []*PendingFile[T]) {
	for _, file := range files {
		if now := q.Get(file.Key); now != nil && now.Value.Asked.Equal(file.Value.Asked) {
			q.Delete(file.Key)
		}
	}
}

// IsWaiting is false of a teardown whose first attempt is under way.
func (q Queue[T]) IsWaiting(file *PendingFile[T]) bool {
	return file.Value.Attempts > 0 || !q.Dir.Busy(file.Lock())
}

// Waiting returns the teardowns that have failed or were killed, oldest first.
func (q Queue[T]) Waiting() []*PendingFile[T] {
	files := slices.DeleteFunc(q.List(nil), func(file *PendingFile[T]) bool { return !q.IsWaiting(file) })
	slices.SortStableFunc(files, func(a, b *PendingFile[T]) int { return a.Value.Since.Compare(b.Value.Since) })
	return files
}

// Due returns some teardowns for a call to try. What hangs for one hangs for the next, so they back off together.
func (q Queue[T]) Due() []*PendingFile[T] {
	files := q.Sample(mostDue)
	backingOff := slices.ContainsFunc(files, func(file *PendingFile[T]) bool {
		return file.Value.FailedBy(cause.CommandTimeout) && time.Since(file.Value.Retried).Abs() < backoff
	})
	files = slices.DeleteFunc(files, func(file *PendingFile[T]) bool {
		hangs := backingOff && file.Value.FailedBy(cause.CommandTimeout)
		return hangs || !file.Usable() || file.Value.Node.IsElsewhere()
	})
	slices.SortStableFunc(files, func(a, b *PendingFile[T]) int {
		return cmp.Or(a.Value.Retried.Compare(b.Value.Retried), a.Value.Since.Compare(b.Value.Since))
	})
	return files
}

// Run saves a teardown as pending, tries it, and removes its file if it succeeds.
func (q Queue[T]) Run(ctx context.Context, key Key, teardown T) error {
	file := q.Enqueue(key, teardown)
	if err := file.Value.CheckHere(); err != nil {
		return err
	}
	unlock, err := q.Dir.Lock(ctx, file.Lock())
	if err == nil {
		defer unlock()
		err = q.Do(ctx, key, &file.Value.Teardown)
	}
	return q.Conclude(file, err)
}

// Finish tries a pending teardown again. It returns ErrBusy if another
// process is working on it, or has finished or cancelled it since the file was read.
func (q Queue[T]) Finish(ctx context.Context, file *PendingFile[T]) error {
	unlock, ok := q.Dir.TryLock(file.Lock())
	if !ok {
		return ErrBusy
	}
	defer unlock()
	if file = q.Get(file.Key); file == nil || !file.Usable() {
		return ErrBusy
	}
	err := file.Value.CheckHere()
	if err == nil {
		err = q.Do(ctx, file.Key, &file.Value.Teardown)
		q.ConcludeRetry(file, err)
	}
	return err
}

// CatchUp tries the teardowns that are due in turn, until a few have failed.
func (q Queue[T]) CatchUp(ctx context.Context, budget time.Duration) {
	const mostFailures = 3
	ctx, cancel := context.WithTimeout(ctx, budget)
	defer cancel()
	failures := 0
	for _, file := range q.Due() {
		try := ctx
		if file.Value.FailedBy(cause.LockTimeout) {
			try = xtables.WithoutWaiting(ctx)
		}
		if ctx.Err() == nil && failures < mostFailures && q.Finish(try, file) != nil {
			failures++
		}
	}
}
