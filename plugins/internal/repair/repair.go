// Package repair brings the kernel's rules back in line with the pods that exist.
// Each step takes the attachment's lock and looks again, so it is safe beside
// running ADDs and DELs.
package repair

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/inventory"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Kind is what an action does.
type Kind string

// The kinds, in the order in which they are done.
const (
	Finish  Kind = "finish"
	Remove  Kind = "remove"
	Restore Kind = "restore"
	Discard Kind = "discard"
	// Keep changes nothing. It tells of what only the operator can decide.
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
	// Remove has the IDs of containers whose rules go although they cannot be judged.
	Remove []string
}

type pass struct {
	Options
	site   *inventory.Site
	report func(Action)
	// condemned are the whole IDs of the containers that --remove names.
	condemned []string
}

// Run makes one pass, and reports each action as it ends. A failed action stops
// no other. The error is for what kept it from looking, or from starting.
func Run(ctx context.Context, s *inventory.Site, options Options, report func(Action)) error {
	p := pass{Options: options, site: s, report: report}
	survey := s.Survey(ctx)
	var err error
	if p.condemned, err = p.resolve(survey); err != nil {
		return errors.Join(survey.Err, err)
	}
	if p.finishWrapped(ctx) && !p.DryRun {
		survey = s.Survey(ctx) // a wrapped portmap has removed its rules
	}
	if p.removeAll(ctx, survey) && !p.DryRun {
		survey = s.Survey(ctx) // the dead no longer contest any port
	}
	for _, h := range survey.Holdings {
		p.restore(ctx, survey, h)
	}
	for _, file := range survey.Unreadable {
		if cause.Is(file.Err, cause.VersionSkew) {
			report(Action{Kind: Keep, What: file.Path, Why: "a newer release wrote it"})
			continue
		}
		p.do(ctx, Action{Kind: Discard, What: file.Path, Why: "it is damaged"}, func(context.Context) error {
			file.Discard()
			return nil
		})
	}
	return survey.Err
}

// do reports nothing if a running call has the attachment: that call is the last word.
func (p pass) do(ctx context.Context, action Action, work func(context.Context) error) {
	if ctx.Err() != nil {
		return
	}
	if !p.DryRun {
		ctx, cancel := context.WithTimeout(ctx, p.site.Nodes[0].Settings.TeardownTimeout)
		defer cancel()
		err := work(ctx)
		if errors.Is(err, state.ErrBusy) {
			return
		}
		action.Failure = cause.Of(err)
	}
	p.report(action)
}

func (p pass) finishWrapped(ctx context.Context) (tried bool) {
	for _, wrapper := range p.site.Wrappers() {
		for _, mark := range wrapper.Pending() {
			action := Action{Kind: Finish, Owner: inventory.OwnerOfMark(mark), What: "the teardown in " + mark.Delegate, Why: inventory.PendingFor(mark.Value.Since)}
			switch tried = true; {
			case mark.Usable() && slices.Contains(p.condemned, mark.Container):
				action.Kind, action.Why = Discard, "--remove names it"
				p.do(ctx, action, func(ctx context.Context) error { return wrapper.GiveUp(ctx, mark) })
			case mark.Usable():
				p.do(ctx, action, func(ctx context.Context) error { return wrapper.Finish(ctx, mark) })
			case cause.Is(mark.Err, cause.VersionSkew):
				p.report(Action{Kind: Keep, What: mark.Path, Why: "a newer release wrote it"})
			default:
				p.do(ctx, Action{Kind: Discard, What: mark.Path, Why: "it is damaged"}, func(context.Context) error {
					wrapper.Discard(mark)
					return nil
				})
			}
		}
		if !p.DryRun {
			wrapper.Forget()
		}
	}
	return tried
}

func (p pass) removeAll(ctx context.Context, survey *hostport.Survey) (tried bool) {
	for _, h := range survey.Holdings {
		owner := p.site.OwnerOf(h)
		action := Action{Kind: Remove, Owner: owner, What: rulesFor(h.Forwards()), Why: owner.Verdict.Reason}
		if len(h.Entries) == 0 {
			action.What = "the record"
		}
		switch {
		case h.Pending != nil:
			action.Kind, action.What, action.Why = Finish, "the teardown", inventory.PendingFor(h.Pending.Value.Since)
		case slices.Contains(p.condemned, owner.Container) && h.Verdict.Life != hostport.Alive:
			action.Why = "--remove names it"
		case h.Verdict.Life == hostport.Dead:
		case owner.Verdict.Life == hostport.Unknown:
			action.Kind, action.Why = Keep, fmt.Sprintf("%s; if it is gone, use --remove %s", action.Why, owner.ShortContainer())
			p.report(action)
			continue
		default:
			continue
		}
		tried = true
		p.do(ctx, action, h.Remove)
	}
	return tried
}

func (p pass) restore(ctx context.Context, survey *hostport.Survey, h *hostport.Holding) {
	owner := p.site.OwnerOf(h)
	if strays := h.Strays(); len(strays) > 0 {
		p.do(ctx, Action{Kind: Remove, Owner: owner, What: "the earlier rules in " + string(strays[0].Store), Why: "its last ADD wrote to " + string(h.Record.Store)}, h.RemoveStrays)
	}
	damage, err := survey.Examine(ctx, h)
	if damage.IsZero() || err != nil { // a store that cannot be read is the survey's error
		return
	}
	var forwards []hostport.Forward
	for _, plan := range h.Record.Request.Plans() {
		forwards = append(forwards, plan.Forwards...)
	}
	p.do(ctx, Action{Kind: Restore, Owner: owner, What: rulesFor(forwards), Why: damage.String()}, func(ctx context.Context) error {
		return survey.Restore(ctx, h)
	})
}

func rulesFor(forwards []hostport.Forward) string {
	if len(forwards) == 0 {
		return "the empty rules"
	}
	return "the rules for " + hostport.Brief(forwards)
}
