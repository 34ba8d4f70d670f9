// Package plugin is what both binaries do around a CNI verb: read the request,
// open the node and the log, bound the time, and answer the runtime.
package plugin

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/containernetworking/cni/pkg/skel"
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

// Handlers are a plugin's five verbs. An error from Del is logged, and goes no further.
type Handlers map[Verb]func(context.Context, *Call) error

// Requested reports whether this process was started as a CNI plugin.
func Requested() bool { return os.Getenv("CNI_COMMAND") != "" }

// Main answers the runtime, and returns the exit status.
func Main(handlers Handlers) int {
	began, verb := time.Now(), Verb(os.Getenv("CNI_COMMAND"))
	var failure *types.Error
	switch handler := handlers[verb]; {
	case verb == Del:
		tearDown(began, handler)
	case handler != nil:
		failure = serve(began, verb, handler)
	default:
		failure = consult(nil) // VERSION, or no verb at all
	}
	if failure == nil {
		return 0
	}
	_ = failure.Print() // the exit status says it too
	return 1
}

func serve(began time.Time, verb Verb, handler func(context.Context, *Call) error) *types.Error {
	request, unreadable := config.Read(os.Stdin)
	call, refused := open(began, verb, request)
	defer call.Node.Close()
	ctx, cancel := context.WithDeadline(context.Background(), began.Add(call.Node.Settings.Timeout))
	defer cancel()

	err := unreadable
	if err == nil {
		err = admit(call)
	}
	if err == nil {
		err = refused
	}
	if err == nil {
		err = handler(ctx, call)
	}
	call.conclude(err)
	return answer(verb, err)
}

// admit has skel check the variables, the name and the version. It is given only
// those two keys, since it would read the whole request twice more.
func admit(call *Call) error {
	network, err := call.Request.Network()
	cniVersion, versionErr := call.Request.Version()
	if err := errors.Join(err, versionErr); err != nil {
		return err
	}
	header, _ := json.Marshal(map[string]string{"name": network, "cniVersion": cniVersion})
	// skel makes its last check, of the pod's namespace, after the handler. It is
	// given none, so that a refusal comes before anything is written.
	if failure := consult(header); failure != nil {
		return refusal{failure}
	}
	return nil
}

func consult(stdin []byte) *types.Error {
	reader, writer, err := os.Pipe()
	if err != nil {
		return types.NewError(types.ErrIOFailure, err.Error(), "")
	}
	defer reader.Close()
	go func() {
		_, _ = writer.Write(stdin) // skel reports a short read
		writer.Close()
	}()
	os.Stdin = reader
	return skel.PluginMainFuncsWithError(skel.CNIFuncs{}, version.All, "")
}

// refusal is skel's, with its code.
type refusal struct{ reply *types.Error }

func (r refusal) Error() string { return r.reply.Error() }

func (r refusal) Unwrap() error {
	return cause.New(cause.InvalidConfig, strings.TrimSuffix(fmt.Sprintf("%s: %.200q", r.reply.Msg, r.reply.Details), `: ""`)).
		WithRemedy("correct the network's configuration, or the runtime's call")
}

// answer gives a failure its CNI code. Runtimes show only the message.
func answer(verb Verb, err error) *types.Error {
	if err == nil {
		return nil
	}
	if passed, ok := errors.AsType[*types.Error](err); ok {
		return passed
	}
	var code uint = types.ErrInternal
	switch refused, bySkel := errors.AsType[refusal](err); {
	case bySkel:
		code = refused.reply.Code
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
