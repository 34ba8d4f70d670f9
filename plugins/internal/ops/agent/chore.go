package agent

import (
	"context"
	"time"
)

// choreGrace is how long a chore may keep a repair waiting. Most end within it.
const choreGrace = 300 * time.Millisecond

// chore is slow work that runs between repairs, and gives way to them. It cannot
// run beside one, because the locks of package state belong to the whole process.
type chore struct {
	// work returns the time until it is needed again.
	work func(context.Context) time.Duration
	// due is zero if the chore is not needed.
	due time.Time
	// cutShort is true if the last run had to give way.
	cutShort bool

	began  time.Time
	cancel context.CancelFunc
	done   chan time.Duration
}

// schedule has the chore run at that time, or earlier if it was due earlier.
func (c *chore) schedule(at time.Time) {
	if c.due.IsZero() || at.Before(c.due) {
		c.due = at
	}
}

func (c *chore) isDue() bool { return !c.due.IsZero() && !time.Now().Before(c.due) }

func (c *chore) start(ctx context.Context) {
	ctx, c.cancel = context.WithTimeout(ctx, workTimeout)
	done := make(chan time.Duration, 1)
	c.due, c.began, c.done = time.Time{}, time.Now(), done
	go func() { done <- c.work(ctx) }()
}

func (c *chore) isRunning() bool {
	select {
	case wait := <-c.done:
		c.end(wait, false)
	default:
	}
	return c.done != nil
}

// stop returns once the chore is not running. If it was cut short, it is due again.
func (c *chore) stop() {
	if !c.isRunning() {
		return
	}
	select {
	case wait := <-c.done:
		c.end(wait, false)
	case <-time.After(time.Until(c.began.Add(choreGrace))):
		c.cancel()
		<-c.done
		c.end(0, true)
	}
}

func (c *chore) end(wait time.Duration, cutShort bool) {
	c.cancel()
	c.done, c.cutShort = nil, cutShort
	c.schedule(time.Now().Add(wait))
}
