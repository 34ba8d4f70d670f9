package repair

import (
	"context"
	"fmt"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
)

func (p pass) finishWrapped(ctx context.Context) {
	for _, teardown := range p.inv.Wrapped {
		action := Action{Kind: Finish, Owner: teardown.Owner, What: "the teardown in " + teardown.Delegate, Why: inventory.PendingFor(teardown.Value.Since)}
		finish := teardown.Dir.Wrapper().Teardowns().Finish
		if slices.Contains(p.forceRemove, teardown.Container) {
			action.Kind, action.Why, finish = Discard, "--remove names it", teardown.Dir.Wrapper().GiveUp
		}
		p.do(ctx, action, func(ctx context.Context) error { return finish(ctx, teardown.PendingTeardown) })
	}
	for _, dir := range p.source.Dirs {
		if !p.DryRun {
			dir.Wrapper().Forget()
		}
	}
}

// remove removes the rules of pods that are dead or that --remove names.
func (p pass) remove(ctx context.Context) {
	var gone []*inventory.AttachmentState
	for _, a := range p.inv.Attachments {
		switch {
		case a.Pending != nil, a.Wrapped:
		case a.Liveness.Life == hostport.Dead, slices.Contains(p.forceRemove, a.Owner.Container):
			gone = append(gone, a)
		case a.Liveness.Life == hostport.Unknown:
			p.report(Action{Kind: Keep, Owner: a.Owner, What: leftOf(a), Why: fmt.Sprintf("%s; if it is gone, use --remove %s", a.Liveness.Reason, a.Owner.ShortContainer())})
		case len(a.Damage.Strays) > 0:
			p.do(ctx, Action{Kind: Remove, Owner: a.Owner, What: "the earlier rules in " + string(a.Damage.Strays[0].Store), Why: "its last ADD wrote to " + string(a.Record.Store)},
				func(ctx context.Context) error { return a.Dir.Ports.RemoveStrays(ctx, a.Observed, a.Damage.Strays) })
		case a.Record != nil && a.Record.Strays != nil && p.inv.Err == nil &&
			!slices.ContainsFunc(a.Entries, func(e hostport.Entry) bool { return e.Store != a.Record.Store }):
			p.do(ctx, Action{Kind: Remove, Owner: a.Owner, What: "the fence for its earlier rules", Why: "they are gone"},
				func(ctx context.Context) error { return a.Dir.Ports.RemoveStrays(ctx, a.Observed, nil) })
		}
	}
	var errs map[*inventory.AttachmentState]error
	if !p.DryRun {
		ctx, cancel := p.limit(ctx)
		defer cancel()
		errs = removeTogether(ctx, gone)
	}
	for _, a := range gone {
		action := Action{Kind: Remove, Owner: a.Owner, What: leftOf(a), Why: a.Liveness.Reason}
		if slices.Contains(p.forceRemove, a.Owner.Container) {
			action.Why = "--remove names it"
		}
		p.conclude(action, errs[a])
	}
}

func leftOf(a *inventory.AttachmentState) string {
	if len(a.Entries) == 0 {
		return "the record"
	}
	return rulesFor(a.Forwards())
}

func removeTogether(ctx context.Context, gone []*inventory.AttachmentState) map[*inventory.AttachmentState]error {
	errs := map[*inventory.AttachmentState]error{}
	for _, group := range groupBy(gone, func(a *inventory.AttachmentState) *inventory.DataDir { return a.Dir }) {
		var observed []hostport.Observed
		for _, a := range group {
			observed = append(observed, a.Observed)
		}
		for i, err := range group[0].Dir.Ports.Remove(ctx, observed) {
			errs[group[i]] = err
		}
	}
	return errs
}

func (p pass) discardUnreadable(ctx context.Context) {
	for _, file := range p.inv.Unreadable {
		if cause.Is(file.Err, cause.VersionSkew) {
			p.report(Action{Kind: Keep, What: file.Path, Why: "a newer release wrote it"})
			continue
		}
		p.do(ctx, Action{Kind: Discard, What: file.Path, Why: "it is damaged"}, func(context.Context) error {
			file.Discard()
			return nil
		})
	}
}
