// Package retry paces the repetition of work that met contention. The pauses are
// cenkalti/backoff's; this lets them be a plain loop instead of a callback.
//
// It is shared with the plugins, and has no compatibility promise.
package retry

import (
	"context"
	"errors"
	"iter"
	"time"

	"github.com/cenkalti/backoff/v5"
)

// Attempts yields 1, 2, 3 and so on, with a growing, jittered pause in between,
// until ctx ends. The first attempt is always made.
func Attempts(ctx context.Context) iter.Seq[int] {
	return func(yield func(int) bool) {
		pause := backoff.ExponentialBackOff{
			InitialInterval:     2 * time.Millisecond,
			MaxInterval:         100 * time.Millisecond,
			Multiplier:          1.5,
			RandomizationFactor: 0.5,
		}
		for attempt := 1; yield(attempt); attempt++ {
			select {
			case <-ctx.Done():
				return
			case <-time.After(pause.NextBackOff()):
			}
		}
	}
}

// On repeats work for as long as it fails with the transient error, and returns its last result.
func On(ctx context.Context, transient error, work func() error) (err error) {
	for range Attempts(ctx) {
		if err = work(); !errors.Is(err, transient) {
			break
		}
	}
	return err
}
