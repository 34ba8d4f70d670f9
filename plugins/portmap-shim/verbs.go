package main

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/plugin"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/node"
	"github.com/portmap-shim/portmap-shim/plugins/internal/pod"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

func attachmentOf(call *plugin.Call) (hostport.Attachment, config.Result, error) {
	a, previous, err := call.Request.Attachment(call.ID, call.Pod)
	a.PodUID, call.Outcome["mappings"] = call.PodUID, len(a.Mappings)
	return a, previous, err
}

func add(ctx context.Context, call *plugin.Call) error {
	a, previous, err := attachmentOf(call)
	if err != nil {
		return err
	}
	warnOfIdleMappings(call, a)
	sandbox := pod.Sandbox{Netns: call.Netns, Links: previous.NodeLinks()}
	if len(a.Mappings) == 0 || len(a.Addresses) == 0 {
		err = call.Ports.AddWithoutPorts(ctx, a, sandbox)
	} else {
		err = addPorts(ctx, call, a, sandbox)
	}
	if err != nil {
		return err
	}
	_, err = fmt.Printf("%s\n", previous.Text)
	return err
}

// addPorts starts with the store that the node's facts point to.
func addPorts(ctx context.Context, call *plugin.Call, a hostport.Attachment, sandbox pod.Sandbox) error {
	began := time.Now()
	facts := call.Node.Probe(ctx, a)
	choice, err := node.Choose(facts)
	if err != nil {
		return err
	}
	choice.Log(call.Log, facts)
	call.Outcome["store"], err = call.Ports.Add(ctx, choice.Store, a, sandbox)
	if err == nil {
		call.Ports.CatchUp(ctx, began, state.BudgetSince(began))
	}
	return err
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
	began := time.Now()
	a, _, _ := attachmentOf(call) // the kernel says what there is to remove
	call.Ports.NoteDeleted(a.ID)
	if err := call.Ports.Del(ctx, a); err != nil {
		return err
	}
	if len(a.Mappings) == 0 {
		ctx = xtables.WithoutWaiting(ctx)
	}
	call.Ports.CatchUp(ctx, began, state.BudgetSince(began))
	return nil
}

func check(ctx context.Context, call *plugin.Call) error {
	a, _, err := attachmentOf(call)
	if err != nil {
		return err
	}
	defer call.Ports.CatchUp(xtables.WithoutWaiting(ctx), time.Now(), state.IdleBudget)
	return call.Ports.Check(ctx, a)
}

func gc(ctx context.Context, call *plugin.Call) error {
	listed, err := call.Request.Valid()
	if err != nil {
		return err
	}
	defer call.Ports.CatchUp(ctx, time.Now(), state.IdleBudget)
	return call.Ports.GC(ctx, call.ID.Network, listed)
}

// status finishes pending teardowns too: containerd calls it every few seconds,
// and nothing else on a quiet node.
func status(ctx context.Context, call *plugin.Call) error {
	options, err := call.Request.Options()
	if err != nil {
		return err
	}
	call.Node.Finder.Cache = nil // a library may have broken under an unchanged binary
	defer call.Ports.CatchUp(xtables.WithoutWaiting(ctx), time.Now(), state.IdleBudget)
	choice, err := call.Node.Ready(ctx, options)
	if err == nil {
		call.Outcome["store"] = choice.Store
	}
	return err
}
