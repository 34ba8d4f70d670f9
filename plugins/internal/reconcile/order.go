package reconcile

import (
	"math"
	"slices"

	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// slot is a place in a table. The head is 0, the first installed rules are 1, what is
// written just behind them is 2, the second installed rules are 3, and so on.
type slot struct {
	number int
	// rules are the installed ones at the slot, or just ahead of it.
	rules *Installed
}

// end is behind all rules, even those that were written since the table was read.
var end = slot{number: math.MaxInt - 1}

func slotOf(rules *Installed) slot { return slot{2*rules.Position + 1, rules} }

// firstSlotOf is that of the first of the rules, which differs if other pods' have got in between them.
func firstSlotOf(rules *Installed) int { return slotOf(rules).number - 2*rules.Overtakes }

// order walks a table's running pods from the winner to the loser, and rewrites only those that are damaged or out of place.
func order(table Table, claims []*claim) (parts []Part) {
	isHere := func(c *claim) bool { return c.family == table.Family && c.store() == table.Store }
	running := slices.DeleteFunc(slices.Clone(claims), func(c *claim) bool { return c.desired == nil || !isHere(c) })
	limits := limitsOf(running, isHere)

	slots := map[*claim]slot{}
	for _, c := range running {
		var behind slot
		for _, conflict := range c.conflicts {
			if !isHere(conflict) || !c.losesTo(conflict) {
				continue
			}
			other := slots[conflict]
			if conflict.desired == nil {
				other = slotOf(conflict.installed)
			}
			// A pod never takes a port from a newer one. Rules of unknown age do not push it behind others that it must beat.
			if other.number > behind.number && (conflict.Fate == Ensure || other.number < limits[c]) {
				behind = other
			}
		}

		why := c.whyRewrite(table, behind.number, limits[c])
		if why == "" {
			if c.installed != nil {
				slots[c] = slotOf(c.installed)
			}
			continue
		}
		// Append if nothing is in the way. A pod that is added meanwhile then stays ahead, even if this call never looks again.
		isInTheWay := func(conflict *claim) bool {
			return isHere(conflict) && conflict.installed != nil && !c.losesTo(conflict)
		}
		if !c.Adding && limits[c] == math.MaxInt && !slices.ContainsFunc(c.conflicts, isInTheWay) {
			behind = end
		}
		slots[c] = slot{behind.number + behind.number%2, behind.rules}
		parts = append(parts, c.rewrite(table, behind, why))
	}
	return parts
}

// limitsOf returns the first slot that each pod must be ahead of: that of rules which cannot
// be moved, and which it beats, directly or through other pods.
func limitsOf(running []*claim, isHere func(*claim) bool) map[*claim]int {
	limits := map[*claim]int{}
	for _, c := range slices.Backward(running) {
		limit := math.MaxInt
		for _, conflict := range c.conflicts {
			switch later, isKnown := limits[conflict]; {
			case isKnown:
				limit = min(limit, later)
			case conflict.desired == nil && isHere(conflict) && conflict.stays() && !c.losesTo(conflict):
				limit = min(limit, firstSlotOf(conflict.installed))
			}
		}
		limits[c] = limit
	}
	return limits
}

// whyRewrite is empty if the rules can stay as they are.
func (c *claim) whyRewrite(table Table, behind, limit int) string {
	switch {
	case c.Fault != "" && c.faultIn(*c.desired) != "":
		return c.Fault
	case c.Record.Outcome == state.Adding && !c.Written[table]:
		return "its last ADD has not written them" // the kernel does not show all that a request says
	case c.installed == nil, behind >= limit: // no place is right until a busy pod can be moved
		return ""
	case firstSlotOf(c.installed) <= behind:
		return "they are ahead of a newer pod's"
	case slotOf(c.installed).number >= limit:
		return "an older pod's rules are ahead of them"
	}
	return ""
}

func (c *claim) rewrite(table Table, behind slot, why string) Part {
	insertion := hostport.Insertion{DesiredRules: *c.desired, Last: behind == end}
	if behind.rules != nil {
		insertion.Behind = &behind.rules.InstalledRules
	}
	part := Part{Decision: c.Decision, Change: hostport.Change{Insert: []hostport.Insertion{insertion}}, Why: why}
	for _, own := range c.installedIn(table) {
		part.Remove = append(part.Remove, own.InstalledRules)
	}
	return part
}
