package repair

import (
	"context"

	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/explain/trace"
)

// removeTraces removes what an explain that was killed has left on an older kernel.
func (p pass) removeTraces(ctx context.Context) {
	conn := p.source.Node.Conn
	tables, _ := trace.Leftovers(conn) // the inventory has the error if nf_tables cannot be read
	for _, table := range tables {
		p.do(ctx, Action{Kind: Remove, What: "the table " + table, Why: "it is left from a trace that was killed"},
			func(context.Context) error { return trace.RemoveLeftover(conn, table) })
	}
}
