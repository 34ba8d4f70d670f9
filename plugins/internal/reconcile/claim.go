package reconcile

import (
	"maps"
	"net/netip"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// claim is an attachment's ports in one family: a running pod's that can be written, or else rules as they are installed.
type claim struct {
	*Decision
	family xtables.Family
	dnats  []hostport.DNATRule
	// desired is nil for rules that stay where they are, or go. installed is nil if a running pod has none in its store.
	desired   *hostport.DesiredRules
	installed *Installed
	// conflicts are the other claims to one of its ports, and contested has its DNAT rules that each of them overlaps.
	conflicts []*claim
	contested [][]hostport.DNATRule
}

func (c *claim) store() hostport.Store {
	if c.desired != nil {
		return c.Store
	}
	return c.installed.Store
}

// address is the pod's. The claim must have a DNAT rule.
func (c *claim) address() netip.Addr { return c.dnats[0].Target.Addr() }

func (c *claim) isStale() bool { return c.desired == nil && c.Decision.isStale(*c.installed) }

// stays is false of stale rules whose removal has yet to be tried.
func (c *claim) stays() bool { return !c.isStale() || !c.canRemove(c.installed.Table()) }

// claims returns those of each family in turn, the running pods' first and in the order in which they get a port.
func (p *Plan) claims() (all []*claim) {
	for _, family := range xtables.Families() {
		var running, others []*claim
		for _, d := range p.Decisions {
			desired := d.desiredIn(family)
			isWritable := d.Fate == Ensure && desired != nil && !d.Busy && d.WriteErr == nil
			own := &claim{Decision: d, family: family, desired: desired}
			for i, rules := range d.Installed {
				switch {
				case rules.Family != family:
				case isWritable && rules.Store == d.Store:
					own.installed = &d.Installed[i]
				default:
					others = append(others, &claim{Decision: d, family: family, dnats: rules.DNATRules, installed: &d.Installed[i]})
				}
			}
			if isWritable {
				own.dnats = desired.DNATRules
				running = append(running, own)
			}
		}
		slices.SortStableFunc(running, func(a, b *claim) int { return compare(a.Decision, b.Decision, family) })
		all = append(all, withConflicts(append(running, others...))...)
	}
	return all
}

func withConflicts(claims []*claim) []*claim {
	lists := make([][]hostport.DNATRule, len(claims))
	for i, c := range claims {
		lists[i] = c.dnats
	}
	for i, overlaps := range hostport.Overlaps(lists) {
		for _, j := range slices.Sorted(maps.Keys(overlaps)) {
			claims[i].conflicts, claims[i].contested = append(claims[i].conflicts, claims[j]), append(claims[i].contested, overlaps[j])
		}
	}
	return claims
}
