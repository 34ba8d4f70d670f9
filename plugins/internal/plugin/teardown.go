package plugin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
)

// tearDown is DEL. It refuses nothing, since that would keep a pod
// terminating, and it ends in time whatever the request or the node does.
func tearDown(began time.Time, handler func(context.Context, *Call) error) {
	dog := newWatchdog(began, Del)
	defer func() {
		if bug := recover(); bug != nil {
			logging.Failure(dog.log.Load(), fmt.Errorf("panic: %v", bug)).Error("DEL met a bug; it reports success")
		}
	}()

	request, unreadable := config.Read(&input{began: began, verb: Del})
	settings, refused := settingsOf(request, dog)
	call := open(began, Del, request, settings)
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
