package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/repair"
	"github.com/portmap-shim/portmap-shim/plugins/internal/reconcile"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// openReadOnly opens the node anew, to see its binaries and conflists as they are now.
func (a *agent) openReadOnly() *inventory.Source {
	return inventory.Open(a.node, state.ReadOnly, logging.New(io.Discard))
}

// pass reads the node, restores what is missing, and schedules the rest.
func (l *rulesLoop) pass(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, workTimeout)
	defer cancel()
	defer l.passLog.nextRound()
	if l.change != netfilter.Unchanged && !l.nextPass.IsZero() {
		l.renewFindings() // another program's rule may drop the ports' traffic
	}
	l.change, l.nextPass, l.nextPoll = netfilter.Unchanged, time.Now().Add(l.every), time.Now().Add(pendingPollInterval)
	if time.Since(l.podsChanged) < podDelay {
		l.passWithin(podDelay) // the runtime may not have cached the new pod yet
	}
	l.watcher.RetryNftables()
	source := repair.Open(l.node, l.dryRun, io.Discard)
	defer source.Close()

	after, found := l.restore(ctx, source, source.Snapshot(ctx))
	if found.leftStale {
		l.cleanUps.schedule(l.nextCleanUp)
		l.passWithin(retryInterval) // a call that holds the pod's lock may get in its way
	}
	if slices.ContainsFunc(after.Attachments, isUnsettled) {
		l.passWithin(podDelay)
	}
	l.legacyDigest = legacyDigestOf(after)

	l.metrics.setInventory(after)
	l.metrics.repairBackingOff.Set(oneIf(l.backOff.active()))
	l.metrics.passes.Inc()
	l.repairs.setUnready("")
	if found != l.troubles {
		l.troubles = found
		l.renewFindings()
	}
}

// isUnsettled is true of an attachment that needs work, and that had to be left for now.
func isUnsettled(a *inventory.AttachmentState) bool {
	return a.Busy && (a.Fault != "" || a.Outranked || a.Fate == reconcile.Remove)
}

// awaitDels returns what selects the pods that stock portmap may just have deleted. One
// that was seen to lose its rules in any other way is not waited for.
func (l *rulesLoop) awaitDels(inv *inventory.Inventory) (spare func(*reconcile.Attachment) bool) {
	suspects, since, spared := inv.Plan.MayBeDeleted(), map[hostport.ID]time.Time{}, map[hostport.ID]bool{}
	for _, a := range inv.Attachments {
		switch earlier, wasDamaged := l.suspectSince[a.ID]; {
		case a.Fault == "":
		case !slices.Contains(suspects, a.ID):
			since[a.ID] = time.Time{}
		case wasDamaged:
			since[a.ID] = earlier
		default:
			since[a.ID] = time.Now()
		}
		// Stock's DEL takes a moment over a pod's rules, and the rest of the chain much longer over its interface.
		waited := time.Since(since[a.ID])
		spared[a.ID] = waited < podDelay || waited < delGrace && len(a.Installed) == 0
	}
	l.suspectSince = since
	return func(a *reconcile.Attachment) bool { return spared[a.ID] }
}

// restore only counts what is needed while the agent backs off.
func (l *rulesLoop) restore(ctx context.Context, source *inventory.Source, inv *inventory.Inventory) (_ *inventory.Inventory, found troubles) {
	wait := time.Until(l.backOff.until())
	t := tally{agent: l.agent, source: source, logged: &l.passLog}
	options := repair.Options{DryRun: l.dryRun || wait > 0, Spare: l.awaitDels(inv)}
	inv, leftStale, err := repair.RestoreRules(ctx, source, inv, options, func(action repair.Action) {
		if found.restores++; wait <= 0 {
			t.note(ctx, action)
		}
	})
	if err != nil {
		l.warn(ctx, &l.passLog, err)
	}
	found.leftStale, found.shadows = leftStale, len(inv.Shadows)
	l.backOff.observe(found.restores > 0, time.Now())
	switch {
	case t.changed:
		// A poll cannot tell these writes from another program's, nor see that they were undone.
		l.backOff.done(time.Now())
		l.passWithin(0)
	case found.restores > 0 && wait > 0:
		if l.passLog.isNew("backing off") {
			l.log.Warnf("another program keeps removing the host ports' rules, so the agent is backing off for %s; those ports are dead meanwhile", wait.Round(time.Second))
		}
		l.passWithin(wait)
	case t.failed || err != nil:
		l.passWithin(retryInterval)
	case l.backOff.active():
		l.passWithin(lastingWork) // to see that the fight is over
	}
	return inv, found
}

func (l *rulesLoop) passWithin(wait time.Duration) {
	if at := time.Now().Add(wait); at.Before(l.nextPass) {
		l.nextPass = at
	}
}

// troubles are what a pass found wrong.
type troubles struct {
	restores, shadows int
	leftStale         bool
}

// cleanUp finishes pending teardowns, and removes what dead pods have left.
func (l *rulesLoop) cleanUp(ctx context.Context) (again time.Duration) {
	source := repair.Open(l.node, l.dryRun, io.Discard)
	defer source.Close()
	t := tally{agent: l.agent, source: source, logged: &l.cleanUpLog}
	err := repair.CleanUp(ctx, source, repair.Options{DryRun: l.dryRun, Remove: l.remove}, func(action repair.Action) { t.note(ctx, action) })
	if errors.Is(ctx.Err(), context.Canceled) {
		return 0
	}
	if err != nil && l.remove != nil { // otherwise a pass has logged it
		l.warn(ctx, &l.cleanUpLog, err)
	}
	l.cleanUpLog.nextRound()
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
func (a *agent) warn(ctx context.Context, logged *logDeduper, err error) {
	if message := logging.Message(err); !errors.Is(ctx.Err(), context.Canceled) && logged.isNew(message) {
		a.log.Warn(message)
	}
}

// tally counts and logs the actions of one run of repair.
type tally struct {
	*agent
	source          *inventory.Source
	logged          *logDeduper
	changed, failed bool
}

func (t *tally) note(ctx context.Context, action repair.Action) {
	if errors.Is(ctx.Err(), context.Canceled) && (action.Failure != nil || action.Kind == repair.Finish) {
		return
	}
	tried := !t.dryRun && action.Kind != repair.Keep
	done := tried && action.Failure == nil
	if tried {
		t.metrics.repairs.WithLabelValues(string(action.Kind), outcome(done)).Inc()
		t.changed, t.failed = t.changed || done, t.failed || !done
	}
	if !done && !t.logged.isNew(fmt.Sprint(action.Kind, action.Owner, action.What)) {
		return
	}
	if done && action.RestoresPorts {
		t.events.rulesRestored(action)
	}
	action.Log(t.source.Node.Log)
	if action.Failure != nil {
		t.log.Warn(action.Sentence(t.dryRun))
	} else {
		t.log.Info(action.Sentence(t.dryRun))
	}
}
