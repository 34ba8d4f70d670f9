package repair

import (
	"context"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/explain/trace"
	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
)

func (r *Repair) finishWrapped(ctx context.Context) {
	wrapper := r.Wrapper()
	for _, teardown := range r.Wrapped {
		action := Action{
			Kind:  Finish,
			Owner: teardown.Owner,
			What:  "the teardown in " + teardown.Delegate,
			Why:   inventory.PendingFor(teardown.Value.Since),
		}
		finish := wrapper.Teardowns().Finish
		if slices.Contains(r.forced, teardown.Container) {
			action.Kind, action.Why, finish = Discard, "--remove names it", wrapper.GiveUp
		}
		r.do(ctx, action, func(ctx context.Context) error { return finish(ctx, teardown.PendingTeardown) })
	}
	if !r.DryRun {
		wrapper.Forget()
	}
}

func isDamaged(file inventory.Unreadable) bool { return !cause.Is(file.Err, cause.VersionSkew) }

func (r *Repair) discardUnreadable(ctx context.Context) {
	for _, file := range r.Unreadable {
		if !isDamaged(file) {
			r.conclude(Action{Kind: Keep, What: file.Path, Why: "a newer release wrote it"}, nil)
			continue
		}
		r.do(ctx, Action{Kind: Discard, What: file.Path, Why: "it is damaged"}, func(context.Context) error {
			file.Discard()
			return nil
		})
	}
}

// removeTraces removes what an explain that was killed has left on an older kernel.
func (r *Repair) removeTraces(ctx context.Context) {
	conn := r.Node.Conn
	tables, _ := trace.Leftovers(conn) // the inventory has the error if nf_tables cannot be read
	for _, table := range tables {
		r.do(ctx, Action{Kind: Remove, What: "the table " + table, Why: "it is left from a trace that was killed"},
			func(context.Context) error { return trace.RemoveLeftover(conn, table) })
	}
}
