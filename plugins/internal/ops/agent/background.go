package agent

import (
	"context"
	"time"
)

// backgroundGrace is how long a background task may keep a repair waiting. Most end within it.
const backgroundGrace = 300 * time.Millisecond

// backgroundTask is slow work that runs between repairs, and gives way to them. It cannot
// run beside one, because the locks of package state belong to the whole process.
type backgroundTask struct {
	// work returns the time until it is needed again.
	work func(context.Context) time.Duration
	// due is zero if the task is not needed.
	due time.Time
	// cutShort is true if the last run had to give way.
	cutShort bool

	began  time.Time
	cancel context.CancelFunc
	done   chan time.Duration
}

// schedule has the task run at that time, or earlier if it was due earlier.
func (t *backgroundTask) schedule(at time.Time) {
	if t.due.IsZero() || at.Before(t.due) {
		t.due = at
	}
}

func (t *backgroundTask) isDue() bool { return !t.due.IsZero() && !time.Now().Before(t.due) }

func (t *backgroundTask) start(ctx context.Context) {
	ctx, t.cancel = context.WithTimeout(ctx, workTimeout)
	t.due, t.began, t.done = time.Time{}, time.Now(), make(chan time.Duration, 1)
	go func() { t.done <- t.work(ctx) }()
}

func (t *backgroundTask) isRunning() bool {
	select {
	case wait := <-t.done:
		t.end(wait, false)
	default:
	}
	return t.done != nil
}

// stop returns once the task is not running. If it was cut short, it is due again.
func (t *backgroundTask) stop() {
	if !t.isRunning() {
		return
	}
	select {
	case wait := <-t.done:
		t.end(wait, false)
	case <-time.After(time.Until(t.began.Add(backgroundGrace))):
		t.cancel()
		<-t.done
		t.end(0, true)
	}
}

func (t *backgroundTask) end(wait time.Duration, cutShort bool) {
	t.cancel()
	t.done, t.cutShort = nil, cutShort
	t.schedule(time.Now().Add(wait))
}
