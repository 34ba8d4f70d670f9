package hostport

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

const (
	// A call spends from leastBudget to mostBudget on other calls' teardowns.
	leastBudget = 500 * time.Millisecond
	mostBudget  = 8 * time.Second
	// IdleBudget is that of a call that no pod waits for.
	IdleBudget = 2 * time.Second
	// restAfterTimeout keeps a teardown that hangs from costing every call its budget.
	restAfterTimeout = 30 * time.Second
	// mostFailures and sampleSize do the same for a node full of teardowns that fail.
	mostFailures = 3
	sampleSize   = 16
)

// BudgetSince is the budget of a call that began its own work then. Where that is slow, as in a large table, so is a teardown.
func BudgetSince(began time.Time) time.Duration {
	return min(max(leastBudget, 3*time.Since(began)), mostBudget)
}

// CatchUp finishes some pending teardowns. They take turns, and cost little for as long as they keep failing.
//
// Only more time tells a slow teardown from one that hangs. After a timeout it rests,
// unless a call has twice the time anyway, and then gets four times as much, up to mostBudget.
func (q Queue[T]) CatchUp(ctx context.Context, budget time.Duration) {
	files := slices.DeleteFunc(q.Sample(sampleSize), func(file *PendingFile[T]) bool { return !file.Usable() || file.Value.Node.IsElsewhere() })
	slices.SortStableFunc(files, func(a, b *PendingFile[T]) int {
		return cmp.Or(a.Value.Retried.Compare(b.Value.Retried), a.Value.Since.Compare(b.Value.Since))
	})

	// What hangs for one teardown hangs for the next, so they rest together.
	var overran time.Duration
	resting := false
	for _, file := range files {
		if file.Value.failedBy(cause.CommandTimeout) {
			overran = max(overran, file.Value.Overran)
			resting = resting || time.Since(file.Value.Retried).Abs() < restAfterTimeout
		}
	}
	if resting = resting && budget < 2*overran; !resting && overran < mostBudget/2 {
		// The last step goes all the way, since a teardown that overruns half of the most counts as hung.
		if budget = max(budget, 4*overran); budget >= mostBudget/2 {
			budget = mostBudget
		}
	}
	ctx, cancel := context.WithTimeout(ctx, budget)
	defer cancel()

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
