package hostport

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

const (
	// catchUpBudget is the most that a call spends on other calls' teardowns.
	catchUpBudget = 500 * time.Millisecond
	// restAfterTimeout keeps a teardown that hangs from costing every call that budget.
	restAfterTimeout = 30 * time.Second
	// mostFailures does the same for a node full of teardowns that fail.
	mostFailures = 3
)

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
}

// PendingFile is the file of a pending teardown.
type PendingFile[T any] = state.File[Pending[T]]

func (p Pending[T]) failedBy(kind cause.Kind) bool { return p.Cause != nil && p.Cause.Kind == kind }

// Queue retries teardowns until they succeed, however often they fail or are killed.
type Queue[T any] struct {
	state.Folder[Pending[T]]
	// Do tears down, with the key's lock held. What it changes in the teardown is
	// kept for the next attempt. After damage to the file, the teardown is zero.
	Do func(ctx context.Context, id ID, teardown *T) error
}

// Run saves a teardown as pending, tries it, and removes its file if it succeeds.
func (q Queue[T]) Run(ctx context.Context, id ID, teardown T) error {
	pending := q.Enqueue(id, teardown)
	unlock, err := q.Dir.Lock(ctx, id.Lock())
	if err == nil {
		defer unlock()
		err = q.Do(ctx, id, &pending.Teardown)
	}
	if q.conclude(id, pending, err); err == nil {
		return nil
	}
	if file := q.Get(id); file == nil || !file.Usable() {
		return errors.Join(err, cause.Wrap(cause.StaleState, ErrNotSaved).WithRemedy("fix the cause, then run `portmap-shim repair`"))
	}
	return err
}

// Enqueue leaves a teardown for later.
func (q Queue[T]) Enqueue(id ID, teardown T) Pending[T] {
	now := time.Now().UTC()
	pending := Pending[T]{Teardown: teardown, Since: now, Asked: now}
	if earlier := q.Get(id); earlier != nil && earlier.Err == nil {
		pending, pending.Asked = earlier.Value, now // a runtime's second DEL says less than its first
	}
	q.PutOrKeep(id, pending)
	return pending
}

func (q Queue[T]) conclude(id ID, pending Pending[T], err error) {
	if err == nil {
		q.Delete(id)
		return
	}
	for _, failure := range logging.Causes(err) {
		failure.Remedy = strings.Replace(failure.Remedy, `"timeout"`, `"teardownTimeout"`, 1) // the key that a teardown goes by
	}
	pending.Attempts++
	pending.Cause = cause.Of(err)
	q.PutOrKeep(id, pending)
}

// Cancel drops teardowns that were read earlier, unless a DEL has asked again since.
func (q Queue[T]) Cancel(files []*PendingFile[T]) {
	for _, file := range files {
		if now := q.Get(file.Key); now != nil && now.Value.Asked.Equal(file.Value.Asked) {
			q.Delete(file.Key)
		}
	}
}

// Waiting returns the teardowns that no process is working on, oldest first.
func (q Queue[T]) Waiting() []*PendingFile[T] {
	files := q.List(func(id ID) bool { return id == ID{} || !q.Dir.Busy(id.Lock()) })
	slices.SortStableFunc(files, func(a, b *PendingFile[T]) int { return a.Value.Since.Compare(b.Value.Since) })
	return files
}

// Finish tries a pending teardown again. It returns state.ErrBusy if another
// process is working on it, or has finished or cancelled it since the file was read.
func (q Queue[T]) Finish(ctx context.Context, file *PendingFile[T]) error {
	if !file.Usable() {
		return file.Err
	}
	unlock, ok := q.Dir.TryLock(file.Lock())
	if !ok {
		return state.ErrBusy
	}
	defer unlock()
	if file = q.Get(file.Key); file == nil || !file.Usable() {
		return state.ErrBusy
	}
	pending := file.Value
	err := q.Do(ctx, file.Key, &pending.Teardown)
	if pending.Retried = time.Now().UTC(); pending.Since.IsZero() {
		pending.Since = pending.Retried
	}
	q.conclude(file.Key, pending, err)
	log := q.Dir.Log.WithFields(file.Fields()).WithField("pendingSince", pending.Since)
	delete(log.Data, logging.PodField) // it is the caller's pod
	if err == nil {
		log.Info("finished a pending teardown")
	} else {
		logging.Failure(log, err).Info("a teardown is still pending")
	}
	return err
}

// CatchUp finishes pending teardowns on a small time budget. They take turns, and
// cost little for as long as they keep failing.
func (q Queue[T]) CatchUp(ctx context.Context) {
	files := slices.DeleteFunc(q.Waiting(), func(file *PendingFile[T]) bool { return !file.Usable() })
	slices.SortStableFunc(files, func(a, b *PendingFile[T]) int { return a.Value.Retried.Compare(b.Value.Retried) })
	ctx, cancel := context.WithTimeout(ctx, catchUpBudget)
	defer cancel()

	// What hangs for one teardown hangs for the next, so they rest together.
	resting := slices.ContainsFunc(files, func(file *PendingFile[T]) bool {
		return file.Value.failedBy(cause.CommandTimeout) && time.Since(file.Value.Retried).Abs() < restAfterTimeout
	})
	failures := 0
	for _, file := range files {
		try := ctx
		switch {
		case ctx.Err() != nil || failures == mostFailures:
			return
		case resting && file.Value.failedBy(cause.CommandTimeout):
			continue
		case file.Value.failedBy(cause.LockTimeout):
			try = xtables.WithoutWaiting(ctx)
		}
		if err := q.Finish(try, file); err != nil && !errors.Is(err, state.ErrBusy) {
			failures++
		}
	}
}
