// Package plugin is what both binaries do around a CNI verb: read the request,
// open the node and the log, bound the time, and answer the runtime.
package plugin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/containernetworking/cni/pkg/types"
	"github.com/containernetworking/cni/pkg/version"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
)

// Verb is a value of CNI_COMMAND.
type Verb string

// The verbs that have a request.
const (
	Add    Verb = "ADD"
	Del    Verb = "DEL"
	Check  Verb = "CHECK"
	GC     Verb = "GC"
	Status Verb = "STATUS"
)

func (v Verb) isForPod() bool { return v != GC && v != Status }

// limit is the time that the whole of a call may take.
func (v Verb) limit(settings config.Settings) time.Duration {
	if v == Del {
		return settings.TeardownTimeout
	}
	return settings.Timeout
}

// Handlers are a plugin's five verbs. An error from Del is logged, and goes no further.
type Handlers map[Verb]func(context.Context, *Call) error

// Requested reports whether this process was started as a CNI plugin.
func Requested() bool { return os.Getenv("CNI_COMMAND") != "" }

// Main answers the runtime, and returns the exit status.
func Main(handlers Handlers) int {
	began, verb := time.Now(), Verb(os.Getenv("CNI_COMMAND"))
	signal.Ignore(syscall.SIGPIPE) // a warning to a closed stderr must not end the call
	var failure *types.Error
	switch handler := handlers[verb]; {
	case verb == Del:
		tearDown(began, handler)
	case handler != nil:
		failure = serve(began, verb, handler)
	case verb == "VERSION":
		failure = answer(verb, version.All.Encode(os.Stdout))
	default:
		failure = answer(verb, refuse(types.ErrInvalidEnvironmentVariables, fmt.Sprintf("CNI_COMMAND %.40q is no CNI verb", verb)))
	}
	if failure == nil {
		return 0
	}
	_ = failure.Print() // the exit status says it too
	return 1
}

func serve(began time.Time, verb Verb, handler func(context.Context, *Call) error) *types.Error {
	dog := newWatchdog(began, verb)
	request, unreadable := config.Read(&input{began: began, verb: verb})
	settings, refused := settingsOf(request, dog)
	call := open(began, verb, request, settings)
	defer call.Node.Close()
	dog.log.Store(call.Log)
	ctx, cancel := context.WithDeadline(context.Background(), began.Add(settings.Timeout))
	defer cancel()

	err := cmp.Or(unreadable, admit(call), refused)
	if err == nil {
		err = handler(ctx, call)
	}
	call.conclude(err)
	return answer(verb, err)
}

// answer gives a failure its CNI code. Runtimes show only the message.
func answer(verb Verb, err error) *types.Error {
	if err == nil {
		return nil
	}
	if passed, ok := errors.AsType[*types.Error](err); ok {
		return passed
	}
	code := types.ErrInternal
	switch refused, isRefusal := errors.AsType[refusal](err); {
	case isRefusal:
		code = refused.code
	case errors.Is(err, config.ErrMalformed):
		code = types.ErrDecodingFailure
	case verb == Status:
		code = types.ErrPluginNotAvailable
	case cause.Is(err, cause.InvalidConfig):
		code = types.ErrInvalidNetworkConfig
	case cause.Is(err, cause.LockTimeout):
		code = types.ErrTryAgainLater
	}
	return types.NewError(code, logging.Message(err), "")
}
