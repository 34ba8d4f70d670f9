package plugin

import (
	"fmt"
	"os"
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

// limits bound a call twice. The context of its work ends first. Then the timer ends
// the process, which may be stuck where no context reaches, as in a read of a dead disk.
func (p *Plugin) limits(settings config.Settings) (work, exit time.Duration) {
	if p.verb != Del {
		return settings.Timeout, max(settings.Timeout, settings.Timeout+rollbackTime) // the sum may overflow
	}
	// The end of a DEL's time is kept for killing a child, raising the fence and saying why, even on a busy node.
	limit := settings.TeardownTimeout
	return limit - min(limit/4, 1500*time.Millisecond), max(limit-min(limit/10, 250*time.Millisecond), shortestDel)
}

// defaultLog is for a failure outside the call's own log.
func defaultLog(verb Verb) *logrus.Entry {
	log := logging.New(os.Stderr).WithField("verb", string(verb)).WithField("container", os.Getenv("CNI_CONTAINERID"))
	logging.AddFile(log, mountns.Host(), config.Defaults().LogFile, logrus.ErrorLevel)
	return log
}

func (p *Plugin) expire() {
	took := time.Since(p.began)
	problem := fmt.Sprintf("%s was still stuck in a read or a write after %s", p.verb, took.Round(100*time.Millisecond))
	stuck := cause.New(cause.CommandTimeout, problem).
		WithRemedy("check that the runtime closes stdin, the node's load, other programs' nftables commits, " +
			"and the disks that hold hostRoot, dataDir and logFile")
	status, line := 0, "DEL ran out of time; it reports success"
	if p.verb != Del {
		status, line = 1, string(p.verb)+" failed"
		_ = toCNIError(p.verb, stuck).Print() // the exit status says it too
	}
	time.AfterFunc(logWait, func() {
		if isWorker() {
			fmt.Println() // tells the parent not to wait for this process, which may be unable to end
		}
		os.Exit(status)
	})
	logging.CountOperation(mountns.Host(), string(p.verb), took, stuck)
	log := p.log.Load()
	if log == nil {
		log = defaultLog(p.verb)
	}
	logging.Failure(log, stuck).Error(line)
}
