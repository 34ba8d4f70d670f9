package inventory

import (
	"cmp"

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
				inv.Shadows = append(inv.Shadows, Shadow{a, by, entry.Store, family, hostport.IndexOf(entries[j].Forwards).Overlapping(entry.Forwards), sameStore})
			}
		}
	}
}

// isWrongOrder reports whether the shadowed pod should have the ports, and writing both again would give them to it.
func (s Shadow) isWrongOrder() bool {
	return s.Certain && s.Attachment.livesIn(s.Store) && s.By.livesIn(s.Store) && precedence(s.Attachment, s.By) < 0
}

// livesIn reports whether the attachment's rules can be written again, and belong in the store.
func (a *AttachmentState) livesIn(store hostport.Store) bool {
	return a.isRestorable() && a.Record.Store == store
}

// precedence is negative if a gets a port that b has too.
func precedence(a, b *AttachmentState) int { return cmp.Compare(b.Record.Uptime, a.Record.Uptime) }
