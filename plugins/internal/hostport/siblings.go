package hostport

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
)

// Runtimes send a container's ports again for each network that it joins. Replies
// leave by the default route, so the ports stay with the earlier attachment unless
// the later one brings that route. The other's rules stand behind, ready to take over.

// HasDefaultRoute reports whether the attachment's result has the family's default route.
func (a Attachment) HasDefaultRoute(family xtables.Family) bool {
	return slices.ContainsFunc(a.DefaultRoutes, func(route netip.Prefix) bool { return xtables.FamilyOf(route.Addr()) == family })
}

// siblingAhead returns the last entry of the container's other attachments that
// must keep its ports from the plan; nil if the plan goes first.
func siblingAhead(entries []Entry, plan Plan) (sibling *Entry) {
	for i, entry := range entries {
		switch {
		case plan.owns(entry) && len(entry.Forwards) > 0:
			return sibling // a repeated ADD keeps its place
		case entry.Owner.Container.Names(plan.ID.Container) && len(IndexOf(plan.Forwards).Overlapping(entry.Forwards)) > 0:
			sibling = &entries[i]
		}
	}
	if plan.HasDefaultRoute(plan.Family) {
		return nil
	}
	return sibling
}

// CompareSiblings is negative if a, and not b, gets a port that two attachments of one container have.
func CompareSiblings(a, b *Record, family xtables.Family) int {
	laterFirst := cmp.Compare(cmp.Or(b.Joined, b.Uptime), cmp.Or(a.Joined, a.Uptime))
	later := b
	if laterFirst < 0 {
		later = a
	}
	if later.Request.HasDefaultRoute(family) {
		return laterFirst
	}
	return -laterFirst
}
