package delegate

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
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

// PendingTeardown is the file of a delegate's DEL that is not finished.
type PendingTeardown = hostport.PendingFile[Teardown]

// Teardowns are the DELs that are not finished.
func (m Manager) Teardowns() hostport.Queue[Teardown] {
	return hostport.Queue[Teardown]{Folder: state.In[hostport.Pending[Teardown]](m.Ports.State, "wrapped-pending"), Do: m.replay}
}

// Del runs the delegate's DEL. If it fails, the teardown is pending.
func (m Manager) Del(ctx context.Context, key state.Key, netns string, call Call) error {
	if record := m.records().Get(key); record != nil && call.Addresses == nil {
		call.Addresses = record.Value.Addresses
	}
	this := Teardown{call, time.Now().UTC()}
	queue := m.Teardowns()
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
	m.Teardowns().CatchUp(ctx)
	return nil
}

// GiveUp ends a pending teardown without its plugin.
func (m Manager) GiveUp(ctx context.Context, file *PendingTeardown) error {
	queue := m.Teardowns()
	queue.Do = func(ctx context.Context, key state.Key, t *Teardown) error {
		if container, _ := m.reused(key, t); container {
			return nil
		}
		return m.removeByName(ctx, key)
	}
	return queue.Finish(ctx, file)
}

// replay gives the delegate no namespace: that path may be another pod's by now.
func (m Manager) replay(ctx context.Context, key state.Key, t *Teardown) error {
	log := m.Node.Log.WithFields(key.Fields())
	switch container, address := m.reused(key, t); {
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

// reused reports whether the attachment was added again after the DEL, and whether
// another has one of its addresses. For that, a running pod counts whatever its
// time, since the clock may have been set back.
func (m Manager) reused(key state.Key, t *Teardown) (container, address bool) {
	note := func(other state.Key, addresses []netip.Addr, added time.Time, runs bool) {
		other.Delegate = key.Delegate
		if later := added.After(t.Time); other.Overlaps(key) {
			container = container || later
		} else if later || runs {
			address = address || overlap(addresses, t.Addresses)
		}
	}
	runs := func(pod hostport.NetnsIdentity) bool { return pod.Liveness(m.Node.Host).Life == hostport.Alive }
	for _, file := range m.records().List(nil) {
		note(file.Key, file.Value.Addresses, file.Value.Time, runs(file.Value.Netns))
	}
	for _, file := range m.Ports.RecordFiles(nil) {
		note(file.Key, AddressesOf(file.Value.Request.Addresses), file.Value.Time, runs(file.Value.Netns))
	}
	for _, cached := range netconf.ReadCache(m.Node.Host) {
		note(state.Key{Network: cached.Network, Container: cached.Container, Interface: cached.Interface}, AddressesOf(cached.Addresses), cached.Added, cached.Runs)
	}
	return container, address
}

func (m Manager) tearDown(ctx context.Context, key state.Key, netns string, call Call) error {
	e, err := m.run(ctx, plugin.Del, key, netns, call)
	if printed, ok := errors.AsType[*types.Error](err); ok {
		err = cause.New(cause.Unknown, fmt.Sprintf("%s failed: %v", call.Type, printed)).
			WithRemedy("fix the cause, or give the teardown up with `portmap-shim repair --remove " + key.Container + "`")
	}
	if err == nil && e.iptablesErr != nil && hasNoIptablesRules(ctx) {
		return nil // the delegate only looked, on a node that does without iptables
	}
	if err := errors.Join(e.iptablesErr, err); err != nil {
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
