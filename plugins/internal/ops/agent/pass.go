package agent

import (
	"context"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/x/netfilter"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/repair"
	"github.com/portmap-shim/portmap-shim/plugins/internal/reconcile"
)

// suspectGrace is how long a pod that stock portmap may have deleted is left without its rules.
const suspectGrace = 10 * time.Second

// troubles are what a pass found wrong.
type troubles struct {
	restores, shadows int
	hasStale          bool
}

// pass reads the node, restores what is missing, and schedules the rest.
func (l *rulesLoop) pass(ctx context.Context) {
	l.isBetweenPasses.Store(false)
	defer l.isBetweenPasses.Store(true)
	if l.change != netfilter.Unchanged {
		l.findingsStale.Store(true) // another program's rule may drop the ports' traffic
	}
	began := time.Now()
	l.change, l.nextPass, l.nextPendingPoll = netfilter.Unchanged, began.Add(l.every), began.Add(pendingPollInterval)
	l.watcher.RetryNftables()

	// Restore. While the agent backs off, a dry run shows what is needed.
	pause := time.Until(l.backOff.until())
	r := repair.Open(ctx, l.node, repair.Options{DryRun: l.dryRun || pause > 0}, io.Discard)
	defer r.Close()
	l.spareSuspects(r)
	r.Report = func(action repair.Action) {
		if pause <= 0 {
			l.note(ctx, r, &l.passLog, action)
		}
	}
	err := r.RestoreRules(ctx)
	l.warn(ctx, &l.passLog, err)
	found := troubles{restores: len(r.Actions), shadows: len(r.Shadows), hasStale: r.HasStale()}

	// Schedule what follows from the restores.
	l.backOff.observe(found.restores > 0, time.Now())
	switch {
	case r.Changed:
		l.backOff.done(time.Now())
		l.passWithin(0) // a poll cannot tell these writes from another program's, nor see that they were undone
	case found.restores > 0 && pause > 0:
		if l.passLog.isNew("backing off") {
			l.log.Warnf("another program keeps removing the host ports' rules, so the agent is backing off for %s; "+
				"those ports are dead meanwhile", pause.Round(time.Second))
		}
		l.passWithin(pause)
	case r.Failed || err != nil:
		l.passWithin(retryInterval)
	case l.backOff.active():
		l.passWithin(stableAfter) // to see that the fight is over
	}

	// Schedule what was left.
	if found.hasStale {
		l.nextCleanUp = l.earliestCleanUp
		l.passWithin(retryInterval) // a call that holds the pod's lock may get in the clean-up's way
	}
	mayLackNewPod := began.Sub(l.podsChanged) < podDelay // the runtime may not have cached it yet
	leftWork := slices.ContainsFunc(r.Attachments, isBusyAndFaulty) || slices.ContainsFunc(r.Shadows, reconcile.Shadow.AwaitsCall)
	if mayLackNewPod || leftWork {
		l.passWithin(podDelay)
	}

	// Publish.
	if found != l.troubles {
		l.findingsStale.Store(true)
	}
	l.troubles, l.legacyDigest = found, legacyDigestOf(r.Inventory)
	l.metrics.setInventory(r.Inventory)
	l.metrics.repairBackingOff.Set(oneIf(l.backOff.active()))
	l.metrics.passes.Inc()
	l.rulesUnready.Store(new(""))
	l.passLog.nextRound()
}

func isBusyAndFaulty(a *inventory.AttachmentState) bool {
	return a.Busy && (a.Fault != "" || a.Fate == reconcile.Remove)
}

// spareSuspects leaves alone, for a while, the pods that stock portmap may just have deleted.
// One that was seen to lose its rules in any other way gets the zero time, so its wait is long over.
func (l *rulesLoop) spareSuspects(r *repair.Repair) {
	suspects, since := r.Plan.MayBeDeleted(), map[hostport.ID]time.Time{}
	for _, a := range r.Attachments {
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
		r.Spare[a.ID] = waited < podDelay || waited < suspectGrace && len(a.Installed) == 0
	}
	l.suspectSince = since
}

// note counts and logs an action of a pass or a clean-up.
func (a *agent) note(ctx context.Context, r *repair.Repair, logged *logDeduper, action repair.Action) {
	failed := action.Failure != nil
	if wasStopped(ctx) && (failed || action.Kind == repair.Finish) {
		return
	}
	if action.Done || failed {
		a.metrics.repairs.WithLabelValues(string(action.Kind), outcome(action.Done)).Inc()
	}
	if !action.Done && !logged.isNew(fmt.Sprint(action.Kind, action.Owner, action.What)) {
		return
	}
	if action.Done && action.RestoresPorts {
		a.events.rulesRestored(action)
	}
	r.Log(action)
	a.log.Log(levelOf(failed), action.Sentence(r.DryRun))
}
