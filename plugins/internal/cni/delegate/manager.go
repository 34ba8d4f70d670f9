package delegate

import (
	"context"
	"errors"
	"io"
	"net/netip"
	"slices"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/chained"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/plugin"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/node"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
	"github.com/portmap-shim/portmap-shim/plugins/internal/reconcile"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Manager looks after the wrapped plugins of one node and one data folder.
type Manager struct {
	Node  *node.Node
	Ports *reconcile.Reconciler
	// Stderr gets what delegates print there.
	Stderr io.Writer
}

// Record says that a container and its addresses were added, and when.
type Record struct {
	Addresses []netip.Addr `json:"addresses"`
	Netns     pod.Identity `json:"sandbox"`
	Time      time.Time    `json:"time"`
	Pod       string       `json:"pod,omitempty"`
	// InPlace is true if the wrapper had the delegate's own name.
	InPlace bool `json:"inPlace,omitempty"`
	// Rules are those that the delegate wrote, as far as they are known.
	Rules *chained.Rules `json:"rules,omitempty"`
}

func (m Manager) records() state.Folder[Record] {
	return state.In[Record](m.Ports.State, "wrapped").IndexedBy(func(r Record) []netip.Addr { return r.Addresses })
}

// Add runs the delegate's ADD, and returns its result.
func (m Manager) Add(ctx context.Context, call Call) ([]byte, error) {
	began, key := time.Now(), call.Key
	records, teardowns := m.records(), m.Teardowns()
	defer func() { teardowns.CatchUp(ctx, state.BudgetSince(began)) }()
	earlierDels, earlier := teardowns.Overlapping(key), records.Get(key)
	sandbox := pod.Sandbox{Netns: call.Netns}
	record := Record{
		Addresses: call.Addresses, Netns: sandbox.Identify(nil), Time: began.UTC(),
		Pod: config.PodIn(call.Args), InPlace: call.InPlaceOf != "",
	}
	_ = records.Put(key, record) // it logs, and an ADD can do without its record
	e, err := m.addLocked(ctx, call, sandbox)
	switch {
	case err == nil:
		result, _ := config.ParseResult(e.output.Stdout) // the runtime is the judge of it
		sandbox.Links = result.NodeLinks()
		record.Addresses = hostport.AddressesOf(result.Addresses(""))
		record.Netns = sandbox.Identify(record.Addresses)
		if record.Rules = chained.NewRules(call.Type, call.Request, result); record.Rules != nil {
			record.Rules.Wrapped, record.Rules.Mode = len(e.commands) > 0, call.Mode
		}
		_ = records.Put(key, record)
		teardowns.Cancel(earlierDels)
		return e.output.Stdout, nil
	case earlier != nil && earlier.Err == nil:
		_ = records.Put(key, earlier.Value)
	default:
		records.Delete(key)
	}
	return nil, err
}

func (m Manager) addLocked(ctx context.Context, call Call, sandbox pod.Sandbox) (*execution, error) {
	// Wait for the replays that began before the record said that these addresses
	// are in use again. They would remove the new pod's rules.
	for _, file := range m.Teardowns().At(call.Addresses...) {
		if file.Delegate == call.Type {
			unlock, err := m.Ports.State.Lock(ctx, file.Lock())
			if err != nil {
				return nil, err
			}
			unlock()
		}
	}
	unlock, err := m.Ports.State.Lock(ctx, state.LockOf(call.Key))
	if err != nil {
		return nil, err
	}
	defer unlock()
	if call.Type == netconf.Stock {
		if err := m.Ports.CleanUpBeforeDelegateAdd(ctx, call.attachment(), sandbox); err != nil {
			return nil, err
		}
	}
	e, err := m.run(ctx, plugin.Add, call)
	return e, withCause(e, err)
}

// attachment has the good parts of a wrapped portmap's request, which is that plugin's to judge.
func (c *Call) attachment() hostport.Attachment {
	request, _ := config.Parse(c.Request)
	a, _, _ := request.Attachment(idOf(c.Key), config.PodIn(c.Args))
	return a
}

// Pass runs the delegate for a verb that has no result.
func (m Manager) Pass(ctx context.Context, verb plugin.Verb, call Call) error {
	return withCause(m.run(ctx, verb, call))
}

// withCause adds the root cause to a delegate's error, if that lay in iptables.
func withCause(e *execution, err error) error {
	printed, isCNIError := errors.AsType[*types.Error](err)
	switch {
	case e.iptablesErr == nil:
	case err == nil:
		logging.Failure(e.node.Log, e.iptablesErr).Warnf("%s went on without iptables", e.Type)
	case !isCNIError:
		return errors.Join(e.iptablesErr, err)
	default:
		printed.Msg += "; the cause is " + logging.Message(e.iptablesErr)
		if cause.Is(e.iptablesErr, cause.LockTimeout) {
			printed.Code = types.ErrTryAgainLater
		}
		failure := *cause.Of(e.iptablesErr)
		failure.Err = printed
		return &failure
	}
	return err
}

// Unreadable returns what is wrong with each record that cannot be used.
func (m Manager) Unreadable() (failures []error) {
	for _, file := range m.records().List(nil) {
		if file.Err != nil {
			failures = append(failures, file.Err)
		}
	}
	return failures
}

// Living returns the records of the attachments that are not known to be gone.
func (m Manager) Living() []*state.File[Record] {
	return slices.DeleteFunc(m.records().List(nil), func(file *state.File[Record]) bool {
		return file.Err == nil && file.Value.Netns.Liveness(m.Node.Host).Life == pod.Dead
	})
}

// Added reports whether a plugin's ADD of an attachment went through the wrapper, and no DEL has come since.
func (m Manager) Added(id hostport.ID, pluginType string) bool {
	id.Delegate = pluginType
	return m.records().Get(id) != nil
}

// Forget drops the records of pods whose DEL never came, and the links of killed calls.
func (m Manager) Forget() {
	sweepLinks(m.Ports.State.Scratch())
	for _, file := range m.records().List(nil) {
		if file.Err != nil || file.Value.Netns.Liveness(m.Node.Host).Life == pod.Dead {
			m.records().Discard(file)
		}
	}
}
