package plugin

import (
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
)

const (
	// lastWords is the time that the watchdog's line gets. The log may be what hangs.
	lastWords = 20 * time.Millisecond
	// leastForDel is for marking the teardown as pending, however short the limit.
	leastForDel = 200 * time.Millisecond
	// overtime is for any other verb to take back its work and name the real cause.
	overtime = 3 * time.Second
)

// watchdog ends a call that is stuck where no deadline reaches, as in a read of a
// dead disk. A DEL's teardown is marked as pending by then, if anything can be.
type watchdog struct {
	began time.Time
	verb  Verb
	timer *time.Timer
	log   atomic.Pointer[logrus.Entry]
}

func newWatchdog(began time.Time, verb Verb) *watchdog {
	w := &watchdog{began: began, verb: verb}
	w.log.Store(logging.New(os.Stderr).WithField("container", os.Getenv("CNI_CONTAINERID")))
	w.timer = time.AfterFunc(w.left(config.Defaults()), w.bite)
	return w
}

func (w *watchdog) allow(settings config.Settings) { w.timer.Reset(w.left(settings)) }

func (w *watchdog) left(settings config.Settings) time.Duration {
	limit := w.verb.limit(settings)
	if w.verb == Del {
		return time.Until(w.began.Add(max(limit-margin(limit)/3, leastForDel)))
	}
	return time.Until(w.began.Add(limit).Add(overtime))
}

func (w *watchdog) bite() {
	stuck := cause.New(cause.CommandTimeout, fmt.Sprintf("%s was still stuck in a read or a write after %s", w.verb, time.Since(w.began).Round(100*time.Millisecond))).
		WithRemedy("check the node's load, and the disks that hold hostRoot, dataDir and logFile")
	status, line := 0, "DEL ran out of time; it reports success"
	if w.verb != Del {
		status, line = 1, string(w.verb)+" failed"
		_ = answer(w.verb, stuck).Print() // the exit status says it too
	}
	time.AfterFunc(lastWords, func() { os.Exit(status) })
	logging.Failure(w.log.Load(), stuck).Error(line)
}
