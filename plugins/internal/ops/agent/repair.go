package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/repair"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// openReadOnly opens the node anew, to see its binaries and conflists as they are now.
func (a *agent) openReadOnly() *inventory.Source {
	return inventory.Open(a.node, state.ReadOnly, logging.New(io.Discard))
}

// closeAfterRepair closes a source once that can release no lock of a running repair. It does not wait.
func (a *agent) closeAfterRepair(source *inventory.Source) {
	go func() {
		a.stateLocks.Lock()
		defer a.stateLocks.Unlock()
		source.Close()
	}()
}

// openForRepair also opens the plugin's log.
func (a *agent) openForRepair() *inventory.Source {
	if a.dryRun {
		return a.openReadOnly()
	}
	log := logging.New(io.Discard).WithField("verb", "repair")
	source := inventory.Open(a.node, state.ReadWrite, log)
	logging.AddFile(log, source.Node.Host, source.Node.Settings.LogFile, source.Node.Settings.LogLevel)
	return source
}

// pass reads the node once, restores what is missing, and schedules the rest.
func (l *rulesLoop) pass(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, workTimeout)
	defer cancel()
	defer l.saidOfPasses.nextRound()
	if l.change != netfilter.Unchanged && !l.nextPass.IsZero() {
		l.renewFindings() // another program's rule may drop the ports' traffic
	}
	l.change, l.nextPass = netfilter.Unchanged, time.Now().Add(l.every)
	l.nextGlance = time.Now().Add(glanceInterval)
	l.watcher.RetryNftables()
	l.stateLocks.Lock()
	defer l.stateLocks.Unlock()
	source := l.openForRepair()
	defer source.Close()

	inv := source.Snapshot(ctx)
	restores, removals := l.restore(ctx, source, inv), 0
	_ = repair.RunOn(ctx, source, inv, repair.Options{DryRun: true, RemoveOnly: true}, func(action repair.Action) { // restore has had the error
		if action.Kind != repair.Keep {
			removals++
		}
	})
	if removals > 0 {
		l.cleanUps.schedule(l.nextCleanUp)
		l.passWithin(retryInterval) // a call that holds the pod's lock may get in its way
	}
	l.publish(inv, troubles{restores, removals, len(inv.Shadows)})
}

// restore returns the number of actions that were needed. While the agent backs off, it only counts them.
func (l *rulesLoop) restore(ctx context.Context, source *inventory.Source, inv *inventory.Inventory) (needed int) {
	wait := time.Until(l.backOff.until())
	t := tally{agent: l.agent, source: source, said: &l.saidOfPasses}
	err := repair.RunOn(ctx, source, inv, repair.Options{DryRun: l.dryRun || wait > 0, RestoreOnly: true}, func(action repair.Action) {
		if needed++; wait <= 0 {
			t.note(ctx, action)
		}
	})
	if err != nil {
		l.warn(ctx, &l.saidOfPasses, err)
	}
	l.backOff.observe(needed > 0, time.Now())
	switch {
	case t.changed:
		// A poll cannot tell these writes from another program's, nor see that they were undone.
		l.backOff.done(time.Now())
		l.passWithin(0)
	case needed > 0 && wait > 0:
		if l.saidOfPasses.isNew("backing off") {
			l.log.Warnf("another program keeps removing the host ports' rules, so the agent is backing off for %s; those ports are dead meanwhile", wait.Round(time.Second))
		}
		l.passWithin(wait)
	case t.failed || err != nil:
		l.passWithin(retryInterval)
	case l.backOff.active():
		l.passWithin(lastingWork) // to see that the fight is over
	}
	return needed
}

func (l *rulesLoop) passWithin(wait time.Duration) {
	if at := time.Now().Add(wait); at.Before(l.nextPass) {
		l.nextPass = at
	}
}

// troubles counts what a pass found wrong.
type troubles struct{ restores, removals, shadows int }

func (l *rulesLoop) publish(inv *inventory.Inventory, found troubles) {
	var pending []time.Time
	for _, a := range inv.Attachments {
		if a.Pending != nil {
			pending = append(pending, a.Pending.Value.Since)
		}
	}
	for _, teardown := range inv.Wrapped {
		pending = append(pending, teardown.Value.Since)
	}
	l.metrics.setPending(pending)
	l.metrics.setMappings(inv.Rows())
	l.metrics.setBackingOff(repairWork, l.backOff.active())
	l.metrics.passes.Inc()
	l.repairs.setUnready("")

	if found != l.troubles {
		l.troubles = found
		l.renewFindings()
	}
}

// cleanUp finishes pending teardowns, and removes what dead pods have left.
func (l *rulesLoop) cleanUp(ctx context.Context) (again time.Duration) {
	l.stateLocks.Lock()
	defer l.stateLocks.Unlock()
	source := l.openForRepair()
	defer source.Close()
	t := tally{agent: l.agent, source: source, said: &l.saidOfCleanUps}
	_, err := repair.Run(ctx, source, repair.Options{DryRun: l.dryRun, RemoveOnly: true, Remove: l.remove}, func(action repair.Action) { t.note(ctx, action) })
	if errors.Is(ctx.Err(), context.Canceled) {
		return 0
	}
	if err != nil && l.remove != nil { // otherwise a pass has said it
		l.warn(ctx, &l.saidOfCleanUps, err)
	}
	l.saidOfCleanUps.nextRound()
	l.remove = nil
	if t.failed {
		l.nextCleanUp = time.Now().Add(retryInterval)
	}
	if t.changed || t.failed {
		l.passWithin(0) // for the gauges, and to schedule the next try
	}
	return tidyInterval
}

// warn says nothing of work that the agent itself has stopped.
func (a *agent) warn(ctx context.Context, said *repeats, err error) {
	if message := logging.Message(err); !errors.Is(ctx.Err(), context.Canceled) && said.isNew(message) {
		a.log.Warn(message)
	}
}

// tally counts and logs the actions of one run of repair.
type tally struct {
	*agent
	source          *inventory.Source
	said            *repeats
	changed, failed bool
}

func (t *tally) note(ctx context.Context, action repair.Action) {
	if action.Failure != nil && errors.Is(ctx.Err(), context.Canceled) {
		return
	}
	tried := !t.dryRun && action.Kind != repair.Keep
	done := tried && action.Failure == nil
	if tried {
		t.metrics.countRepair(action)
		t.changed, t.failed = t.changed || done, t.failed || !done
	}
	if !done && !t.said.isNew(fmt.Sprint(action.Kind, action.Owner, action.What)) {
		return
	}
	action.Log(t.source.Node.Log)
	if action.Failure != nil {
		t.log.Warn(action.Sentence(t.dryRun))
	} else {
		t.log.Info(action.Sentence(t.dryRun))
	}
}
