package agent

import "time"

const (
	// freeRounds is how often in a row work is done again at once. A firewall's
	// reload may flush several times.
	freeRounds = 8
	// stableAfter is how long work must stay in place to end a fight.
	stableAfter = 3 * time.Second
	longestWait = 16 * time.Second
	stallTime   = 30 * time.Second
)

// backOff slows down a fight with a program that undoes the agent's work as soon
// as it is done. It counts rounds, where a retry library would count failures.
type backOff struct {
	rounds   int
	lastDone time.Time
	// undone is true once the last round's work was seen to be gone.
	undone bool
}

// observe takes whether the work needs doing now.
func (b *backOff) observe(needed bool, now time.Time) {
	lasted := !b.undone && now.Sub(b.lastDone) >= stableAfter
	// Work that cannot be done is no fight, however long it stays needed.
	stalled := now.Sub(b.lastDone) >= b.wait()+stallTime
	if lasted || stalled {
		b.rounds = 0
	}
	b.undone = needed
}

// done counts a round in which the work was done.
func (b *backOff) done(now time.Time) {
	b.observe(false, now)
	b.rounds, b.lastDone = b.rounds+1, now
}

func (b *backOff) active() bool { return b.rounds >= freeRounds }

// until is the time before which the work is not done again.
func (b *backOff) until() time.Time { return b.lastDone.Add(b.wait()) }

func (b *backOff) wait() time.Duration {
	if !b.active() {
		return 0
	}
	return min(time.Second<<min(b.rounds-freeRounds, 8), longestWait)
}
