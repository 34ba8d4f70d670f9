package plugin

import (
	"context"
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/mountns"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
)

const (
	// logWait is the time that the last log line gets. The log may be what hangs.
	logWait = 20 * time.Millisecond
	// shortestDel lets DEL record its teardown as pending, however short the limit.
	shortestDel = 200 * time.Millisecond
	// rollbackTime lets any other verb undo its work and name the real cause.
	rollbackTime = 3 * time.Second
)

// deadline bounds a call twice. Its context ends first. Then its timer ends the
// process, which may be stuck where no context reaches, as in a read of a dead disk.
type deadline struct {
	began time.Time
	verb  Verb
	timer *time.Timer
	log   atomic.Pointer[logrus.Entry]
}

// startDeadline uses the default limits, since the request has not been read.
func startDeadline(verb Verb) *deadline {
	d := &deadline{began: time.Now(), verb: verb}
	_, exit := d.limits(config.Defaults())
	d.timer = time.AfterFunc(exit, d.expire)
	return d
}

// set applies the request's limits, and returns the context for the work.
func (d *deadline) set(settings config.Settings) (context.Context, context.CancelFunc) {
	work, exit := d.limits(settings)
	d.timer.Reset(time.Until(d.began.Add(exit)))
	return context.WithDeadline(context.Background(), d.began.Add(work))
}

func (d *deadline) limits(settings config.Settings) (work, exit time.Duration) {
	if d.verb != Del {
		return settings.Timeout, max(settings.Timeout, settings.Timeout+rollbackTime) // the sum may overflow
	}
	// The end of a DEL's time is kept for killing a child, raising the fence and saying why, even on a busy node.
	limit := settings.TeardownTimeout
	return limit - min(limit/4, 1500*time.Millisecond), max(limit-min(limit/10, 250*time.Millisecond), shortestDel)
}

// defaultLog is for a failure outside the call's own log.
func defaultLog(verb Verb) *logrus.Entry {
	log := logging.New(os.Stderr).WithFields(logrus.Fields{"verb": string(verb), "container": os.Getenv("CNI_CONTAINERID")})
	logging.AddFile(log, mountns.Host(), config.Defaults().LogFile, logrus.ErrorLevel)
	return log
}

func (d *deadline) expire() {
	stuck := cause.New(cause.CommandTimeout, fmt.Sprintf("%s was still stuck in a read or a write after %s", d.verb, time.Since(d.began).Round(100*time.Millisecond))).
		WithRemedy("check that the runtime closes stdin, the node's load, other programs' nftables commits, and the disks that hold hostRoot, dataDir and logFile")
	status, line := 0, "DEL ran out of time; it reports success"
	if d.verb != Del {
		status, line = 1, string(d.verb)+" failed"
		_ = toCNIError(d.verb, stuck).Print() // the exit status says it too
	}
	time.AfterFunc(logWait, func() {
		releaseParent()
		os.Exit(status)
	})
	logging.CountOperation(mountns.Host(), string(d.verb), time.Since(d.began), stuck)
	log := d.log.Load()
	if log == nil {
		log = defaultLog(d.verb)
	}
	logging.Failure(log, stuck).Error(line)
}
