package agent

import (
	"context"
	"time"

	"golang.org/x/time/rate"

	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/doctor"
)

const (
	// findingsInterval is how old doctor's findings get while nothing changes.
	findingsInterval = 5 * time.Minute
	// findingsDelay lets the repair that asked for new findings finish first.
	findingsDelay = time.Second
	// While things keep changing, doctor runs findingsBurst times, and then once in findingsPace.
	findingsBurst = 8
	findingsPace  = time.Minute
)

// renewFindings asks for a run of doctor, and does not wait for it.
func (a *agent) renewFindings() {
	select {
	case a.findingsStale <- struct{}{}:
	default:
	}
}

// keepFindings runs doctor beside the other loops, since it is slow.
func (a *agent) keepFindings(ctx context.Context) {
	runs := rate.NewLimiter(rate.Every(findingsPace), findingsBurst)
	for runs.Wait(ctx) == nil {
		select {
		case <-a.findingsStale: // this run answers it
		default:
		}
		a.examine(ctx)
		select {
		case <-ctx.Done():
		case <-a.findingsStale:
			sleep(ctx, findingsDelay)
		case <-time.After(findingsInterval):
		}
	}
}

func (a *agent) examine(ctx context.Context) {
	source := a.openReadOnly()
	defer source.Close()
	ctx, cancel := context.WithTimeout(ctx, source.Node.Settings.Timeout)
	defer cancel()
	a.metrics.setFindings(doctor.Examine(ctx, source).Findings)
}
