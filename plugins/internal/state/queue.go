package state

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
)

const (
	// catchUpBudget is the most that a call spends on other calls' teardowns.
	catchUpBudget = 500 * time.Millisecond
	// restAfterTimeout keeps a teardown that hangs from costing every call that budget.
	restAfterTimeout = 30 * time.Second
)

// ErrBusy means that another process is working on the attachment.
var ErrBusy = errors.New("another call is working on it")

// Pending is a teardown that was asked for and has not succeeded yet.
type Pending[T any] struct {
	Teardown T `json:"teardown"`
	// Since is the time of the first DEL, and Asked that of the last.
	Since    time.Time `json:"since"`
	Asked    time.Time `json:"asked"`
	Attempts int       `json:"attempts"`
	// Cause is nil if no attempt has come to an end.
	Cause    *cause.Error `json:"cause,omitempty"`
	TimedOut time.Time    `json:"timedOut,omitzero"`
}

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
	unlock, err := q.store.Lock(ctx, key.Lock())
	if err == nil {
		defer unlock()
		err = q.Do(ctx, key, &pending.Teardown)
	}
	return q.settle(key, pending, err)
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
	marks := q.List(func(key Key) bool { return key == Key{} || !q.store.Busy(key.Lock()) })
	slices.SortStableFunc(marks, func(a, b *File[Pending[T]]) int { return a.Value.Since.Compare(b.Value.Since) })
	return marks
}

// Finish tries a pending teardown again. It returns ErrBusy if another process
// is at it, or has finished or cancelled it since the mark was read.
func (q Queue[T]) Finish(ctx context.Context, mark *File[Pending[T]]) error {
	if !mark.Usable() {
		return mark.Err
	}
	unlock, ok := q.store.TryLock(mark.Lock())
	if !ok {
		return ErrBusy
	}
	defer unlock()
	if mark = q.Get(mark.Key); mark == nil {
		return ErrBusy
	}
	pending := mark.Value
	if pending.Since.IsZero() {
		pending.Since = time.Now().UTC()
	}
	err := q.Do(ctx, mark.Key, &pending.Teardown)
	if cause.Is(err, cause.CommandTimeout) {
		pending.TimedOut = time.Now().UTC()
	}
	log := q.store.Log.WithFields(mark.Fields()).WithField("pendingSince", pending.Since)
	delete(log.Data, logging.PodField) // it is the caller's pod
	if err == nil {
		log.Info("finished a pending teardown")
	} else {
		logging.Failure(log, err).Info("a teardown is still pending")
	}
	return q.settle(mark.Key, pending, err)
}

// CatchUp finishes pending teardowns on a small time budget. The urgent ones go
// first, even if they timed out a moment ago.
func (q Queue[T]) CatchUp(ctx context.Context, urgency func(Key, T) Urgency) {
	marks := q.Waiting()
	if len(marks) == 0 {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, catchUpBudget)
	defer cancel()
	for _, level := range []Urgency{Urgent, Routine} {
		for _, mark := range marks {
			resting := level == Routine && time.Since(mark.Value.TimedOut).Abs() < restAfterTimeout
			if ctx.Err() == nil && !resting && urgency(mark.Key, mark.Value.Teardown) == level {
				_ = q.Finish(ctx, mark) // it logs, and the mark keeps the cause
			}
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
