package plugin

import (
	"errors"
	"maps"
	"os"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/node"
	"github.com/portmap-shim/portmap-shim/plugins/internal/reconcile"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Call is one call from a runtime.
type Call struct {
	Verb Verb
	// ID has only its network in GC and STATUS.
	ID    state.Key
	Netns string
	// Pod is "namespace/name" and PodUID its UID, as far as CNI_ARGS tells.
	Pod, PodUID string
	Request     *config.Request
	Node        *node.Node
	Ports       *reconcile.Reconciler
	// Log names the verb and the attachment in each line.
	Log *logrus.Entry
	// Outcome is what a handler adds to the operation's one line.
	Outcome logrus.Fields
	// NothingPending is true of a DEL that no later call can finish.
	NothingPending bool
}

// open takes settings that are usable, whatever was wrong with the request's.
func (p *Plugin) open(settings config.Settings) *Call {
	call := &Call{Verb: p.verb, Request: p.request, Outcome: logrus.Fields{}}
	call.ID.Network, _ = p.request.Network()
	fields := logrus.Fields{"verb": string(p.verb), "network": logging.Clip(call.ID.Network)}
	if p.verb != GC && p.verb != Status {
		// skel hands over no variables of a call that it refuses.
		call.ID.Container, call.ID.Interface = os.Getenv("CNI_CONTAINERID"), os.Getenv("CNI_IFNAME")
		call.Netns = os.Getenv("CNI_NETNS")
		args := os.Getenv("CNI_ARGS")
		call.Pod, call.PodUID = config.PodIn(args), config.PodUIDIn(args)
		maps.Copy(fields, call.ID.Fields())
	}
	if call.Pod != "" {
		fields[logging.PodField] = call.Pod
	}
	call.Log = logging.New(os.Stderr).WithFields(fields)

	call.Ports = Open(settings, state.ReadWrite, call.Log)
	call.Node = call.Ports.Node
	logging.AddFile(call.Log, call.Node.Host, settings.LogFile, settings.LogLevel)
	return call
}

// Open opens the node and its data folder under a network's settings. The caller closes both.
func Open(settings config.Settings, access state.Access, log *logrus.Entry) *reconcile.Reconciler {
	n := node.Open(settings, log)
	dir := state.Open(n.Host, settings.DataDir, access, log)
	if access == state.ReadWrite {
		n.Finder.Cache = dir.Scratch()
	}
	return reconcile.New(n, dir)
}

// conclude writes the operation's line, and counts it for the agent.
func (c *Call) conclude(took time.Duration, err error) {
	logging.CountOperation(c.Node.Host, string(c.Verb), took, err)
	log := c.Log.WithFields(c.Outcome).WithField("took", took.Round(10*time.Microsecond).String())
	if err == nil {
		log.Info(string(c.Verb) + " done")
		return
	}
	log = logging.Failure(log, err)
	switch {
	case c.NothingPending:
		log.Error("DEL cannot tell what to remove; it reports success")
	case errors.Is(err, state.ErrNotSaved):
		log.Error("DEL could not clean up; it reports success, and no later call will finish it")
	case c.Verb == Del:
		log.Error("DEL could not clean up; it reports success, and a later call or `portmap-shim repair` will finish it")
	default:
		log.Error(string(c.Verb) + " failed")
	}
}
