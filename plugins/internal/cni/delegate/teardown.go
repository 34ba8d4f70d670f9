package delegate

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/chained"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/plugin"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/node"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Teardown is a delegate's DEL, as it is kept while it is pending.
type Teardown struct {
	Call
	// Time is that of the DEL.
	Time time.Time `json:"time"`
	// Known are the times of the attachment's ADDs that had left a trace by then, and
	// the DEL's own. Files of the first release do not have them.
	Known []time.Time `json:"known,omitempty"`
}

// PendingTeardown is the file of a delegate's DEL that is not finished.
type PendingTeardown = state.PendingFile[Teardown]

// Teardowns are the DELs that are not finished.
func (m Manager) Teardowns() state.Queue[Teardown] {
	folder := state.In[state.Pending[Teardown]](m.Ports.State, "wrapped-pending").
		IndexedBy(func(p state.Pending[Teardown]) []netip.Addr { return p.Teardown.Addresses })
	return state.Queue[Teardown]{Folder: folder, Do: m.replay}
}

// Del runs the delegate's DEL. If it fails, the teardown is pending.
func (m Manager) Del(ctx context.Context, call Call) error {
	var record Record
	if file := m.records().Get(call.Key); file != nil {
		record = file.Value
	}
	if call.Addresses == nil {
		call.Addresses = record.Addresses
	}
	began := time.Now()
	this := Teardown{Call: call, Time: began.UTC(), Known: append(m.addTimes(call.Key), began.UTC())}
	queue := m.Teardowns()
	queue.Do = func(ctx context.Context, key state.Key, first *Teardown) error {
		m.records().Delete(key)
		err := m.tearDownKnown(ctx, call, record.Rules)
		// A runtime's second DEL has no prevResult, and may succeed by doing nothing.
		if err == nil && !first.Time.Equal(this.Time) {
			err = m.replay(ctx, key, first)
		}
		return err
	}
	if err := queue.Run(ctx, call.Key, this); err != nil {
		return err
	}
	m.Teardowns().CatchUp(ctx, state.BudgetSince(began))
	return nil
}

// tearDownKnown is tearDown, but takes over the rules that the kernel has just as package
// chained knows them. The wrapper removes those with one command, where a plugin runs up to nine.
func (m Manager) tearDownKnown(ctx context.Context, call Call, rules *chained.Rules) error {
	switch {
	case rules == nil || !chained.CanRemove(ctx, m.Node, rules.Of(call.Key)):
	case call.Type != chained.Firewall:
		// They go while the plugin waits for the kernel to remove the link.
		call.set("ipMasq", false)
		var removal sync.WaitGroup
		defer removal.Wait()
		removal.Go(func() { m.removeMasquerade(ctx, call.Key) })
	case call.isReference(): // its DEL does nothing else, where another program of that name may
		return chained.RemoveAccepts(ctx, m.Node, call.Addresses)
	}
	return m.tearDown(ctx, call)
}

// removeMasquerade opens the node anew, because a Node is for one goroutine.
func (m Manager) removeMasquerade(ctx context.Context, key state.Key) {
	n := node.Open(m.Node.Settings, m.Node.Log)
	defer n.Close()
	n.Finder.Cache = m.Ports.State.Scratch()
	_ = chained.RemoveMasquerade(ctx, n, idOf(key)) // tearDown has the last word
}

// GiveUp ends a pending teardown without its plugin.
func (m Manager) GiveUp(ctx context.Context, file *PendingTeardown) error {
	queue := m.Teardowns()
	queue.Do = func(ctx context.Context, key state.Key, t *Teardown) error {
		if m.addedAgain(key, t) {
			return nil
		}
		return m.removeByName(ctx, key)
	}
	return queue.Finish(ctx, file)
}

// replay finishes a teardown that was read from its file.
func (m Manager) replay(ctx context.Context, key state.Key, t *Teardown) error {
	log := m.Node.Log.WithFields(key.Fields())
	switch {
	case m.addedAgain(key, t):
		log.Info("a pending teardown is dropped: its container was added again")
		return nil
	case t.Type == "":
		log.Warn("a pending teardown's file is damaged, so its plugin cannot be run again")
	case m.addressReused(key, t):
		log.Info("a pending teardown's address is in use again, so its plugin is not run again")
	default:
		t.Key = key
		return m.tearDown(ctx, t.Call)
	}
	return m.removeByName(ctx, key)
}

func (m Manager) tearDown(ctx context.Context, call Call) error {
	e, err := m.run(ctx, plugin.Del, call)
	if printed, ok := errors.AsType[*types.Error](err); ok {
		err = cause.New(cause.Unknown, fmt.Sprintf("%s failed: %v", call.Type, printed)).
			WithRemedy("fix the cause, or give the teardown up with `portmap-shim repair --remove " + call.Key.Container + "`")
	}
	// Plugins pass over rules that they cannot remove, and look in one mode only, so the kernel has the last word.
	switch {
	case err == nil && call.Type == chained.Firewall:
		return chained.RemoveAccepts(ctx, m.Node, call.Addresses)
	case e.iptablesErr != nil && call.Type == chained.Firewall:
		if chained.RemoveFirewall(ctx, m.Node, chained.KeysIn(call.Request), call.Addresses) == nil {
			return nil
		}
	case err == nil && (e.iptablesErr == nil || chained.Knows(call.Type)):
		return m.removeByName(ctx, call.Key)
	case err == nil && hasNoIptablesRules(ctx):
		return nil // the delegate only looked, on a node that does without iptables
	case call.Type == netconf.Stock:
		_ = m.Ports.Del(ctx, call.attachment()) // it fences what it cannot remove
	}
	return errors.Join(e.iptablesErr, err)
}

func hasNoIptablesRules(ctx context.Context) bool {
	return !slices.ContainsFunc(xtables.Modes(), func(mode xtables.Mode) bool {
		found, err := xtables.HasRules(ctx, mode)
		return found || err != nil
	})
}

// removeByName takes out the rules that carry the container's name, which a
// delegate leaves when it has no namespace to read the addresses from.
func (m Manager) removeByName(ctx context.Context, key state.Key) error {
	id := idOf(key)
	switch key.Delegate {
	case chained.Firewall:
		return nil
	case netconf.Stock, netconf.Shim:
		return m.Ports.Del(ctx, hostport.Attachment{ID: id})
	}
	return chained.RemoveMasquerade(ctx, m.Node, id)
}

func idOf(key state.Key) hostport.ID {
	key.Delegate = ""
	return key
}
