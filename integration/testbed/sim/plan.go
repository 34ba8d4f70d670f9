package sim

import (
	"slices"

	"github.com/portmap-shim/portmap-shim/integration/testbed"
)

// Action is one item of what `repair --json` prints.
type Action struct{ Action, What, Why string }

// Plan returns the changes that `repair` would make with those flags.
func (h *Host) Plan(flags ...string) []Action {
	reply := h.StartCommand(append([]string{"repair", "--dry-run", "--json"}, flags...)...).Wait().OK()
	report := testbed.Decode[struct{ Actions []Action }](h.node, reply.Stdout)
	return slices.DeleteFunc(report.Actions, func(a Action) bool { return a.Action == "keep" })
}
