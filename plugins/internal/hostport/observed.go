package hostport

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/portmap-shim/portmap-shim/pkg/cause"
	"github.com/portmap-shim/portmap-shim/pkg/xtables"
	"github.com/portmap-shim/portmap-shim/plugins/internal/state"
)

// Observed is an attachment as a snapshot of the node saw it. Work on it is done
// under its lock, and only if no ADD or DEL has come since.
type Observed struct {
	// ID has the parts that are known. Without a record they are what the rules say.
	ID ID
	// Record is nil if there is none.
	Record *Record
	// RuleOwner is set if there are only rules.
	RuleOwner Owner
	// Superseded is true of a dead pod's record if stock has since added the same container again.
	Superseded bool
}

// Owns reports whether an entry is the attachment's.
func (o Observed) Owns(entry Entry) bool {
	switch {
	case o.RuleOwner != Owner{}:
		return entry.Owner == o.RuleOwner
	case o.Record != nil:
		return o.Record.Request.owns(entry) && (!o.Superseded || !entry.IsStock())
	}
	return entry.Owner.MayBe(o.ID)
}

// Unchanged reports whether the attachment's record is still the one that was seen.
func (m *Manager) Unchanged(o Observed) bool {
	now := m.record(o.ID)
	if o.Record.FromCache {
		return now == nil && !m.WasDeleted(o.ID, o.Record.Time)
	}
	return now != nil && now.Time.Equal(o.Record.Time)
}

// Deleting reports whether the attachment's DEL has begun. A DEL makes itself
// pending before it waits for the lock, and removes the record before it lets go.
func (m *Manager) Deleting(id ID) bool { return len(m.Teardowns().Overlapping(id)) > 0 }

// batch is attachments that are worked on together, each with an outcome of its own.
type batch struct {
	// errs are by the attachments' positions. One that is busy or has changed starts with state.ErrBusy.
	errs    []error
	all     []Observed
	byOwner OwnerIndex[int]
	unlocks []func()
}

func (m *Manager) lockUnchanged(all []Observed) *batch {
	b := &batch{errs: make([]error, len(all)), all: all}
	for i, o := range all {
		if unlock, ok := m.State.TryLock(o.ID.Lock()); ok {
			b.unlocks = append(b.unlocks, unlock)
		} else {
			b.errs[i] = state.ErrBusy
		}
		b.byOwner.Add(o, i)
	}
	for i, o := range all {
		if o.Record != nil && !m.Unchanged(o) {
			b.errs[i] = state.ErrBusy
		}
	}
	if slices.ContainsFunc(all, func(o Observed) bool { return o.Record == nil }) {
		// Rules that had no record may have got one. One listing serves them all.
		for _, file := range m.RecordFiles(nil) {
			for _, i := range b.byOwner.FindFor(file.Key) {
				if all[i].Record == nil && file.Err == nil && all[i].RuleOwner.MayBe(file.Key) {
					b.errs[i] = state.ErrBusy
				}
			}
		}
	}
	return b
}

func (b *batch) unlock() {
	for _, unlock := range b.unlocks {
		unlock()
	}
}

// ownerOf returns the position of the entry's attachment; -1 if it is not being worked on.
func (b *batch) ownerOf(entry Entry) int {
	for _, i := range b.byOwner.Find(entry.Owner) {
		if !errors.Is(b.errs[i], state.ErrBusy) && b.all[i].Owns(entry) {
			return i
		}
	}
	return -1
}

// Remove removes the attachments' rules and records, with one transaction for
// each store and family. It returns an outcome for each attachment.
func (m *Manager) Remove(ctx context.Context, all []Observed) []error {
	b := m.lockUnchanged(all)
	defer b.unlock()
	var gone []Entry
	var records []*Record
	for i, o := range all {
		switch {
		case b.errs[i] != nil || o.Record == nil:
		case o.Record.Netns.IsElsewhere():
			b.errs[i] = cause.Wrap(cause.StaleState, errElsewhere).WithRemedy("run it in the node's network namespace")
		default:
			records = append(records, o.Record)
		}
	}
	awaitKilledAdd(records)
	for _, backend := range m.Backends {
		for _, family := range xtables.Families() {
			found, _, err := m.removeIn(ctx, backend, family, Query{All: true}, func(e Entry) bool { return b.ownerOf(e) >= 0 })
			for _, entry := range found {
				i := b.ownerOf(entry)
				b.errs[i] = cmp.Or(b.errs[i], err)
			}
			if gone = append(gone, found...); found == nil { // an error is then from reading, and may hide anybody's rules
				for i := range b.errs {
					b.errs[i] = cmp.Or(b.errs[i], err)
				}
			}
		}
	}
	m.purgeFlows(nil, append(gone, entriesOf(records)...))
	for i, o := range all {
		if b.errs[i] == nil && o.Record != nil {
			m.records().Delete(o.ID)
		}
	}
	return b.errs
}

// RemoveStrays removes a running pod's entries in the stores and families of the strays.
func (m *Manager) RemoveStrays(ctx context.Context, o Observed, strays []Entry) error {
	b := m.lockUnchanged([]Observed{o})
	defer b.unlock()
	if b.errs[0] != nil {
		return b.errs[0]
	}
	removed, err := m.removeFrom(ctx, m.Backends, Query{ID: o.ID}, func(e Entry) bool {
		return o.Owns(e) && slices.ContainsFunc(strays, func(stray Entry) bool { return stray.Store == e.Store && stray.Family == e.Family })
	})
	m.purgeFlows(o.Record.Request.Plans(), removed)
	if record := *o.Record; err == nil && record.Strays != nil {
		record.Strays = nil
		_ = m.records().Put(o.ID, record) // it logs
		m.fenceAfter(ctx, o.Record.addresses(), nil)
	}
	return err
}
