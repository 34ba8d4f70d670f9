package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"syscall"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/install"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/layout"
)

const (
	// settleTime lets another installer finish a file that it writes in several steps.
	settleTime = 100 * time.Millisecond
	// evidenceDelay is the longest that a new pod waits to be counted as evidence. Many share one check.
	evidenceDelay = 2 * time.Second
)

var errMountLost = cause.New(cause.StaleState,
	"a folder that the agent could write is now read-only, as after its replacement on the host").
	WithRemedy("a restart mounts it anew")

// installLoop checks the installation whenever the runtime's folders change, and
// with --install or --uninstall puts it right.
type installLoop struct {
	*agent
	// purge overrides the flags, once the DaemonSet is deleted.
	purge   bool
	backOff backOff
	logged  logDeduper
	// wasDone is true once the node has been as the flags want it.
	wasDone bool
	// settled is true if the last install found nothing more that it could do.
	settled bool
}

func (l *installLoop) run(ctx context.Context) {
	files := l.node.Files()
	for ctx.Err() == nil {
		// The stamps come first, so that no change falls between the check and the wait.
		folders := layout.Find(files, l.node.ConfDir, l.node.BinDirs).WatchDirs
		stamp, pods := stampOf(files, folders), lastPodChange(files)
		wait := l.round(ctx)
		l.metrics.installBackingOff.Set(oneIf(l.backOff.active()))
		for began := time.Now(); time.Since(began) < wait && sleep(ctx, lookInterval); {
			if stampOf(files, folders) != stamp {
				sleep(ctx, settleTime)
				l.findingsStale.Store(true)
				break
			}
			if lastPodChange(files) != pods {
				wait = min(wait, evidenceDelay)
			}
		}
		l.logged.nextRound()
	}
}

// round returns the time after which another is needed even if nothing changes.
func (l *installLoop) round(ctx context.Context) time.Duration {
	ctx, end := l.limitWork(ctx)
	defer end()

	done := l.check(ctx)
	l.backOff.observe(!done, time.Now())
	if done {
		if l.backOff.active() {
			return stableAfter
		}
		return l.every
	}
	if wait := time.Until(l.backOff.until()); wait > 0 {
		if l.logged.isNew("backing off") {
			l.log.Warnf("another program keeps undoing the install, so the agent is backing off for %s",
				wait.Round(time.Second))
		}
		return wait
	}

	changed, err := l.apply(ctx)
	if changed {
		l.backOff.done(time.Now())
	}
	if errors.Is(err, syscall.EROFS) && l.wasDone {
		l.fail(errMountLost)
	}
	l.wasDone = l.wasDone || l.uninstall && err == nil
	l.settled = err == nil && !changed && !l.dryRun
	l.check(ctx)
	switch {
	case l.settled:
		return l.every
	case changed:
		return lookInterval // the stamp is from before this change, so it cannot show that it was undone
	}
	return retryInterval
}

// check publishes the state of the installation, and reports whether there is nothing to do.
func (l *installLoop) check(ctx context.Context) (done bool) {
	source := l.node.OpenReadOnly(io.Discard)
	defer source.Close()
	unprotected := install.CheckProtected(source, source.Snapshot(ctx))
	l.metrics.installed.Set(oneIf(unprotected == nil))

	unready := ""
	switch {
	case l.uninstall: // once only, so that it never fights a later install
		if done = l.wasDone; !done {
			unready = "the uninstall has not finished; the log says why"
		}
	case l.install:
		done = install.IsUpToDate(ctx, source, l.installing)
		l.wasDone = l.wasDone || done
		if !done && !l.settled {
			unready = "portmap-shim is not installed; the log says why"
		} else if unprotected != nil && !l.installing.BinariesOnly {
			unready = "portmap-shim is not installed: " + unprotected.Error()
			if l.logged.isNew(unready) {
				l.log.Warn("the node is not protected yet: " + unprotected.Error())
			}
		}
	default:
		done = true
	}
	l.installUnready.Store(&unready)
	return done
}

// apply runs an install or an uninstall, and logs each action.
func (l *installLoop) apply(ctx context.Context) (changed bool, err error) {
	source := l.node.OpenReadOnly(io.Discard)
	defer source.Close()
	var failures []error
	target := install.Target{Source: source, DryRun: l.dryRun, Report: func(action install.Action) {
		log := l.log.WithFields(logrus.Fields{"action": action.Kind, "path": action.Path})
		message := cmp.Or(action.Detail, string(action.Kind)+" "+action.Path)
		if l.dryRun {
			log = log.WithField("dryRun", true)
		}
		if action.Owner != nil {
			log = log.WithField("container", action.Container)
		}
		switch {
		case action.Failure != nil:
			failures = append(failures, action.Failure)
			if l.logged.isNew(action.Failure.Error()) {
				log.Warn(action.Failure.Error())
			}
		case l.dryRun || slices.Contains([]install.Kind{install.Keep, install.Strand, install.Note}, action.Kind):
			if l.logged.isNew(fmt.Sprint(log.Data, message)) {
				log.Info(message)
			}
		default:
			changed = true
			log.Info(message)
		}
	}}
	switch {
	case l.purge:
		err = install.Uninstall(ctx, target, install.Rollback{Purge: true})
	case l.uninstall:
		err = install.Uninstall(ctx, target, install.Rollback{Force: l.installing.Force})
	default:
		err = install.Install(ctx, target, l.installing)
	}
	if !errors.Is(err, install.ErrIncomplete) {
		l.warn(ctx, &l.logged, err)
	}
	return changed, errors.Join(append(failures, err)...)
}
