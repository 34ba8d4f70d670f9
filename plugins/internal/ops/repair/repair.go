// Package repair brings the kernel's rules back in line with the pods that exist.
// Each step takes the attachments' locks and looks again, so it is safe beside
// running ADDs and DELs.
package repair

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/backend/loopback"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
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
}

// Options say how far a repair goes.
type Options struct {
	DryRun bool
	// Remove has the IDs of containers whose rules go although they are not known to be dead.
	Remove []string
	// RestoreOnly leaves out removals and pending teardowns, which can hang.
	RestoreOnly bool
	// RemoveOnly does just those.
	RemoveOnly bool
}

type pass struct {
	Options
	source *inventory.Source
	inv    *inventory.Inventory
	report func(Action)
	// forceRemove has the whole IDs of the containers that --remove names.
	forceRemove []string
}

// Run makes one pass, and reports each action as it ends. A failed action stops
// no other. It returns the inventory from before the actions. The error is for
// what kept it from looking, or from starting.
func Run(ctx context.Context, source *inventory.Source, options Options, report func(Action)) (*inventory.Inventory, error) {
	inv := source.Snapshot(ctx)
	return inv, RunOn(ctx, source, inv, options, report)
}

// RunOn is Run on a snapshot that was just taken. A dry run leaves that fit for another.
func RunOn(ctx context.Context, source *inventory.Source, inv *inventory.Inventory, options Options, report func(Action)) error {
	p := pass{Options: options, source: source, inv: inv, report: report}
	var err error
	if p.forceRemove, err = p.containersToRemove(); err != nil {
		return errors.Join(p.inv.Err, err)
	}
	// Running pods come first: their ports are dead until then.
	if !p.RemoveOnly {
		p.awaitDels(ctx)
		p.restore(ctx)
		p.repairLoopback(ctx)
		p.narrowMasquerades(ctx)
		p.repairFences(ctx)
		err = p.restoreChained(ctx)
	}
	if !p.RestoreOnly {
		p.finishWrapped(ctx)
		p.finish(ctx)
		p.remove(ctx)
		p.discardUnreadable(ctx)
		p.removeTraces(ctx)
	}
	return cmp.Or(p.inv.Err, err)
}

func (p pass) repairLoopback(ctx context.Context) {
	state := loopback.Observe(p.inv.LocalhostLinks())
	if fault := state.Fault(); fault != "" {
		action := Action{Kind: Restore, What: "the settings for 127.0.0.0/8", Why: fault}
		p.do(ctx, action, func(context.Context) error { return state.Apply(p.source.Node.Host) })
	}
}

func (p pass) narrowMasquerades(ctx context.Context) {
	for _, mode := range xtables.Modes() {
		for _, family := range xtables.Families() {
			backend := p.source.Node.Iptables(mode)
			if change, _ := backend.NarrowMasquerades(ctx, family); change != nil { // the inventory reports a failed read
				what := fmt.Sprintf("the %s masquerade rules in %s", family, backend.Store())
				p.do(ctx, Action{Kind: Restore, What: what, Why: "they act on other programs' marks"}, change.Commit)
			}
		}
	}
}

// limit bounds one step, so that a hung iptables does not stop the others.
func (p pass) limit(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(ctx, p.source.Node.Settings.TeardownTimeout)
}

func (p pass) do(ctx context.Context, action Action, work func(context.Context) error) {
	if ctx.Err() != nil {
		return
	}
	var err error
	if !p.DryRun {
		ctx, cancel := p.limit(ctx)
		defer cancel()
		err = work(ctx)
	}
	p.conclude(action, err)
}

// conclude reports nothing if a running call has the attachment, since that call decides.
func (p pass) conclude(action Action, err error) {
	if !errors.Is(err, state.ErrBusy) {
		action.Failure = cause.Of(err)
		p.report(action)
	}
}

func rulesFor(forwards []hostport.Forward) string {
	if len(forwards) == 0 {
		return "the empty rules"
	}
	return "the rules for " + hostport.Brief(forwards)
}

// groupBy keeps the order of the attachments, and of the groups' first members.
func groupBy[K comparable](attachments []*inventory.AttachmentState, key func(*inventory.AttachmentState) K) (groups [][]*inventory.AttachmentState) {
	positions := map[K]int{}
	for _, a := range attachments {
		i, seen := positions[key(a)]
		if !seen {
			i, groups = len(groups), append(groups, nil)
			positions[key(a)] = i
		}
		groups[i] = append(groups[i], a)
	}
	return groups
}
