package explain

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/portmap-shim/portmap-shim/plugins/internal/ops/inventory"
)

// claim is the mappings that want the port at one address, the one that gets it first.
type claim []Mapping

// claims sorts the mappings of a port by address: IPv4 first, and "every address" before single ones.
func claims(mappings []Mapping) (all []claim) {
	rank := func(m Mapping) int {
		rank := 2 * slices.Index([]inventory.State{inventory.Live, inventory.Unknown, inventory.Dead, inventory.Shadowed, inventory.Missing}, m.State)
		if m.wildcard {
			rank++ // a pod's mapping for one address goes before its own for all
		}
		return rank
	}
	slices.SortStableFunc(mappings, func(a, b Mapping) int {
		return cmp.Or(a.HostIP.Compare(b.HostIP), cmp.Compare(rank(a), rank(b)))
	})
	for i, m := range mappings {
		if i == 0 || m.HostIP != mappings[i-1].HostIP {
			all = append(all, nil)
		}
		all[len(all)-1] = append(all[len(all)-1], m)
	}
	return all
}

// checkRules says whether the kernel has the port's rules, and whose come first.
// The others are all mappings of the port.
func (e *explainer) checkRules(c claim, others []Mapping) Step {
	const name = "rules"
	m := c[0]
	for _, other := range c {
		if other.State == inventory.Missing {
			return fail(name, fmt.Sprint("missing for ", other.Owner), verdictf(RulesMissing, "%s wants %s for %s, but %s", other.Owner, other.host(), other.target(), other.Reason).
				advise("a firewall reload does this; restore the rules, and run portmap-shim-agent to have that done at once", repairCommand))
		}
	}
	for _, behind := range c {
		for _, front := range others {
			// A pod that has only one of the addresses leaves the rest to this one.
			takesAll := front.HostIP == behind.HostIP || front.HostIP.IsUnspecified() && overlap(front.HostIP, behind.HostIP)
			inFront := front.State != inventory.Shadowed && front.State != inventory.Missing || front.Store != behind.Store
			elsewhere := front.Container != behind.Container && front.target() != behind.target()
			if behind.State == inventory.Shadowed && takesAll && inFront && elsewhere && e.runs(behind) {
				return e.shadowed(behind, front)
			}
		}
	}
	if m.State == inventory.Dead {
		return fail(name, "left by a pod that is gone", verdictf(Unreachable, "%s leads to %s of %s, but %s", m.host(), m.target(), m.Owner, m.Reason).
			advise("remove its rules; if a new pod should have the port, see why it has not started", repairCommand))
	}
	return pass(name, fmt.Sprintf("in %s, with no other pod in front", m.Store))
}

// runs looks for the address of a pod that the inventory knows nothing about.
func (e *explainer) runs(m Mapping) bool {
	return m.alive || m.State != inventory.Dead && e.pod(m).Has(m.PodIP)
}

func (e *explainer) shadowed(behind, front Mapping) Step {
	verdict := verdictf(Shadowed, "%s at %s wants %s, but the rules of %s come first, and lead to %s", behind.Owner, behind.target(), behind.host(), front.Owner, front.target())
	if front.Store != behind.Store {
		verdict = verdictf(Shadowed, "%s at %s has %s in %s, and %s at %s has it in %s. Only one gets the traffic, and the kernel does not tell which store comes first",
			behind.Owner, behind.target(), behind.host(), behind.Store, front.Owner, front.target(), front.Store)
	}
	switch {
	case front.State == inventory.Dead:
		verdict.advise("that pod is gone; remove its rules", repairCommand)
	case behind.outranked:
		verdict.advise("the newer pod should have the port; put the rules back in order", repairCommand)
	case !e.runs(front):
		verdict.advise("that pod seems to be gone; if it is, remove its rules", repairCommand+" --remove "+shellWord(front.ShortContainer()))
	default:
		verdict.advise("give one of the two pods another host port")
	}
	return fail("rules", fmt.Sprint(front.Owner, " is in front"), verdict)
}
