package inventory

import (
	"cmp"
	"time"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// Shadow is forwards of one attachment whose traffic another's rules take.
type Shadow struct {
	Attachment, By *AttachmentState
	Store          hostport.Store
	Family         xtables.Family
	Forwards       []hostport.Forward
	// Certain is false between stores, whose order the kernel does not tell.
	Certain bool
}

// findShadows compares every two entries of a family that have a port in common.
func (inv *Inventory) findShadows() {
	for _, family := range xtables.Families() {
		var entries []hostport.Entry
		var owners []*AttachmentState
		for _, t := range inv.tables {
			if t.family == family {
				entries, owners = append(entries, t.Entries()...), append(owners, t.owners...)
			}
		}
		byPort := hostport.IndexEntries(entries)
		for i, entry := range entries {
			for _, j := range byPort.Overlapping(entry.Forwards) {
				a, by, sameStore := owners[i], owners[j], entry.Store == entries[j].Store
				// Between stores each pod may take the other's traffic, which matters to the one that runs.
				matters := sameStore && j < i || !sameStore && (a.Liveness.Life == hostport.Alive || by.Liveness.Life != hostport.Alive)
				if a == by || !matters {
					continue
				}
				shadow := Shadow{a, by, entry.Store, family, hostport.IndexOf(entries[j].Forwards).Overlapping(entry.Forwards), sameStore}
				if a.Owner.Container != by.Owner.Container {
					inv.Shadows = append(inv.Shadows, shadow)
				} else if sameStore {
					inv.Standbys = append(inv.Standbys, shadow)
				}
			}
		}
	}
}

// isWrongOrder reports whether the shadowed attachment should have the ports, and writing both again would give them to it.
func (inv *Inventory) isWrongOrder(s Shadow) bool {
	a, by := s.Attachment, s.By
	if !s.Certain || !a.livesIn(s.Store) || !by.livesIn(s.Store) {
		return false
	}
	// Neither the first release's records nor the cache say enough to overrule the order within a container.
	isSibling := a.ID.Container == by.ID.Container
	return (!isSibling || a.Record.Joined != 0 && by.Record.Joined != 0) && inv.precedence(a, by, s.Family) < 0
}

// livesIn reports whether the attachment's rules can be written again, and belong in the store.
func (a *AttachmentState) livesIn(store hostport.Store) bool {
	return a.isRestorable() && a.Record.Store == store
}

// precedence is negative if a gets a port that b has too. Between pods the newer wins.
func (inv *Inventory) precedence(a, b *AttachmentState, family xtables.Family) int {
	order := cmp.Or(cmp.Compare(inv.rank(b, family), inv.rank(a, family)), cmp.Compare(a.ID.Container, b.ID.Container))
	if order == 0 {
		return hostport.CompareSiblings(a.Record, b.Record, family)
	}
	return order
}

// rank is higher for the newer of two attachments.
func (inv *Inventory) rank(a *AttachmentState, family xtables.Family) time.Duration {
	var siblings []*hostport.Record
	for _, sibling := range inv.byContainer(a.ID) {
		if sibling != a && sibling.isRestorable() {
			siblings = append(siblings, sibling.Record)
		}
	}
	return a.Record.RankAmong(siblings, family)
}
