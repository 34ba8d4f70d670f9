package state

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
)

const (
	// catchUpBudget is the most that a call spends on other calls' teardowns.
	catchUpBudget = 500 * time.Millisecond
	// restAfterTimeout keeps a teardown that hangs from costing every call that budget.
	restAfterTimeout = 30 * time.Second
	// mostFailures keeps a node full of teardowns that fail from costing every call that budget.
	mostFailures = 3
)

// ErrBusy means that another process is working on the attachment.
var ErrBusy = errors.New("another call is working on it")

// ErrUnmarked is in the error of a teardown that failed and could not be kept as pending either.
var ErrUnmarked = errors.New("it could not be marked as pending")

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

func (p Pending[T]) failedBy(kind cause.Kind) bool { return p.Cause != nil && p.Cause.Kind == kind }

// Queue sees teardowns through, however often they fail or are killed.
type Queue[T any] struct {
	Folder[Pending[T]]
	// Do tears down, with the key's lock held. What it changes in the teardown is
	// kept for the next attempt. After damage to the file, the teardown is zero.
	Do func(ctx context.Context, key Key, teardown *T) error
}

// Run marks a teardown as pending, tries it, and clears the mark if it succeeds.
func (q Queue[T]) Run(ctx context.Context, key Key, teardown T) error {
	pending := q.Mark(key, teardown)
	unlock, err := q.dir.Lock(ctx, key.Lock())
	if err == nil {
		defer unlock()
		err = q.Do(ctx, key, &pending.Teardown)
	}
	if q.settle(key, pending, forTeardown(err)) == nil {
		return nil
	}
	if mark := q.Get(key); mark == nil || !mark.Usable() {
		return errors.Join(err, cause.Wrap(cause.StaleState, ErrUnmarked).WithRemedy("mend that, then run `portmap-shim repair`"))
	}
	return err
}

// forTeardown mends the remedies that name "timeout", which no teardown goes by.
func forTeardown(err error) error {
	for _, failure := range logging.Causes(err) {
		failure.Remedy = strings.Replace(failure.Remedy, `"timeout"`, `"teardownTimeout"`, 1)
	}
	return err
}

// Mark leaves a teardown for later.
func (q Queue[T]) Mark(key Key, teardown T) Pending[T] {
	now := time.Now().UTC()
	pending := Pending[T]{Teardown: teardown, Since: now, Asked: now}
	if earlier := q.Get(key); earlier != nil && earlier.Err == nil {
		// A runtime's second DEL says less than its first.
		pending = earlier.Value
		pending.Asked = now
	}
	q.Put(key, pending)
	return pending
}

func (q Queue[T]) settle(key Key, pending Pending[T], err error) error {
	if err == nil {
		q.Delete(key)
		return nil
	}
	pending.Attempts++
	pending.Cause = cause.Of(err)
	q.Put(key, pending)
	return err
}

// Cancel drops marks that were read earlier, unless a DEL has asked again since.
func (q Queue[T]) Cancel(marks []*File[Pending[T]]) {
	for _, mark := range marks {
		if now := q.Get(mark.Key); now != nil && now.Value.Asked.Equal(mark.Value.Asked) {
			q.Delete(mark.Key)
		}
	}
}

// Waiting returns the marks that no process is working on, oldest first.
func (q Queue[T]) Waiting() []*File[Pending[T]] {
	marks := q.List(func(key Key) bool { return key == Key{} || !q.dir.Busy(key.Lock()) })
	slices.SortStableFunc(marks, func(a, b *File[Pending[T]]) int { return a.Value.Since.Compare(b.Value.Since) })
	return marks
}

// Finish tries a pending teardown again. It returns ErrBusy if another process
// is at it, or has finished or cancelled it since the mark was read.
func (q Queue[T]) Finish(ctx context.Context, mark *File[Pending[T]]) error {
	if !mark.Usable() {
		return mark.Err
	}
	unlock, ok := q.dir.TryLock(mark.Lock())
	if !ok {
		return ErrBusy
	}
	defer unlock()
	if mark = q.Get(mark.Key); mark == nil || !mark.Usable() {
		return ErrBusy
	}
	pending := mark.Value
	if pending.Since.IsZero() {
		pending.Since = time.Now().UTC()
	}
	err := forTeardown(q.Do(ctx, mark.Key, &pending.Teardown))
	pending.Retried = time.Now().UTC()
	log := q.dir.Log.WithFields(mark.Fields()).WithField("pendingSince", pending.Since)
	delete(log.Data, logging.PodField) // it is the caller's pod
	if err == nil {
		log.Info("finished a pending teardown")
	} else {
		logging.Failure(log, err).Info("a teardown is still pending")
	}
	return q.settle(mark.Key, pending, err)
}

// CatchUp finishes pending teardowns on a small time budget. The urgent ones go
// first, whatever became of them before. The rest take turns, and cost little
// for as long as they keep failing.
func (q Queue[T]) CatchUp(ctx context.Context, urgency func(Key, T) Urgency) {
	marks := slices.DeleteFunc(q.Waiting(), func(mark *File[Pending[T]]) bool { return !mark.Usable() })
	if len(marks) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, catchUpBudget)
	defer cancel()
	slices.SortStableFunc(marks, func(a, b *File[Pending[T]]) int { return a.Value.Retried.Compare(b.Value.Retried) })
	var routine []*File[Pending[T]]
	for _, mark := range marks {
		switch level := urgency(mark.Key, mark.Value.Teardown); {
		case level == Urgent && ctx.Err() == nil:
			_ = q.Finish(ctx, mark) // it logs, and the mark keeps the cause
		case level == Routine:
			routine = append(routine, mark)
		}
	}

	// What hangs for one teardown hangs for the next, so they rest together.
	resting := slices.ContainsFunc(routine, func(mark *File[Pending[T]]) bool {
		return mark.Value.failedBy(cause.CommandTimeout) && time.Since(mark.Value.Retried).Abs() < restAfterTimeout
	})
	failures := 0
	for _, mark := range routine {
		try := ctx
		switch {
		case ctx.Err() != nil || failures == mostFailures:
			return
		case resting && mark.Value.failedBy(cause.CommandTimeout):
			continue
		case mark.Value.failedBy(cause.LockTimeout):
			try = xtables.WithoutWaiting(ctx)
		}
		if err := q.Finish(try, mark); err != nil && !errors.Is(err, ErrBusy) {
			failures++
		}
	}
}

// Urgency is how much a pending teardown matters to the call at hand.
type Urgency uint8

// The urgencies.
const (
	Skip Urgency = iota
	Routine
	Urgent
)
