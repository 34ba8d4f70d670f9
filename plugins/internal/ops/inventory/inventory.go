package inventory

import (
	"cmp"
	"context"
	"net/netip"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/config"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/delegate"
	"github.com/portmap-shim/portmap-shim/plugins/internal/cni/netconf"
	"github.com/portmap-shim/portmap-shim/plugins/internal/hostport"
)

// Inventory is the node's host ports at one moment.
type Inventory struct {
	// Attachments come oldest first, as far as that is known.
	Attachments []*AttachmentState
	// Shadows are the ports that two pods have.
	Shadows []Shadow
	// Standbys are the ports that one container has on two networks, which is no conflict.
	Standbys []Shadow
	// Wrapped are the pending teardowns of wrapped plugins.
	Wrapped []WrappedTeardown
	// Unreadable are the state files that are damaged, or in a newer format.
	Unreadable []Unreadable
	// Err is the first failure to read a store. The inventory lacks that store.
	Err error

	source  *Source
	byOwner hostport.OwnerIndex[*AttachmentState]
	tables  []*table
	latest  map[netip.Addr]netconf.CachedAttachment
}

// table is one family of one store.
type table struct {
	hostport.Ruleset
	store  hostport.Store
	family xtables.Family
	// owners are by the entries' positions.
	owners []*AttachmentState
}

// WrappedTeardown is a wrapped plugin's DEL that is not finished.
type WrappedTeardown struct {
	*delegate.PendingTeardown
	Owner Owner
	Dir   *DataDir
}

// Unreadable is a state file that this release cannot use.
type Unreadable struct {
	Path string
	Err  error
	// Discard removes the file, unless it is a newer release's or is in use.
	Discard func()
}

// Snapshot reads the records, then every store once, and joins them. An ADD or a
// DEL may run meanwhile, so whatever looks wrong is checked against its record again.
func (s *Source) Snapshot(ctx context.Context) *Inventory {
	inv := &Inventory{source: s}
	inv.readRecords()
	s.cache() // before the kernel too, since a runtime caches an ADD after it has ended
	inv.readKernel(ctx)
	if inv.hasOrphans() {
		inv.readRecords()
	}
	inv.readPending()
	inv.readCache()
	slices.SortStableFunc(inv.Attachments, func(a, b *AttachmentState) int { return cmp.Compare(a.uptime(), b.uptime()) })
	inv.joinEntries()
	inv.chooseStores(ctx)
	inv.judgeOrphans()
	for _, a := range inv.Attachments {
		inv.findDamage(a)
	}
	inv.findShadows()
	for _, shadow := range slices.Concat(inv.Shadows, inv.Standbys) {
		if inv.isWrongOrder(shadow) && !shadow.Attachment.isChanging() && !shadow.By.isChanging() {
			shadow.Attachment.Damage.Outranked = true
		}
	}
	return inv
}

func (inv *Inventory) add(a *AttachmentState) *AttachmentState {
	inv.Attachments = append(inv.Attachments, a)
	inv.byOwner.Add(a.Observed, a)
	return a
}

func (inv *Inventory) joinEntries() {
	var pods hostport.PodAddresses
	var cache hostport.OwnerIndex[netconf.CachedAttachment]
	for _, cached := range inv.source.cache() {
		cache.Add(hostport.Observed{ID: idOf(cached)}, cached)
	}
	for _, t := range inv.tables {
		for _, entry := range t.Entries() {
			a := inv.ownerOf(entry)
			if a != nil && a.Record != nil && a.Pending == nil && a.Liveness.Life == hostport.Dead &&
				entry.IsStock() && len(entry.Forwards) > 0 && !pods.Lacks(entry.Forwards[0].Target.Addr()) {
				a.Superseded = true
				a = inv.ownerOf(entry)
			}
			if a == nil {
				a = inv.addOrphan(entry.Owner, &cache)
			}
			if entry.Unrecorded && a.Record != nil && a.Pending == nil && !a.Record.FromCache {
				a.Liveness = hostport.Liveness{Reason: "its last ADD could not write its record"}
			}
			a.Entries, t.owners = append(a.Entries, entry), append(t.owners, a)
		}
	}
}

func (inv *Inventory) byContainer(id hostport.ID) []*AttachmentState {
	return inv.byOwner.Find(hostport.Owner{Container: hostport.RuleID(id.Container)})
}

// find returns the attachment that a data folder has for an ID, or nil.
func (inv *Inventory) find(dir *DataDir, id hostport.ID) *AttachmentState {
	for _, a := range inv.byContainer(id) {
		if a.Dir == dir && a.ID.Overlaps(id) && a.Pending == nil {
			return a
		}
	}
	return nil
}

// readRecords adds the records that the inventory does not have yet.
func (inv *Inventory) readRecords() {
	inv.Unreadable = nil
	for _, dir := range inv.source.Dirs {
		for _, file := range dir.Ports.RecordFiles(func(id hostport.ID) bool { return inv.find(dir, id) == nil }) {
			if file.Err != nil {
				inv.Unreadable = append(inv.Unreadable, Unreadable{file.Path, file.Err, func() { dir.Ports.DiscardRecord(file) }})
			} else if inv.find(dir, file.Key) == nil {
				inv.add(&AttachmentState{
					Observed: hostport.Observed{ID: file.Key, Record: &file.Value}, Dir: dir,
					Owner: ownerNamed(file.Key, file.Value.Request.Pod), Liveness: file.Value.Netns.Liveness(dir.Node.Host),
				})
			}
		}
	}
}

func (inv *Inventory) readKernel(ctx context.Context) {
	for _, backend := range inv.source.Dirs[0].Ports.Backends {
		for _, family := range xtables.Families() {
			rules, err := backend.Read(ctx, family, hostport.Query{All: true})
			if inv.Err = cmp.Or(inv.Err, err); err == nil {
				inv.tables = append(inv.tables, &table{Ruleset: rules, store: backend.Store(), family: family})
			}
		}
	}
}

func (inv *Inventory) readPending() {
	for _, dir := range inv.source.Dirs {
		for _, file := range dir.Ports.Teardowns().Waiting() {
			if !file.Usable() {
				inv.Unreadable = append(inv.Unreadable, Unreadable{file.Path, file.Err, func() { dir.Ports.Teardowns().Discard(file) }})
				continue
			}
			a := inv.find(dir, file.Key)
			if a == nil {
				a = inv.add(&AttachmentState{Observed: hostport.Observed{ID: file.Key}, Dir: dir, Owner: ownerNamed(file.Key, file.Value.Teardown.Request.Pod)})
			}
			a.Pending, a.Liveness = file, hostport.Liveness{Life: hostport.Dead, Reason: "its teardown is pending"}
		}
		wrapper := dir.Wrapper()
		for _, file := range wrapper.Teardowns().Waiting() {
			if file.Usable() {
				inv.Wrapped = append(inv.Wrapped, WrappedTeardown{file, ownerNamed(file.Key, config.PodIn(file.Value.Teardown.Args)), dir})
			} else {
				inv.Unreadable = append(inv.Unreadable, Unreadable{file.Path, file.Err, func() { wrapper.Teardowns().Discard(file) }})
			}
		}
	}
}

func (inv *Inventory) ownerOf(entry hostport.Entry) *AttachmentState {
	for _, a := range inv.byOwner.Find(entry.Owner) {
		if a.Owns(entry) {
			return a
		}
	}
	return nil
}

func (inv *Inventory) hasOrphans() bool {
	return slices.ContainsFunc(inv.tables, func(t *table) bool {
		return slices.ContainsFunc(t.Entries(), func(entry hostport.Entry) bool { return inv.ownerOf(entry) == nil })
	})
}

// table returns nil if the store could not be read.
func (inv *Inventory) table(store hostport.Store, family xtables.Family) *table {
	for _, t := range inv.tables {
		if t.store == store && t.family == family {
			return t
		}
	}
	return nil
}

// LocalhostLinks returns the interfaces that must route 127.0.0.0/8 for the running pods.
func (inv *Inventory) LocalhostLinks() []string {
	var plans []hostport.Plan
	for _, a := range inv.Attachments {
		if a.isRestorable() {
			plans = append(plans, a.Record.Request.Plans()...)
		}
	}
	return hostport.LocalhostLinks(plans)
}
