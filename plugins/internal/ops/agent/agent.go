// Package agent is the optional daemon. Three loops run side by side: one keeps the
// kernel's rules in repair (rules.go), one keeps the plugin installed (install.go),
// and one runs doctor (findings.go). They work through the same packages as the commands.
// In Kubernetes it also records events (events.go), and leaves with its DaemonSet (kubernetes.go).
package agent

import (
	"context"
	"errors"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"github.com/sirupsen/logrus"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/plugin"
)

const (
	// retryInterval is the time between tries of work that failed, or of a pending teardown.
	retryInterval = 5 * time.Second
	// workTimeout ends a piece of work. It leaves time for a wait on the xtables lock.
	workTimeout = 2 * time.Minute
	stuckTime   = workTimeout + time.Minute
	// stopTimeout is the wait, after SIGTERM, for work that is stuck in the kernel.
	// Any step may be cut off, since the next run finishes it.
	stopTimeout = 3 * time.Second
	// memoryShare of the cgroup's limit is the agent's. The rest is for the node's iptables, which it runs:
	// iptables-legacy and the kernel take four times a table's size to change it.
	memoryShare = 0.25
)

var errStuck = errors.New("its work has been stuck for " + stuckTime.String())

// agent is what the loops and the listener share.
type agent struct {
	options
	log     *logrus.Logger
	metrics *metrics
	// These are nil outside Kubernetes.
	events    *events
	daemonSet *daemonSet

	repairs, installs progress
	findingsStale     chan struct{}
}

// run returns once it is signalled to stop, or with the error that a restart would cure.
func run(signalled context.Context, o options) error {
	log := logrus.New()
	log.Formatter = &logrus.TextFormatter{DisableColors: true}
	if o.json {
		log.Formatter = &logrus.JSONFormatter{DisableHTMLEscape: true}
	}
	a := &agent{options: o, log: log, metrics: newMetrics(), findingsStale: make(chan struct{}, 1)}
	presence, err := a.lockPresence()
	if err != nil {
		return err
	}
	defer presence.Close()
	log.Infof("portmap-shim-agent %s started", plugin.CurrentRelease())
	// Go then collects garbage before the cgroup's limit is near. GOMEMLIMIT overrides this.
	if limit, _ := memlimit.Set(memlimit.WithRatio(memoryShare)); limit < math.MaxInt64 {
		log.Infof("aiming to use at most %d MiB of memory", limit>>20)
	}
	if o.nodeName != "" || o.daemonSetName != "" {
		if err := a.connectToKubernetes(); err != nil {
			log.WithError(err).Warn("working without the Kubernetes API")
		}
	}

	// The loops go on while the API server is asked what the signal means.
	unsignalled := context.WithoutCancel(signalled)
	ctx, stop := context.WithCancelCause(unsignalled)
	loops := a.startLoops(ctx, stop)
	select {
	case <-ctx.Done():
	case <-signalled.Done():
	}
	failure := context.Cause(ctx)
	isDeleted := failure == nil && a.daemonSet.isDeleted(ctx) && isOnlyAgent(presence)
	stop(nil)
	stopping, stopped := context.WithTimeout(unsignalled, stopTimeout)
	go func() {
		loops.Wait()
		stopped()
	}()
	<-stopping.Done()

	if isDeleted {
		log.Info("the DaemonSet was deleted, so the stock plugins go back")
		// apply logs each failure. The usual one is that a running pod still needs the binaries.
		_, _ = (&installLoop{agent: a, purge: true}).apply(unsignalled)
		return nil
	}
	log.Info("stopped; the plugin and the rules stay")
	return failure
}

func (a *agent) startLoops(ctx context.Context, fail context.CancelCauseFunc) *sync.WaitGroup {
	a.repairs.fail, a.installs.fail = fail, fail
	a.repairs.setUnready("the first repair has not finished")
	a.installs.setUnready("the installation has not been checked yet")
	var loops sync.WaitGroup
	rules := newRulesLoop(a) // before the listener, so that no call after the first probe goes uncounted
	loops.Go(func() { rules.run(ctx) })
	loops.Go(func() { fail((&installLoop{agent: a}).run(ctx)) })
	loops.Go(func() { a.keepFindings(ctx) })
	if a.listen != "" {
		loops.Go(func() { a.serve(ctx) })
	}
	if a.daemonSet != nil {
		loops.Go(func() { a.daemonSet.find(ctx) })
	}
	return &loops
}

// progress is how a loop is getting on.
type progress struct {
	// fail ends the agent.
	fail    context.CancelCauseFunc
	isBusy  atomic.Bool
	unready atomic.Pointer[string]
}

// busy marks the loop as working until the function that it returns is called. Work that is stuck ends
// the agent. A liveness probe would do that too, but also whenever the listener is off or full.
func (p *progress) busy() (idle func()) {
	p.isBusy.Store(true)
	watchdog := time.AfterFunc(stuckTime, func() { p.fail(errStuck) })
	return func() {
		watchdog.Stop()
		p.isBusy.Store(false)
	}
}

func (p *progress) setUnready(reason string) { p.unready.Store(&reason) }

// logDeduper keeps what stays wrong from being logged in every round.
type logDeduper struct{ previous, current []string }

func (d *logDeduper) isNew(message string) bool {
	d.current = append(d.current, message)
	return !slices.Contains(d.previous, message)
}

func (d *logDeduper) nextRound() { d.previous, d.current = d.current, nil }

// sleep reports whether ctx is still live.
func sleep(ctx context.Context, duration time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(duration):
		return true
	}
}
