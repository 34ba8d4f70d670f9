package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/plugin"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/node"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/repair"
)

func attachmentOf(call *plugin.Call) (hostport.Attachment, config.Result, error) {
	a, previous, err := call.Request.Attachment(call.ID, call.Pod)
	call.Outcome["mappings"] = len(a.Mappings)
	return a, previous, err
}

func add(ctx context.Context, call *plugin.Call) error {
	a, previous, err := attachmentOf(call)
	if err != nil {
		return err
	}
	warnOfIdleMappings(call, a)
	if len(a.Mappings) == 0 || len(a.Addresses) == 0 {
		err = cmp.Or(call.Ports.AddWithoutPorts(ctx, a), call.Ports.ServeOnLocalhost(nil))
	} else {
		err = addPorts(ctx, call, a, hostport.ObserveNetns(call.Netns, previous.NodeLinks()))
	}
	if err != nil {
		return err
	}
	_, err = fmt.Printf("%s\n", previous.Text)
	return err
}

// addPorts writes to the store that the node's facts point to. A failure in iptables
// is one more fact, which may point to nftables.
func addPorts(ctx context.Context, call *plugin.Call, a hostport.Attachment, netns hostport.NetnsIdentity) error {
	facts := call.Node.Probe(ctx, a)
	for {
		choice, err := node.Choose(facts)
		if err != nil {
			return err
		}
		choice.Log(call.Log, facts)
		call.Outcome["store"] = choice.Store
		err = call.Ports.Add(ctx, choice.Store, a, netns)
		if err == nil || choice.Store == hostport.Nftables || ctx.Err() != nil {
			return err
		}
		facts.Iptables = err
	}
}

// warnOfIdleMappings names the first mapping that no packet can use. Stock takes
// those too, so they are no error.
func warnOfIdleMappings(call *plugin.Call, a hostport.Attachment) {
	families := a.Families()
	for _, m := range a.Mappings {
		var reason string
		switch {
		case !slices.ContainsFunc(families, m.In):
			reason = "the pod has no address in its family on " + a.ID.Interface
		case m.HostIP.Is6() && m.HostIP.IsLoopback():
			reason = "the kernel cannot forward ::1"
		case m.HostIP.IsLoopback() && !a.Options.SNAT:
			reason = `a hostIP in 127.0.0.0/8 needs "snat"`
		default:
			continue
		}
		// A runtime may send every port once for 0.0.0.0 and once for ::.
		if !m.HostIP.IsUnspecified() || len(families) == 0 {
			call.Log.WithField("hostPort", m.HostPort).WithField("hostIP", m.HostIP).Warn("a mapping has no effect: " + reason)
			return
		}
	}
}

func del(ctx context.Context, call *plugin.Call) error {
	a, _, _ := attachmentOf(call) // the kernel says what there is to remove
	call.NoteDeleted()
	return call.Ports.Del(ctx, a)
}

func check(ctx context.Context, call *plugin.Call) error {
	a, _, err := attachmentOf(call)
	if err != nil {
		return err
	}
	defer call.Ports.CatchUp(xtables.WithoutWaiting(ctx))
	return call.Ports.Check(ctx, a)
}

func gc(ctx context.Context, call *plugin.Call) error {
	listed, err := call.Request.Valid()
	if err != nil {
		return err
	}
	defer call.Ports.CatchUp(ctx)
	return repair.GC(ctx, inventory.Of(call.Node, call.Ports), call.ID.Network, listed)
}

// status finishes pending teardowns too: containerd calls it every few seconds,
// and nothing else on a quiet node.
func status(ctx context.Context, call *plugin.Call) error {
	options, err := call.Request.Options()
	if err != nil {
		return err
	}
	call.Node.Finder.Cache = nil // a library may have broken under an unchanged binary
	defer call.Ports.CatchUp(xtables.WithoutWaiting(ctx))
	choice, err := call.Node.Ready(ctx, options)
	if err == nil {
		call.Outcome["store"] = choice.Store
	}
	return err
}
