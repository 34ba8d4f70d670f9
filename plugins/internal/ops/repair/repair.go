// Package repair runs the reconciler on the whole node, does the same for wrapped plugins, and tells of each thing done.
package repair

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/loopback"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/logging"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/reconcile"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Kind is what an action does.
type Kind string

// The kinds of action.
const (
	Restore Kind = "restore"
	Finish  Kind = "finish"
	Remove  Kind = "remove"
	Discard Kind = "discard"
	// Keep changes nothing. It reports what only the operator can decide.
	Keep Kind = "keep"
)

// Action is one thing that was done or tried; in a dry run, one that would be.
type Action struct {
	Kind Kind `json:"action"`
	inventory.Owner
	// What is the object of the action, and Why the reason for it.
	What    string       `json:"what"`
	Why     string       `json:"why"`
	Failure *cause.Error `json:"error,omitempty"`
	// RestoresPorts is true if the object is a running pod's host ports.
	RestoresPorts bool `json:"-"`
}

// Options say how far a repair goes.
type Options struct {
	DryRun bool
	// Remove has the IDs of containers whose rules go although they are not known to be dead.
	Remove []string
	// Spare selects the attachments that are left as they are. It may be nil.
	Spare func(*reconcile.Attachment) bool
}

type pass struct {
	Options
	*inventory.Source
	inv    *inventory.Inventory
	report func(Action)
	// forced has the whole IDs of the containers that --remove names.
	forced []string
}

// delGrace lets the next plugins of a DEL by stock portmap remove the pod's interface.
const delGrace = 300 * time.Millisecond

// Open opens the node for a repair. Unless that is a dry run, it also opens the plugin's log.
func Open(node inventory.Options, dryRun bool, stderr io.Writer) *inventory.Source {
	log := logging.New(stderr).WithField("verb", "repair")
	if dryRun {
		return inventory.Open(node, state.ReadOnly, log)
	}
	source := inventory.Open(node, state.ReadWrite, log)
	logging.AddFile(log, source.Node.Host, source.Node.Settings.LogFile, source.Node.Settings.LogLevel)
	return source
}

// Run repairs the node, and reports each action as it ends. A failed action stops no
// other. The error is for what kept it from looking, or from starting.
func Run(ctx context.Context, source *inventory.Source, options Options, report func(Action)) error {
	p := pass{Options: options, Source: source, inv: source.Snapshot(ctx), report: report}
	if err := p.findForced(); err != nil {
		return errors.Join(p.inv.Err, err)
	}
	if !p.DryRun && p.inv.Plan.MayBeDeleted() != nil {
		time.Sleep(delGrace)
	}
	// Running pods come first: their ports are dead until then, and a removal can hang.
	err := p.restore(ctx)
	return cmp.Or(p.cleanUp(ctx), err)
}

// RestoreRules is the first half of Run, on a node as it was just seen. It returns the
// node as it then is, and whether that has anything for CleanUp.
func RestoreRules(ctx context.Context, source *inventory.Source, inv *inventory.Inventory, options Options, report func(Action)) (after *inventory.Inventory, leftStale bool, err error) {
	p := pass{Options: options, Source: source, inv: inv, report: report}
	err = p.restore(ctx)
	return p.inv, p.hasStale(), cmp.Or(p.inv.Err, err)
}

// CleanUp is the second half of Run: removals and pending teardowns. It restores no pod.
func CleanUp(ctx context.Context, source *inventory.Source, options Options, report func(Action)) error {
	p := pass{Options: options, Source: source, inv: source.Snapshot(ctx), report: report}
	if err := p.findForced(); err != nil {
		return err
	}
	damaged := map[hostport.ID]bool{}
	for _, a := range p.inv.Attachments {
		damaged[a.ID] = a.Fault != ""
	}
	p.Spare = func(a *reconcile.Attachment) bool { return damaged[a.ID] }
	return p.cleanUp(ctx)
}

func (p *pass) restore(ctx context.Context) error {
	if slices.ContainsFunc(p.inv.Plan.ToDo(), func(task reconcile.Task) bool { return !task.IsRemoval() }) {
		p.sync(ctx, true)
	}
	if state := loopback.Observe(p.inv.Plan.LocalhostLinks()); state.Fault() != "" {
		action := Action{Kind: Restore, What: "the settings for 127.0.0.0/8", Why: state.Fault()}
		p.do(ctx, action, func(context.Context) error { return state.Apply(p.Node.Host) })
	}
	p.narrowMasquerades(ctx)
	return p.restoreChained(ctx)
}

func (p *pass) narrowMasquerades(ctx context.Context) {
	for _, mode := range xtables.Modes() {
		for _, family := range xtables.Families() {
			backend := p.Node.Iptables(mode)
			if change, _ := backend.NarrowMasquerades(ctx, family); change != nil { // the inventory reports a failed read
				what := fmt.Sprintf("the %s masquerade rules in %s", family, backend.Store())
				p.do(ctx, Action{Kind: Restore, What: what, Why: "they act on other programs' marks"}, change.Commit)
			}
		}
	}
}

func (p *pass) hasStale() bool {
	return len(p.inv.Wrapped) > 0 || slices.ContainsFunc(p.inv.Plan.ToDo(), reconcile.Task.IsRemoval) ||
		slices.ContainsFunc(p.inv.Unreadable, func(file inventory.Unreadable) bool { return !cause.Is(file.Err, cause.VersionSkew) })
}

func (p *pass) cleanUp(ctx context.Context) error {
	p.discardElsewhere(ctx)
	if p.forced != nil || p.hasStale() {
		p.sync(ctx, false)
	}
	p.finishWrapped(ctx)
	p.reportKept()
	p.discardUnreadable(ctx)
	p.removeTraces(ctx)
	return p.inv.Err
}

// sync reports in a dry run only what belongs to its half, since nothing is done in between.
func (p *pass) sync(ctx context.Context, keepStale bool) {
	result := p.Ports.Sync(ctx, reconcile.Scope{All: true}, reconcile.Intent{
		Delete: p.isForced, Spare: p.Spare, KeepStale: keepStale, DryRun: p.DryRun, Patience: p.Node.Settings.TeardownTimeout,
	})
	for _, task := range result.Tasks {
		if !p.DryRun || task.IsRemoval() != keepStale {
			p.conclude(p.actionOf(task), task.Err)
		}
	}
	p.inv = p.InventoryOf(result.Plan)
}

// do bounds each step, so that a hung iptables does not stop the others.
func (p *pass) do(ctx context.Context, action Action, work func(context.Context) error) {
	if ctx.Err() != nil {
		return
	}
	var err error
	if !p.DryRun {
		ctx, cancel := context.WithTimeout(ctx, p.Node.Settings.TeardownTimeout)
		defer cancel()
		err = work(ctx)
	}
	p.conclude(action, err)
}

// conclude reports nothing if a running call has the attachment, since that call decides.
func (p *pass) conclude(action Action, err error) {
	if !errors.Is(err, state.ErrBusy) {
		action.Failure = cause.Of(err)
		p.report(action)
	}
}
