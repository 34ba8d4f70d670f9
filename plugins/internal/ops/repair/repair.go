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
	// Done is true if it changed the node.
	Done bool `json:"-"`
	// RestoresPorts is true if the object is a running pod's host ports.
	RestoresPorts bool `json:"-"`
}

// Options say how far a repair goes.
type Options struct {
	DryRun bool
	// Remove has the IDs of containers whose rules go although they are not known to be dead.
	Remove []string
}

// Repair is one repair of the node. A failed action stops no other. The error of a
// method is for what kept it from looking, or from starting.
type Repair struct {
	Options
	// Inventory is the node as it was last seen.
	*inventory.Inventory
	// Spare has the attachments that are left as they are.
	Spare map[hostport.ID]bool
	// Report is called as each action ends.
	Report func(Action)

	// Actions are those that were reported.
	Actions []Action
	// Changed is true if one of them was done, and Failed if one could not be.
	Changed, Failed bool

	// forced has the whole IDs of the containers that --remove names.
	forced []string
}

// delGrace lets the next plugins of a DEL by stock portmap remove the pod's interface.
const delGrace = 300 * time.Millisecond

// Open reads the node for a repair. Unless that is a dry run, it also opens the plugin's log.
func Open(ctx context.Context, node inventory.Options, options Options, stderr io.Writer) *Repair {
	log, access := logging.New(stderr).WithField("verb", "repair"), state.ReadWrite
	if options.DryRun {
		access = state.ReadOnly
	}
	source := inventory.Open(node, access, log)
	if n := source.Node; !options.DryRun {
		logging.AddFile(log, n.Host, n.Settings.LogFile, n.Settings.LogLevel)
	}
	return &Repair{Options: options, Inventory: source.Snapshot(ctx), Spare: map[hostport.ID]bool{}, Actions: []Action{}}
}

// Run does all that the node needs.
func (r *Repair) Run(ctx context.Context) error {
	if err := r.findForced(); err != nil {
		return errors.Join(r.Err, err)
	}
	if !r.DryRun && r.Plan.MayBeDeleted() != nil {
		time.Sleep(delGrace)
	}
	// Running pods come first: their ports are dead until then, and a removal can hang.
	err := r.RestoreRules(ctx)
	return cmp.Or(r.cleanUp(ctx), err)
}

// RestoreRules is the first half of Run. It removes no pod's rules.
func (r *Repair) RestoreRules(ctx context.Context) error {
	if slices.ContainsFunc(r.Plan.ToDo(), func(task reconcile.Task) bool { return !task.IsRemoval() }) {
		r.sync(ctx, true)
	}
	if state := loopback.Observe(r.Plan.LocalhostLinks()); state.Fault() != "" {
		action := Action{Kind: Restore, What: "the settings for 127.0.0.0/8", Why: state.Fault()}
		r.do(ctx, action, func(context.Context) error { return state.Apply(r.Node.Host) })
	}
	r.narrowMasquerades(ctx)
	return cmp.Or(r.Err, r.restoreChained(ctx))
}

// CleanUp is the second half of Run: removals and pending teardowns. It restores no pod.
func (r *Repair) CleanUp(ctx context.Context) error {
	if err := r.findForced(); err != nil {
		return err
	}
	for _, a := range r.Attachments {
		r.Spare[a.ID] = a.Fault != ""
	}
	return r.cleanUp(ctx)
}

func (r *Repair) narrowMasquerades(ctx context.Context) {
	for _, mode := range xtables.Modes() {
		for _, family := range xtables.Families() {
			backend := r.Node.Iptables(mode)
			if change, _ := backend.NarrowMasquerades(ctx, family); change != nil { // the inventory reports a failed read
				what := fmt.Sprintf("the %s masquerade rules in %s", family, backend.Store())
				r.do(ctx, Action{Kind: Restore, What: what, Why: "they act on other programs' marks"}, change.Commit)
			}
		}
	}
}

// HasStale reports whether there is anything for CleanUp.
func (r *Repair) HasStale() bool {
	return len(r.Wrapped) > 0 ||
		slices.ContainsFunc(r.Plan.ToDo(), reconcile.Task.IsRemoval) ||
		slices.ContainsFunc(r.Unreadable, isDamaged)
}

func (r *Repair) cleanUp(ctx context.Context) error {
	r.discardElsewhere(ctx)
	if r.forced != nil || r.HasStale() {
		r.sync(ctx, false)
	}
	r.finishWrapped(ctx)
	r.reportKept()
	r.discardUnreadable(ctx)
	r.removeTraces(ctx)
	return r.Err
}

// sync reports in a dry run only what belongs to its half, since nothing is done in between.
func (r *Repair) sync(ctx context.Context, keepStale bool) {
	result := r.Ports.Sync(ctx, reconcile.Scope{All: true}, reconcile.Intent{
		Delete:    r.isForced,
		Spare:     func(a *reconcile.Attachment) bool { return r.Spare[a.ID] },
		KeepStale: keepStale,
		DryRun:    r.DryRun,
		Patience:  r.Node.Settings.TeardownTimeout,
	})
	for _, task := range result.Tasks {
		if !r.DryRun || task.IsRemoval() != keepStale {
			r.conclude(r.actionOf(task), task.Err)
		}
	}
	r.Inventory = r.InventoryOf(result.Plan)
}

// do bounds each step, so that a hung iptables does not stop the others.
func (r *Repair) do(ctx context.Context, action Action, work func(context.Context) error) {
	if ctx.Err() != nil {
		return
	}
	var err error
	if !r.DryRun {
		ctx, cancel := context.WithTimeout(ctx, r.Node.Settings.TeardownTimeout)
		defer cancel()
		err = work(ctx)
	}
	r.conclude(action, err)
}

// conclude reports nothing if a running call has the attachment, since that call decides.
func (r *Repair) conclude(action Action, err error) {
	if errors.Is(err, state.ErrBusy) {
		return
	}
	action.Failure = cause.Of(err)
	action.Done = err == nil && !r.DryRun && action.Kind != Keep
	r.Changed = r.Changed || action.Done
	r.Failed = r.Failed || err != nil
	r.Actions = append(r.Actions, action)
	r.Report(action)
}
