package agent

import (
	"context"
	"io"
	"sync"
	"time"

	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/repair"
)

// cleanUpGrace is how long a clean-up may keep a pass waiting. Most end within it.
const cleanUpGrace = 300 * time.Millisecond

// cleanUp finishes pending teardowns, and removes what dead pods have left. It gives way to a pass, and is
// then due again. The two cannot run side by side, because the locks of package state belong to the whole process.
func (l *rulesLoop) cleanUp(ctx context.Context) {
	ctx, stop := context.WithCancel(ctx)
	var polling sync.WaitGroup
	polling.Go(func() {
		for sleep(ctx, cleanUpGrace) {
			l.poll()
			// A lesser change than a reload stops only every second clean-up, so that they end.
			if l.sawReload() || !l.cleanUpGaveWay && l.admitsLesserChange() {
				l.passWithin(0)
				stop()
			}
		}
	})

	r := repair.Open(ctx, l.node, repair.Options{DryRun: l.dryRun, Remove: l.remove}, io.Discard)
	defer r.Close()
	r.Report = func(action repair.Action) { l.note(ctx, r, &l.cleanUpLog, action) }
	err := r.CleanUp(ctx)
	if l.remove != nil { // otherwise a pass has logged it
		l.warn(ctx, &l.cleanUpLog, err)
	}
	gaveWay := wasStopped(ctx)
	stop()
	polling.Wait()

	if l.cleanUpGaveWay = gaveWay; gaveWay {
		return
	}
	l.cleanUpLog.nextRound()
	l.remove, l.nextCleanUp = nil, time.Now().Add(tidyInterval)
	if r.Failed {
		l.earliestCleanUp = time.Now().Add(retryInterval)
	}
	if r.Changed || r.Failed {
		l.passWithin(0) // for the gauges, and to schedule the next try
	}
}
