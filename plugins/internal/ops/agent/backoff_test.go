package agent

import (
	"slices"
	"testing"
	"time"
)

// fight has the work undone at each of the intervals after it was done, and returns how long the agent then waits.
func fight(b *backOff, now *time.Time, intervals ...time.Duration) (waits []int) {
	for _, interval := range intervals {
		b.observe(false, *now)
		*now = now.Add(interval)
		b.observe(true, *now)
		if b.until().After(*now) {
			*now = b.until()
		}
		waits = append(waits, int(b.wait().Seconds()))
		b.done(*now)
	}
	return waits
}

func TestWaitsGrowWhileWorkIsUndoneAtOnceAndEndWhenItLasts(t *testing.T) {
	b, now := &backOff{}, time.Now()
	got := fight(b, &now, append(slices.Repeat([]time.Duration{200 * time.Millisecond}, 14), 4*time.Second, time.Second)...)
	if want := []int{0, 0, 0, 0, 0, 0, 0, 0, 1, 2, 4, 8, 16, 16, 0, 0}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestRegularReloadsAreNoFight(t *testing.T) {
	b, now := &backOff{}, time.Now()
	if waits := fight(b, &now, slices.Repeat([]time.Duration{5 * time.Second}, 100)...); slices.Max(waits) > 0 {
		t.Errorf("got waits of %v", waits)
	}
}

func TestReloadsBesideAPodThatCannotBeRestoredAreNoFight(t *testing.T) {
	b, now := &backOff{}, time.Now()
	for range 100 {
		b.observe(true, now)
		now = now.Add(time.Hour)
		b.observe(true, now)
		b.done(now)
	}
	if b.active() {
		t.Error("it backs off")
	}
}
