package plugin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
)

// tearDown is DEL. It refuses nothing, since that would keep a pod
// terminating, and it ends in time whatever the request or the node does.
func tearDown(began time.Time, handler func(context.Context, *Call) error) {
	signal.Ignore(syscall.SIGPIPE) // a closed stderr must not end it
	dog := newWatchdog(began, config.Defaults().TeardownTimeout)
	defer func() {
		if bug := recover(); bug != nil {
			logging.Failure(dog.log.Load(), fmt.Errorf("panic: %v", bug)).Error("DEL met a bug; it reports success")
		}
	}()

	request, unreadable := config.Read(os.Stdin)
	settings, _ := request.Settings()
	dog.allow(settings.TeardownTimeout)
	call, refused := open(began, Del, request)
	defer call.Node.Close()
	dog.log.Store(call.Log)

	if call.ID.Network == "" || call.ID.Container == "" {
		nameless := cause.New(cause.InvalidConfig, "a DEL needs the network's name and CNI_CONTAINERID").WithRemedy("run `portmap-shim repair`")
		call.conclude(NothingPending(cmp.Or(unreadable, error(nameless))))
		return
	}
	if err := errors.Join(unreadable, refused); err != nil {
		logging.Failure(call.Log, err).Warn("DEL goes on without the bad parts of its request")
	}
	ctx, cancel := context.WithDeadline(context.Background(), began.Add(settings.TeardownTimeout-margin(settings.TeardownTimeout)))
	defer cancel()
	call.conclude(handler(ctx, call))
}

// margin is the end of a DEL's time, kept for killing a child and saying why.
func margin(limit time.Duration) time.Duration { return min(limit/5, 500*time.Millisecond) }

// watchdog ends a DEL that is stuck where no deadline reaches: in a read of stdin
// or of a dead disk. Its teardown is marked as pending by then, if anything can be.
type watchdog struct {
	began time.Time
	timer *time.Timer
	log   atomic.Pointer[logrus.Entry]
}

// lastWords is the time that the watchdog's line gets. The log may be what hangs.
const lastWords = 20 * time.Millisecond

func newWatchdog(began time.Time, limit time.Duration) *watchdog {
	w := &watchdog{began: began}
	w.log.Store(logging.New(os.Stderr).WithField("container", os.Getenv("CNI_CONTAINERID")))
	w.timer = time.AfterFunc(limit, func() {
		time.AfterFunc(lastWords, func() { os.Exit(0) })
		stuck := cause.New(cause.CommandTimeout, "DEL is stuck in a read or a write").WithRemedy("check the disks that hold dataDir and logFile")
		logging.Failure(w.log.Load(), stuck).Error("DEL ran out of time; it reports success")
	})
	w.allow(limit)
	return w
}

func (w *watchdog) allow(limit time.Duration) {
	// However short the limit, there must be time to mark the teardown as pending.
	const least = 200 * time.Millisecond
	w.timer.Reset(time.Until(w.began.Add(max(limit-margin(limit)/3, least))))
}
