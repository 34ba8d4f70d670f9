// Package agent is the optional daemon. Three loops run side by side: one keeps the kernel's rules
// in repair (rules.go, which calls pass.go and cleanup.go), one keeps the plugin installed (install.go),
// and one runs doctor (findings.go). They work through the same packages as the commands.
// In Kubernetes it also records events (events.go), and leaves with its DaemonSet (kubernetes.go).
package agent

import (
	"context"
	"errors"
	"math"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"github.com/sirupsen/logrus"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/plugin"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
)

const (
	// retryInterval is the time between tries of work that failed, or of a pending teardown.
	retryInterval = 5 * time.Second
	// lookInterval is the time between looks at what a loop waits for.
	lookInterval = 400 * time.Millisecond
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
	// fail ends the agent.
	fail context.CancelCauseFunc

	// These say why the agent is not ready. They are empty once it is.
	rulesUnready, installUnready atomic.Pointer[string]
	isBetweenPasses              atomic.Bool
	// findingsStale asks for a run of doctor.
	findingsStale atomic.Bool
}

// run returns once it is signalled to stop, or with the error that a restart would cure.
func (a *agent) run() error {
	signalled, release := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer release()
	signal.Ignore(syscall.SIGPIPE)                    // a log that nobody reads must not end the agent
	runtime.GOMAXPROCS(min(runtime.GOMAXPROCS(0), 2)) // each further core would only cost memory
	log := logrus.New()
	log.Formatter = &logrus.TextFormatter{DisableColors: true}
	if a.json {
		log.Formatter = &logrus.JSONFormatter{DisableHTMLEscape: true}
	}
	a.log, a.metrics = log, newMetrics()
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
	if a.nodeName != "" || a.daemonSetName != "" {
		if err := a.connectToKubernetes(); err != nil {
			log.WithError(err).Warn("working without the Kubernetes API")
		}
	}

	// The loops go on while the API server is asked what the signal means.
	unsignalled := context.WithoutCancel(signalled)
	ctx, stop := context.WithCancelCause(unsignalled)
	a.fail = stop
	loops := a.startLoops(ctx)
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

func (a *agent) startLoops(ctx context.Context) *sync.WaitGroup {
	a.rulesUnready.Store(new("the first repair has not finished"))
	a.installUnready.Store(new("the installation has not been checked yet"))
	rules := newRulesLoop(a) // before the listener, so that no call after the first probe goes uncounted
	installs := installLoop{agent: a}
	loops := []func(context.Context){rules.run, installs.run, a.keepFindings, rules.watchNetwork, a.pollLegacyPolicies}
	if a.listen != "" {
		loops = append(loops, a.serve)
	}
	if a.daemonSet != nil {
		loops = append(loops, a.daemonSet.find)
	}
	var running sync.WaitGroup
	for _, loop := range loops {
		running.Go(func() { loop(ctx) })
	}
	return &running
}

// limitWork gives a piece of work its timeout. Work that is stuck in spite of that ends the agent.
// A liveness probe would do that too, but also whenever the listener is off or full.
func (a *agent) limitWork(ctx context.Context) (_ context.Context, done func()) {
	watchdog := time.AfterFunc(stuckTime, func() { a.fail(errStuck) })
	ctx, cancel := context.WithTimeout(ctx, workTimeout)
	return ctx, func() {
		watchdog.Stop()
		cancel()
	}
}

// warn says nothing of work that the agent itself has stopped.
func (a *agent) warn(ctx context.Context, logged *logDeduper, err error) {
	if message := logging.Message(err); err != nil && !wasStopped(ctx) && logged.isNew(message) {
		a.log.Warn(message)
	}
}

func levelOf(isFailure bool) logrus.Level {
	if isFailure {
		return logrus.WarnLevel
	}
	return logrus.InfoLevel
}

func wasStopped(ctx context.Context) bool { return errors.Is(ctx.Err(), context.Canceled) }

// logDeduper keeps what stays wrong from being logged in every round.
type logDeduper struct{ previous, current []string }

func (d *logDeduper) isNew(message string) bool {
	d.current = append(d.current, message)
	return !slices.Contains(d.previous, message)
}

func (d *logDeduper) nextRound() { d.previous, d.current = d.current, nil }

// await sleeps until the condition holds, and for no longer than the limit.
func await(ctx context.Context, limit time.Duration, condition func() bool) {
	for began := time.Now(); time.Since(began) < limit; {
		if !sleep(ctx, lookInterval) || condition() {
			return
		}
	}
}

// sleep reports whether ctx is still live.
func sleep(ctx context.Context, duration time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(duration):
		return true
	}
}
