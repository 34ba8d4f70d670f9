package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"github.com/sirupsen/logrus"
	"golang.org/x/time/rate"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/install"
)

const (
	// settleTime lets another installer finish a file that it writes in several steps.
	settleTime = 100 * time.Millisecond
	// checkInterval paces the checks of folders that change all the time, or cannot be watched.
	checkInterval = time.Second
	checkBurst    = 2 * freeRounds
)

// installLoop checks the installation whenever the runtime's folders change, and
// with --install or --uninstall puts it right.
type installLoop struct {
	*agent
	// folders are those that the last check found to matter.
	folders []string
	backOff backOff
	said    repeats
	// wasDone is true once the node has been as the flags want it.
	wasDone bool
}

func (l *installLoop) run(ctx context.Context) error {
	checks := rate.NewLimiter(rate.Every(checkInterval), checkBurst)
	for checks.Wait(ctx) == nil {
		// The watch comes first, so that no change falls between the check and the wait.
		watched := l.folders
		watch, unwatched := watchFolders(l.node.Files(), watched)
		wait, err := l.round(ctx)
		switch {
		case err != nil:
			watch.close()
			return err
		case !slices.Equal(watched, l.folders):
			wait = 0
		case unwatched != nil:
			if wait = checkInterval; l.said.isNew("unwatched") {
				l.log.WithError(unwatched).Warn("cannot watch the runtime's folders, so they are checked every second; raise the sysctls in fs.inotify")
			}
		}
		select {
		case <-ctx.Done():
		case <-time.After(wait):
		case <-watch.changed:
			sleep(ctx, settleTime)
			l.renewFindings()
		}
		watch.close()
		l.said.nextRound()
	}
	return nil
}

// round returns the time after which another is needed even if nothing changes.
func (l *installLoop) round(ctx context.Context) (time.Duration, error) {
	defer l.installs.busy()()
	ctx, cancel := context.WithTimeout(ctx, workTimeout)
	defer cancel()

	done := l.check()
	l.backOff.observe(!done, time.Now())
	defer func() { l.metrics.setBackingOff(installWork, l.backOff.active()) }()
	if done {
		if l.backOff.active() {
			return lastingWork, nil
		}
		return l.every, nil
	}
	if wait := time.Until(l.backOff.until()); wait > 0 {
		if l.said.isNew("backing off") {
			l.log.Warnf("another program keeps undoing the install, so the agent is backing off for %s; if it rewrites the conflist, use --as-portmap", wait.Round(time.Second))
		}
		return wait, nil
	}

	changed, err := l.apply(ctx)
	if changed {
		l.backOff.done(time.Now())
	}
	if errors.Is(err, syscall.EROFS) && l.wasDone {
		return 0, cause.New(cause.StaleState, "a folder that the agent could write is now read-only, as after its replacement on the host").
			WithRemedy("a restart mounts it anew")
	}
	l.wasDone = l.wasDone || l.uninstall && err == nil
	l.check()
	return retryInterval, nil
}

// check publishes the state of the installation, and reports whether there is nothing to do.
func (l *installLoop) check() (done bool) {
	source := l.openReadOnly()
	defer source.Close()
	l.folders = source.Layouts.WatchDirs
	status := install.Check(source, l.installing)
	l.metrics.setInstalled(status.NodeProtected)

	unready := ""
	switch {
	case l.uninstall: // once only, so that it never fights a later install
		if done = l.wasDone; !done {
			unready = "the uninstall has not finished; the log says why"
		}
	case l.install:
		done = status.UpToDate
		l.wasDone = l.wasDone || done
		if !done || !status.Protected && !l.installing.BinariesOnly {
			unready = "portmap-shim is not installed; the log says why"
			if done && l.said.isNew(status.Reason) {
				l.log.Warn("the node is not protected yet: " + status.Reason)
			}
		}
	default:
		done = true
	}
	l.installs.setUnready(unready)
	return done
}

// apply installs or uninstalls, and logs each action.
func (l *installLoop) apply(ctx context.Context) (changed bool, err error) {
	source := l.openReadOnly()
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
			if l.said.isNew(action.Failure.Error()) {
				log.Warn(action.Failure.Error())
			}
		case l.dryRun || slices.Contains([]install.Kind{install.Keep, install.Strand, install.Note}, action.Kind):
			if l.said.isNew(fmt.Sprint(log.Data, message)) {
				log.Info(message)
			}
		default:
			changed = changed || action.Kind == install.Copy || action.Kind == install.Edit
			log.Info(message)
		}
	}}
	if l.uninstall {
		err = install.Uninstall(ctx, target, install.Rollback{Force: l.installing.Force})
	} else {
		err = install.Install(ctx, target, l.installing)
	}
	if err != nil && !errors.Is(err, install.ErrIncomplete) {
		l.warn(ctx, &l.said, err)
	}
	return changed, errors.Join(append(failures, err)...)
}
