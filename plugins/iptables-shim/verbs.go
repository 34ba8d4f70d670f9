package main

import (
	"cmp"
	"context"
	"os"
	"path/filepath"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/delegate"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/plugin"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// wrapping is a runtime's call, made ready for the delegate.
type wrapping struct {
	delegate.Manager
	key  state.Key
	call delegate.Call
}

func wrap(call *plugin.Call) (wrapping, error) {
	delegation, invalid := call.Request.Delegation()
	self, err := os.Executable()
	name := inPlaceOf()
	if name != "" {
		delegation, invalid = config.Delegation{Type: filepath.Base(name), Request: call.Request.Text}, nil
		self = filepath.Join(filepath.Dir(name), netconf.Wrapper) // a replay may come after the name was given back
	}
	previous, _ := call.Request.Previous() // the first plugin of a chain has none
	w := wrapping{Manager: delegate.Manager{Node: call.Node, Ports: call.Ports, Stderr: logging.Stderr(os.Stderr)}, key: call.ID, call: delegate.Call{
		Delegation: delegation, InPlaceOf: name, Path: os.Getenv("CNI_PATH"), Args: os.Getenv("CNI_ARGS"),
		Shim: self, Mode: call.Node.Settings.Mode, Addresses: hostport.AddressesOf(previous.Addresses("")),
	}}
	w.key.Delegate, call.Outcome["delegate"] = delegation.Type, delegation.Type
	return w, cmp.Or(invalid, err)
}

func add(ctx context.Context, call *plugin.Call) error {
	w, err := wrap(call)
	if err != nil {
		return err
	}
	result, err := w.Add(ctx, w.key, call.Netns, w.call)
	if err == nil {
		_, err = os.Stdout.Write(result)
	}
	return err
}

func del(ctx context.Context, call *plugin.Call) error {
	call.Ports.NoteDeleted(call.ID)
	w, err := wrap(call)
	if err != nil {
		return plugin.NothingPending(err)
	}
	return w.Del(ctx, w.key, call.Netns, w.call)
}

// pass is CHECK, GC and STATUS.
func pass(ctx context.Context, call *plugin.Call) error {
	w, err := wrap(call)
	if call.Verb == plugin.GC { // whatever is wrong with the request
		w.Forget()
	}
	if err != nil {
		return err
	}
	defer w.Teardowns().CatchUp(ctx, state.IdleBudget)
	return w.Pass(ctx, call.Verb, w.key, call.Netns, w.call)
}
