package delegate

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/plugin"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Teardown is a delegate's DEL, as it is kept while it is pending.
type Teardown struct {
	Call
	// Time is that of the DEL.
	Time time.Time `json:"time"`
}

// Mark is the file of a pending teardown.
type Mark = state.File[state.Pending[Teardown]]

func (m Manager) teardowns() state.Queue[Teardown] {
	return state.Queue[Teardown]{Folder: state.In[state.Pending[Teardown]](m.Ports.State, "wrapped-pending"), Do: m.replay}
}

// Del runs the delegate's DEL. If it fails, the teardown is pending.
func (m Manager) Del(ctx context.Context, key state.Key, netns string, call Call) error {
	if record := m.records().Get(key); record != nil && call.Addresses == nil {
		call.Addresses = record.Value.Addresses
	}
	this := Teardown{call, time.Now().UTC()}
	queue := m.teardowns()
	queue.Do = func(ctx context.Context, key state.Key, first *Teardown) error {
		m.records().Delete(key)
		err := m.tearDown(ctx, key, netns, call)
		// A runtime's second DEL has no prevResult, and may succeed by doing nothing.
		if err == nil && !first.Time.Equal(this.Time) {
			err = m.replay(ctx, key, first)
		}
		return err
	}
	if err := queue.Run(ctx, key, this); err != nil {
		return err
	}
	m.CatchUp(ctx)
	return nil
}

// CatchUp finishes pending teardowns, on a small time budget.
func (m Manager) CatchUp(ctx context.Context) {
	m.teardowns().CatchUp(ctx, func(state.Key, Teardown) state.Urgency { return state.Routine })
}

// Pending returns the teardowns that no process is working on, oldest first.
func (m Manager) Pending() []*Mark { return m.teardowns().Waiting() }

// Finish tries a pending teardown again. It returns state.ErrBusy if another process has it.
func (m Manager) Finish(ctx context.Context, mark *Mark) error {
	return m.teardowns().Finish(ctx, mark)
}

// Discard removes a mark that is too damaged to say whose it is.
func (m Manager) Discard(mark *Mark) { m.teardowns().Discard(mark) }

// GiveUp ends a pending teardown without its plugin.
func (m Manager) GiveUp(ctx context.Context, mark *Mark) error {
	queue := m.teardowns()
	queue.Do = func(ctx context.Context, key state.Key, t *Teardown) error {
		if container, _ := m.handedOut(key, t); container {
			return nil
		}
		return m.removeByName(ctx, key)
	}
	return queue.Finish(ctx, mark)
}

// replay gives the delegate no namespace: that path may be another pod's by now.
func (m Manager) replay(ctx context.Context, key state.Key, t *Teardown) error {
	log := m.Node.Log.WithFields(key.Fields())
	switch container, address := m.handedOut(key, t); {
	case container:
		log.Info("a pending teardown is dropped: its container was added again")
		return nil
	case t.Type == "":
		log.Warn("a pending teardown's file is damaged, so its plugin cannot be run again")
	case address:
		log.Info("a pending teardown's address is in use again, so its plugin is not run again")
	default:
		return m.tearDown(ctx, key, "", t.Call)
	}
	return m.removeByName(ctx, key)
}

func (m Manager) tearDown(ctx context.Context, key state.Key, netns string, call Call) error {
	o := m.run(ctx, plugin.Del, key, netns, call)
	if said, ok := errors.AsType[*types.Error](o.failure); ok {
		o.failure = cause.New(cause.Unknown, fmt.Sprintf("%s failed: %v", call.Type, said)).
			WithRemedy("mend that, or give the teardown up with `portmap-shim repair --remove " + key.Container + "`")
	}
	if o.failure == nil && o.unusable != nil && hasNoIptablesRules(ctx) {
		return nil // the delegate only looked, on a node that does without iptables
	}
	if err := errors.Join(o.unusable, o.failure); err != nil {
		return err
	}
	return m.removeByName(ctx, key)
}

func hasNoIptablesRules(ctx context.Context) bool {
	return !slices.ContainsFunc(xtables.Modes(), func(mode xtables.Mode) bool {
		found, err := xtables.HasRules(ctx, mode)
		return found || err != nil
	})
}

// removeByName takes out the rules that carry the container's name, which a
// delegate leaves when it has no namespace to read the addresses from.
func (m Manager) removeByName(ctx context.Context, key state.Key) (err error) {
	id := hostport.ID{Network: key.Network, Container: key.Container, Interface: key.Interface}
	switch key.Delegate {
	case "firewall":
		return nil
	case netconf.Stock, netconf.Shim:
		return m.Ports.RemoveRules(ctx, id)
	}
	err = m.Node.Nftables().RemoveMasquerade(ctx, id)
	for _, mode := range xtables.Modes() {
		for _, family := range xtables.Families() {
			failure := m.Node.Iptables(mode).RemoveMasquerade(ctx, family, id)
			if cause.Is(failure, cause.Unknown) { // perhaps a race with another DEL of the same chain
				failure = m.Node.Iptables(mode).RemoveMasquerade(ctx, family, id)
			}
			err = errors.Join(err, failure)
		}
	}
	return err
}
