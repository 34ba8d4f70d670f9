// Package plugin is what both plugins add to the CNI library's skel: a limit on
// the request's size, a deadline, the log, and a DEL that cannot fail.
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

	"github.com/containernetworking/cni/pkg/skel"
	"github.com/containernetworking/cni/pkg/types"
	"github.com/sirupsen/logrus"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/x/retry"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/config"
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

// Handler does the work of one verb.
type Handler func(context.Context, *Call) error

// Requested reports whether this process was started as a CNI plugin.
func Requested() bool { return os.Getenv("CNI_COMMAND") != "" }

// Plugin is this process's one run as a CNI plugin.
type Plugin struct {
	verb  Verb
	began time.Time
	// timer ends the process, and says why in log if the call has one by then.
	timer *time.Timer
	log   atomic.Pointer[logrus.Entry]

	request *config.Request
	// unreadable is why the request could not be read whole.
	unreadable error
	del        Handler
}

// Start begins the deadline, and reads the request ahead of skel, which would
// read one of any size. A DEL may go on from here in a child process.
func Start() *Plugin {
	signal.Ignore(syscall.SIGPIPE) // a warning to a closed stderr must not end the call
	verb := Verb(os.Getenv("CNI_COMMAND"))
	if verb == Del {
		moveToWorker()
	}
	p := &Plugin{verb: verb, began: time.Now(), request: &config.Request{}}
	_, exit := p.limits(config.Defaults()) // the request has not been read
	p.timer = time.AfterFunc(exit, p.expire)
	if verb != "VERSION" && verb != "" {
		p.request, p.unreadable = config.Read(os.Stdin)
		p.unreadable = cmp.Or(p.unreadable, replaceStdin(p.request.Text))
	}
	if verb == Add {
		go p.request.DecodeMappings() // while skel parses the request twice more
	}
	return p
}

// replaceStdin gives skel the request, since it reads nothing but os.Stdin.
func replaceStdin(request []byte) error {
	reader, writer, err := os.Pipe()
	os.Stdin = reader
	write := func() {
		defer writer.Close()
		_, _ = writer.Write(request) // skel reports a request that is cut short
	}
	if len(request) <= os.Getpagesize() { // any pipe holds that much
		write()
	} else {
		go write()
	}
	return err
}

// Serve turns a handler into a function for skel. The function exits and never returns, since all that
// skel would still do is to check CNI_NETNS, too late and on a thread of its own.
func (p *Plugin) Serve(handler Handler) func(*skel.CmdArgs) error {
	return func(*skel.CmdArgs) error {
		p.answer(p.run(handler, nil))
		return nil
	}
}

// ServeDel is Serve for DEL, which is also run if skel refuses the call. A DEL
// that fails keeps its pod terminating.
func (p *Plugin) ServeDel(handler Handler) func(*skel.CmdArgs) error {
	p.del = handler
	return p.Serve(handler)
}

// Exit answers a call that skel has refused. Only a DEL is still carried out.
// Without a refusal, skel has answered by itself, as it does for VERSION.
func (p *Plugin) Exit(refusal *types.Error) {
	if refusal != nil {
		p.answer(p.run(p.del, p.explain(refusal)))
	}
}

// answer tells the runtime how the call ended, and ends the process.
func (p *Plugin) answer(err error) {
	if err == nil || p.verb == Del {
		os.Exit(0)
	}
	_ = toCNIError(p.verb, err).Print() // the exit status says it too
	os.Exit(1)
}

// run logs the call, and gives it to the handler unless something is wrong with it.
func (p *Plugin) run(handler Handler, refused error) error {
	if p.verb == Del {
		defer surviveBug()
	}
	settings, invalid := p.request.Settings()
	work, exit := p.limits(settings)
	p.timer.Reset(time.Until(p.began.Add(exit))) // before the paths are checked, which can hang
	ctx, cancel := context.WithDeadline(context.Background(), p.began.Add(work))
	defer cancel()
	settings, unsafe := config.CheckPaths(settings)
	call := p.open(settings)
	defer call.Node.Close() // closing can hang, so it is done while the timer can still end the process
	defer call.Ports.State.Close()
	p.log.Store(call.Log)

	err := cmp.Or(p.unreadable, refused, call.refuseNodeNetns(), errors.Join(invalid, unsafe))
	switch {
	case p.verb == Del && (call.ID.Network == "" || call.ID.Container == ""):
		problem := "a DEL needs the network's name and CNI_CONTAINERID: " + cause.Of(err).Summary
		err = cause.New(cause.InvalidConfig, problem).WithRemedy("run `portmap-shim repair`")
		call.NothingPending = true
	case p.verb == Del && err != nil:
		logging.Failure(call.Log, err).Warn("DEL ignores the bad parts of its request")
		fallthrough
	case err == nil:
		err = retryOnShortage(ctx, handler, call)
	}
	call.conclude(time.Since(p.began), err)
	return err
}

func surviveBug() {
	if bug := recover(); bug != nil {
		logging.Failure(defaultLog(Del), fmt.Errorf("panic: %v", bug)).Error("DEL crashed; it reports success")
	}
}

// retryOnShortage repeats a verb that ran out of descriptors, processes or memory.
func retryOnShortage(ctx context.Context, handler Handler, call *Call) (err error) {
	for range retry.Attempts(ctx) {
		latest := handler(ctx, call)
		if err != nil && latest != nil && ctx.Err() != nil {
			break // the shortage left this attempt too little time
		}
		if err = latest; !cause.Is(err, cause.ResourceExhausted) {
			break
		}
	}
	return err
}
