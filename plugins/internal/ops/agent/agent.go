// Package agent is the optional daemon. Three loops run side by side: one keeps the
// kernel's rules in repair (rules.go), one keeps the plugin installed (install.go),
// and one runs doctor (findings.go). They work through the same packages as the commands.
package agent

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/plugin"
)

const (
	// retryInterval is the time between tries of work that failed, or of a pending teardown.
	retryInterval = 5 * time.Second
	// workTimeout ends a piece of work. It leaves time for a wait on the xtables lock.
	workTimeout = 2 * time.Minute
	// stopTimeout is the wait, after SIGTERM, for work that is stuck in the kernel.
	// Any step may be cut off, since the next run finishes it.
	stopTimeout = 3 * time.Second
)

// agent is what the loops and the listener share.
type agent struct {
	options
	log     *logrus.Logger
	metrics *metrics

	repairs, installs progress
	findingsStale     chan struct{}
}

// run returns when ctx ends, or with the error that a restart would cure.
func run(ctx context.Context, o options, log *logrus.Logger) error {
	if err := o.node.Files().Do(func() error { return nil }); err != nil {
		return err
	}
	log.Info("portmap-shim-agent " + plugin.CurrentRelease().String() + " started")
	a := &agent{options: o, log: log, metrics: newMetrics(), findingsStale: make(chan struct{}, 1)}
	a.repairs.setUnready("the first repair has not finished")
	a.installs.setUnready("the installation has not been checked yet")

	ctx, stop := context.WithCancel(ctx)
	defer stop()
	var failure error
	var loops sync.WaitGroup
	rules := newRulesLoop(a) // before the listener, so that no call after the first probe goes uncounted
	loops.Go(func() { rules.run(ctx) })
	loops.Go(func() {
		defer stop()
		failure = (&installLoop{agent: a}).run(ctx)
	})
	loops.Go(func() { a.keepFindings(ctx) })
	if o.listen != "" {
		loops.Go(func() { a.serve(ctx) })
	}

	<-ctx.Done()
	stopped := make(chan struct{})
	go func() { loops.Wait(); close(stopped) }()
	select {
	case <-stopped:
		log.Info("stopped; the plugin and the rules stay")
		return failure
	case <-time.After(stopTimeout):
		log.Warn("stopped without waiting for work that is stuck")
		return nil
	}
}

// progress is what the probes know of a loop.
type progress struct {
	mutex     sync.Mutex
	busySince time.Time
	unready   string
}

// busy marks the loop as working until the function that it returns is called.
func (p *progress) busy() (idle func()) {
	set := func(since time.Time) {
		p.mutex.Lock()
		defer p.mutex.Unlock()
		p.busySince = since
	}
	set(time.Now())
	return func() { set(time.Time{}) }
}

func (p *progress) setUnready(reason string) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.unready = reason
}

// whyUnhealthy is empty unless the loop's work has outlived its deadline.
func (p *progress) whyUnhealthy() string {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	if p.busySince.IsZero() || time.Since(p.busySince) < workTimeout+time.Minute {
		return ""
	}
	return "stuck for " + time.Since(p.busySince).Round(time.Second).String()
}

func (p *progress) whyUnready() string {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	return p.unready
}

// repeats keeps what stays wrong from being logged in every round.
type repeats struct{ last, this []string }

func (r *repeats) isNew(message string) bool {
	r.this = append(r.this, message)
	return !slices.Contains(r.last, message)
}

func (r *repeats) nextRound() { r.last, r.this = r.this, nil }

// sleep reports whether ctx is still live.
func sleep(ctx context.Context, duration time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(duration):
		return true
	}
}
