package main

import (
	"context"
	"os"
	"path/filepath"

	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/delegate"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/plugin"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// wrap makes a runtime's call ready for the delegate.
func wrap(outer *plugin.Call) (m delegate.Manager, call delegate.Call, err error) {
	m = delegate.Manager{Node: outer.Node, Ports: outer.Ports, Stderr: logging.Stderr(os.Stderr)}
	previous, _ := outer.Request.Previous() // the first plugin of a chain has none
	call = delegate.Call{
		Key: outer.ID, Netns: outer.Netns, Path: os.Getenv("CNI_PATH"), Args: os.Getenv("CNI_ARGS"),
		InPlaceOf: inPlaceOf(), Mode: outer.Node.Settings.Mode, Addresses: hostport.AddressesOf(previous.Addresses("")),
	}
	if call.InPlaceOf != "" {
		call.Type, call.Request = filepath.Base(call.InPlaceOf), outer.Request.Text
		// A replay may come after the name was given back.
		call.Shim = filepath.Join(filepath.Dir(call.InPlaceOf), netconf.Wrapper)
	} else if call.Delegation, err = outer.Request.Delegation(); err == nil {
		call.Shim, err = os.Executable()
	}
	call.Key.Delegate, outer.Outcome["delegate"] = call.Type, call.Type
	return m, call, err
}

func add(ctx context.Context, outer *plugin.Call) error {
	m, call, err := wrap(outer)
	if err != nil {
		return err
	}
	result, err := m.Add(ctx, call)
	if err == nil {
		_, err = os.Stdout.Write(result)
	}
	return err
}

func del(ctx context.Context, outer *plugin.Call) error {
	outer.Ports.NoteDeleted(outer.ID)
	m, call, err := wrap(outer)
	if err != nil {
		outer.NothingPending = true
		return err
	}
	return m.Del(ctx, call)
}

// pass is CHECK, GC and STATUS.
func pass(ctx context.Context, outer *plugin.Call) error {
	m, call, err := wrap(outer)
	if outer.Verb == plugin.GC { // whatever is wrong with the request
		m.Forget()
	}
	if err != nil {
		return err
	}
	defer m.Teardowns().CatchUp(ctx, state.IdleBudget)
	return m.Pass(ctx, outer.Verb, call)
}
