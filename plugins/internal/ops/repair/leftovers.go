package repair

import (
	"context"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/explain/trace"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
)

func (p *pass) finishWrapped(ctx context.Context) {
	wrapper := p.Wrapper()
	for _, teardown := range p.inv.Wrapped {
		action := Action{Kind: Finish, Owner: teardown.Owner, What: "the teardown in " + teardown.Delegate, Why: inventory.PendingFor(teardown.Value.Since)}
		finish := wrapper.Teardowns().Finish
		if slices.Contains(p.forced, teardown.Container) {
			action.Kind, action.Why, finish = Discard, "--remove names it", wrapper.GiveUp
		}
		p.do(ctx, action, func(ctx context.Context) error { return finish(ctx, teardown.PendingTeardown) })
	}
	if !p.DryRun {
		wrapper.Forget()
	}
}

func (p *pass) discardUnreadable(ctx context.Context) {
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

// removeTraces removes what an explain that was killed has left on an older kernel.
func (p *pass) removeTraces(ctx context.Context) {
	conn := p.Node.Conn
	tables, _ := trace.Leftovers(conn) // the inventory has the error if nf_tables cannot be read
	for _, table := range tables {
		p.do(ctx, Action{Kind: Remove, What: "the table " + table, Why: "it is left from a trace that was killed"},
			func(context.Context) error { return trace.RemoveLeftover(conn, table) })
	}
}
